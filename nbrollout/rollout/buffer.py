"""`RolloutBuffer`: the arrays into which a worker writes observations and flags as it steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbrollout.core.spaces import FlatSpace
from nbrollout.data.fragment import NO_FINALS, FinalObservations, Fragment, concatenate_leaves


def write_leaves(arrays: Sequence[np.ndarray], where: Any, parts: Sequence[Any]) -> None:
    """Stores a value, given as one part per leaf of its space, at the index `where` of the leaves' arrays."""
    for array, part in zip(arrays, parts):
        array[where] = part


class RolloutBuffer:
    """Observations of shape `[max_steps + 1, envs, ...]`, and the flags `terminated`, `truncated` and `first`.

    Row 0 holds the `current` observations, and step `t` writes row `t + 1`. Memory that is never written costs
    nothing, so `max_steps` may be generous.
    """

    def __init__(self, flat_space: FlatSpace, max_steps: int, current: Sequence[np.ndarray]) -> None:
        self.max_steps = max_steps
        self.envs = len(current[0])
        self.observations = flat_space.empty(max_steps + 1, self.envs)
        write_leaves(self.observations, 0, current)
        self.flags = np.zeros((3, max_steps, self.envs), bool)
        self._ends: list[tuple[int, int]] = []
        self._finals: list[list[Any]] = []

    def keep_final(self, t: int, env: int) -> None:
        """Saves the observation after step `t`, which is about to be overwritten."""
        self._ends.append((t, env))
        self._finals.append([array[t + 1, env : env + 1].copy() for array in self.observations])

    def finals(self) -> FinalObservations:
        if not self._ends:
            return NO_FINALS
        steps, envs = np.array(self._ends, np.intp).T
        return FinalObservations(steps, envs, concatenate_leaves(self._finals))

    def row(self, t: int) -> list[np.ndarray]:
        return [array[t].copy() for array in self.observations]


class PlayedRun(NamedTuple):
    """What a run of `collect` has given, besides what its stepper holds."""

    steps: int
    actions: list[np.ndarray]
    extras: dict[str, Any]
    finals: FinalObservations
    first: np.ndarray
    """For each column, whether its next step begins an episode. This lasts from run to run, and is changed in place."""

    def mark_first(self, flags: np.ndarray, alive: np.ndarray | None = None) -> None:
        """Fills in the third of the flags, which is true in the first step after an episode's end."""
        ended = flags[0] | flags[1] if alive is None else flags[0] | flags[1] | ~alive
        flags[2, 0] = self.first
        flags[2, 1:] = ended[:-1]
        self.first[...] = ended[-1]
        if alive is not None:
            flags[2] &= alive


FinishRun = Callable[[PlayedRun], Fragment]
"""Ends the run of the stepper that it came with, and gives its data."""
