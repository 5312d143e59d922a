"""Turns the games that ended in a run's batches into the columns of its history."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

_MIN_RECENT_EPISODES = 20


class RecentScores:
    """The latest games' scores, and whether each was a success. That is NaN where the env didn't say."""

    def __init__(self, columns: int) -> None:
        self.returns: deque[float] = deque(maxlen=max(_MIN_RECENT_EPISODES, columns))
        self.successes: deque[float] = deque(maxlen=self.returns.maxlen)
        self.episodes = 0
        self.reports_success = False

    def add(self, returns: np.ndarray, successes: np.ndarray) -> dict[str, float]:
        """Takes a batch's games. The columns are over the latest games, or over all of these if they are more."""
        self.returns.extend(returns.tolist())
        self.successes.extend(successes.tolist())
        self.episodes += len(returns)
        self.reports_success |= has_successes(successes)
        if len(returns) <= len(self.returns):
            returns = np.array(self.returns)
            successes = np.array(self.successes)
        columns = {"episodes": self.episodes, "mean_return": float(returns.mean()) if len(returns) else math.nan}
        return columns | {"success_rate": success_rate(successes)} if self.reports_success else columns

    def restore(self, returns: list[float], successes: Iterable[float] | None, last_row: dict[str, Any]) -> None:
        self.returns.extend(returns)
        self.successes.extend([math.nan] * len(returns) if successes is None else successes)
        self.episodes = int(last_row.get("episodes", 0))
        self.reports_success = "success_rate" in last_row


def has_successes(successes: np.ndarray) -> bool:
    return not np.isnan(successes).all()


def success_rate(successes: np.ndarray) -> float:
    """Many envs set `is_success` only at the goal, so a game without it counts as a failure."""
    return float(np.nan_to_num(successes).mean())
