"""`Scores`: the returns, successes and lengths of whole games."""

from typing import NamedTuple

import numpy as np


class Scores(NamedTuple):
    """Float arrays of one shape, with an entry for each whole game.

    A game is an episode, unless the env records its own score beneath wrappers that end an episode at each lost life.
    """

    returns: np.ndarray
    """The score that the env recorded, which no wrapper has clipped or scaled. Without one, the sum of the rewards."""
    successes: np.ndarray
    """1 or 0, from `is_success` in the last info. It is NaN where that is absent."""
    lengths: np.ndarray
