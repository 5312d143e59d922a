"""Tournaments in real workers, held to plain PettingZoo loops."""

import ctypes
import itertools
import os
import random
import sys

import numpy as np
import pytest

import nbrollout as nbr
from nbrollout.judging.tournament import _Referee, _rounds

pettingzoo = pytest.importorskip("pettingzoo")
GAME = "classic/tictactoe_v3"


def frozen(seed, env=None, sizes=(18, 9)):
    policy = nbr.Categorical(nbr.NumpyMLP(sizes, seed=seed), mask=None if env else "action_mask")
    with nbr.RolloutPool(env or nbr.TurnBased(GAME), policy, backend="inline"):
        return policy.frozen()


def some_players():
    rng = np.random.default_rng(0)
    return {
        "<b>$net$</b>": frozen(0),
        "random": None,
        "first": lambda observation, mask: mask.argmax(),
        "own generator": lambda observation, mask: rng.choice(np.flatnonzero(mask)),
        "global generator": lambda observation, mask: random.choice(np.flatnonzero(mask)),
    }


@pytest.fixture(scope="module")
def standings():
    return nbr.tournament(GAME, some_players(), games=6, seed=1, num_workers=2)


@pytest.mark.parametrize("count", range(2, 9))
def test_every_pair_meets_once_and_nobody_twice_in_a_round(count):
    rounds = list(_rounds(count))
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(count), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)


@pytest.mark.slow
def test_the_table_counts_what_a_plain_loop_finds_in_the_games(standings):
    points = dict.fromkeys(standings.ratings, 0.0)
    for game in standings.games:
        env = pettingzoo.make("aec", GAME)
        env.reset(seed=game.seed)
        for move in game.moves:
            env.step(move)
        assert all(env.terminations.values()) and game.score == (env.rewards["player_1"] + 1) / 2
        points[game.first] += game.score
        points[game.second] += 1 - game.score
    seatings = [game[:2] for game in standings.games]
    assert sorted(seatings) == sorted(list(itertools.permutations(points, 2)) * 3)
    table = standings.to_dataframe()
    assert dict(zip(table.player, table.wins + table.draws / 2)) == points
    assert list(points.values()) == sorted(points.values(), reverse=True)
    assert table.rating.mean() == pytest.approx(1500) and (table.low < table.rating).all()
    assert "<b>" not in standings._repr_html_() and "<b>$net$</b>" in repr(standings)


@pytest.mark.slow
def test_a_seed_gives_the_same_games_for_any_workers_and_any_order(standings):
    again = nbr.tournament(GAME, dict(reversed(some_players().items())), games=6, seed=1, num_workers=1)
    assert (again.games, again.ratings) == (standings.games, standings.ratings)
    assert len({tuple(game.moves) for game in standings.games}) > 40


@pytest.mark.slow
def test_any_game_replays_as_turn_based_would_give_it(standings):
    name = "<b>$net$</b>"
    games = [game for game in standings.games if {game.first, game.second} == {name, "random"}]
    for number, game in enumerate(games):
        episode = standings.replay(name, "random", number, render=number == 0)
        seat = int(game.first != name)
        others = iter(game.moves[1 - seat :: 2])
        env = nbr.TurnBased(GAME, lambda observation, others=others: next(others), seat)
        seen = [env.reset(seed=episode.seed)[0]["observation"]]
        steps = [env.step(action) for action in episode.actions]
        np.testing.assert_array_equal(episode.observations["observation"], seen + [s[0]["observation"] for s in steps])
        assert (episode.rewards.tolist(), episode.terminated) == ([step[1] for step in steps], True)
        assert "%" in episode.inspect(frozen(0))._repr_html_()
        assert number or len(episode.frames) == len(episode) + 1


def on_the_centre(act):
    """A player that does this if the opponent has opened in the centre."""

    def play(observation, mask):
        return act() if not mask[4] and mask.sum() == 8 else mask.argmax()

    return play


@pytest.mark.slow
@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (lambda: 4, "played 4"),
        (lambda: None, "played None"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (sys.exit, "SystemExit"),
        (lambda: os._exit(1), "crashed"),
        pytest.param(
            lambda: ctypes.PyDLL(None).sleep(600),
            "more than 1 s",
            marks=pytest.mark.skipif(os.name == "nt", reason="libc"),
        ),
    ],
)
def test_a_fault_loses_that_game_and_no_other(act, reason):
    players = {"centre": lambda observation, mask: 4 if mask[4] else mask.argmax(), "faulty": on_the_centre(act)}
    result = nbr.tournament(GAME, players, games=3, seed=0, timeout=1)
    assert [(game.first, reason in game.forfeit) for game in result.games] == [
        ("centre", True),
        ("faulty", False),
        ("centre", True),
    ]
    assert result.games[0][2:3] == (1.0,) and result.games[0].moves == [4]
    assert result.to_dataframe().set_index("player").forfeits.to_dict() == {"centre": 0, "faulty": 2}
    assert reason in result.replay("centre", "faulty").infos[-1]["forfeit"]


@pytest.mark.slow
def test_a_player_that_always_crashes_is_withdrawn_and_one_for_another_env_loses():
    players = {"a": None, "crashes": lambda observation: os._exit(1), "poles": frozen(0, "CartPole-v1", (4, 2))}
    result = nbr.tournament(GAME, players, games=20, seed=0)
    table = result.to_dataframe().set_index("player")
    assert table.wins["a"] == 40 and "The policy" in table.error["poles"]
    assert 3 <= sum("crashed its worker" in game.forfeit for game in result.games) <= 13


@pytest.mark.parametrize(
    ("make", "players", "message"),
    [
        (GAME, [None, None], "must be a dict"),
        (GAME, {"alone": None}, "two players or more"),
        (GAME, {"a": None, "b": nbr.Categorical(nbr.NumpyMLP([18, 9]))}, r"players\['b'\] is a head"),
        ("CartPole-v1", {"a": None, "b": None}, "takes a PettingZoo game"),
        ("mpe/simple_spread_v4", {"a": None, "b": None}, "game of two"),
    ],
)
def test_what_cannot_be_a_tournament_is_refused_at_once(make, players, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nbr.tournament(make, players)


def test_a_player_may_try_moves_on_the_arrays_that_it_is_given():
    def looks_ahead(observation, mask):
        move = mask.argmax()
        mask[:] = observation["action_mask"][:] = 0
        return move

    found = nbr.tournament(GAME, {"a": looks_ahead, "b": looks_ahead}, games=2, num_workers=1)
    assert [(game.moves, game.forfeit) for game in found.games] == [(list(range(7)), "")] * 2


def test_stop_keeps_the_rounds_that_had_finished(monkeypatch):
    play_round, rounds = _Referee.play_round, itertools.count()

    def stopped_in_the_second(referee, pairings):
        if next(rounds) == 1:
            raise KeyboardInterrupt
        play_round(referee, pairings)

    monkeypatch.setattr(_Referee, "play_round", stopped_in_the_second)
    with pytest.raises(KeyboardInterrupt):
        nbr.tournament(GAME, dict.fromkeys("abc"), games=4, num_workers=1)
    partial = nbr.tournament.partial
    assert len(partial.games) == 4 and np.isfinite(list(partial.ratings.values())).all()
    assert "cut short" in repr(partial) and "nan" not in repr(partial) + partial._repr_html_()
