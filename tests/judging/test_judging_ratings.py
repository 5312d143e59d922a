"""The ratings, on simulated players of known strength."""

import itertools

import numpy as np
import pytest

from nbrollout.judging import ratings


def simulated(rng, elo, games, draws=0.0):
    """`draws` is the share of the rarer result that is turned into draws, which leaves each expected score as it is."""
    played = []
    for a, b in itertools.combinations(range(len(elo)), 2):
        for first, second in [(a, b), (b, a)] * (games // 2):
            expected = 1 / (1 + 10 ** ((elo[second] - elo[first]) / 400))
            drawn = 2 * draws * min(expected, 1 - expected)
            chance = rng.random()
            played.append(
                (first, second, 1.0 if chance < expected - drawn / 2 else 0.5 * (chance < expected + drawn / 2))
            )
    return played


@pytest.mark.parametrize(
    ("players", "games", "draws"), [(2, 100, 0), (5, 100, 0), (5, 100, 0.7), (12, 10, 0), (20, 2, 0)]
)
@pytest.mark.slow
def test_the_intervals_cover_the_truth_about_as_often_as_they_claim(players, games, draws):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(1500 // players):
        elo = rng.normal(0, 150, players)
        fitted = ratings.fit(players, simulated(rng, elo, games, draws))
        covered += list(abs(fitted.elo - 1500 - (elo - elo.mean())) <= fitted.half_width)
    assert 0.93 <= np.mean(covered) <= 0.97


def test_odds_of_ten_to_one_are_400_points_in_any_order():
    games = [(0, 1, 1.0)] * 10_000 + [(1, 0, 1.0)] * 1000
    assert ratings.fit(2, games).elo == pytest.approx([1700, 1300], abs=0.1)
    games = simulated(np.random.default_rng(0), [0, 100, 300], 10)
    np.testing.assert_allclose(ratings.fit(3, games), ratings.fit(3, games[::-1]))


def test_unbeaten_and_winless_players_get_finite_ratings_in_their_order():
    games = [(a, b, float(a < b)) for a, b in itertools.permutations(range(30), 2)] * 50
    fitted = ratings.fit(30, games)
    assert np.isfinite(fitted).all() and (np.diff(fitted.elo) < 0).all() and (fitted.half_width > 0).all()
