"""Fits Elo ratings to all games at once, by the Bradley-Terry model, in which a draw is half a win."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MEAN_RATING = 1500.0
_ELO_PER_LOGIT = 400 / math.log(10)
_Z_FOR_95 = 1.959964
_MOST_STEPS = 200


class Ratings(NamedTuple):
    """Each player's Elo, and half the width of its 95% interval. Both are relative to the mean of all players."""

    elo: np.ndarray
    half_width: np.ndarray


def fit(players: int, games: Sequence[tuple[int, int, float]]) -> Ratings:
    """Each game is the player in the first seat, the one in the second, and the first one's score: 1, 0.5 or 0."""
    first, second, scores = (np.array(column) for column in zip(*games))
    counts, sums, squares = (np.zeros((players, players)) for _ in range(3))
    for table, values in ((counts, 1.0), (sums, scores), (squares, scores**2)):
        np.add.at(table, (first, second), values)
    # Each player gets one more draw, spread over its opponents. Without it, an unbeaten one's rating would be infinite.
    added = (1 - np.eye(players)) / (players - 1)
    played = counts + counts.T + added
    won = sums + (counts - sums).T + added / 2

    strengths = np.zeros(players)
    for _ in range(_MOST_STEPS):
        chances = 1 / (1 + np.exp(strengths[None, :] - strengths[:, None]))
        spreads = chances * (1 - chances)
        inverse = _inverse(_laplacian(played * spreads))
        step = inverse @ (won - played * chances).sum(1)
        strengths += step / max(1.0, np.abs(step).max())
        if np.abs(step).max() < 1e-10:
            break

    # The model's own variance would be too large for games with draws, or in which the seat matters. So this takes the
    # scores' real variance, for each pair in each order of seats. One more game's worth of the
    # model's variance is added, since a few games that all ended alike don't show that they always would.
    deviations = squares - sums**2 / np.maximum(counts, 1)
    variances = deviations + spreads * (counts > 0)
    covariance = inverse @ _laplacian(variances + variances.T + added / 4) @ inverse
    half_width = _Z_FOR_95 * np.sqrt(np.diag(covariance))
    return Ratings(MEAN_RATING + _ELO_PER_LOGIT * strengths, _ELO_PER_LOGIT * half_width)


def _laplacian(weights: np.ndarray) -> np.ndarray:
    return np.diag(weights.sum(1)) - weights


def _inverse(laplacian: np.ndarray) -> np.ndarray:
    """Games tell only differences of strength, so this is the inverse among vectors whose mean is zero."""
    share = 1 / len(laplacian)
    return np.linalg.inv(laplacian + share) - share
