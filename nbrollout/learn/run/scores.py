"""Turns the games that ended in a run's batches into the columns of its history."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

_MIN_RECENT_EPISODES = 20
_MOST_KEPT_EPISODES = 1000


class RecentScores:
    """The latest games' scores, and whether each was a success. That is NaN where the env didn't say."""

    def __init__(self, columns: int) -> None:
        self._least = max(_MIN_RECENT_EPISODES, columns)
        self.returns: deque[float] = deque(maxlen=max(_MOST_KEPT_EPISODES, columns))
        self.successes: deque[float] = deque(maxlen=self.returns.maxlen)
        self.episodes = 0
        self.reports_success = False
        self.share_of_batch = 1.0
        """How much of a whole batch the latest one is. A run's last may be cut short."""

    def add(self, returns: np.ndarray, successes: np.ndarray) -> dict[str, float]:
        """Takes a batch's games. The columns are over the latest games, or over all of these if they are more.

        A short batch is filled up with earlier games, or a curve would end in a jump that is only noise.
        """
        self.returns.extend(returns.tolist())
        self.successes.extend(successes.tolist())
        self.episodes += len(returns)
        self.reports_success |= has_successes(successes)
        if len(returns) <= len(self.returns):
            count = max(self._least, round(len(returns) / self.share_of_batch))
            returns = np.array(self.returns)[-count:]
            successes = np.array(self.successes)[-count:]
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
