"""What a stretch of steps leaves behind in a worker, and the piece of a batch that is made from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbrollout.envs.infos import Infos
from nbrollout.spaces import FlatSpace


class FinalObservations(NamedTuple):
    """The last observations of episodes. On the tape, the next episode's first has taken each one's place."""

    steps: np.ndarray
    envs: np.ndarray
    observations: list[np.ndarray]

    def patched(self, successors: np.ndarray, leaf: int) -> np.ndarray:
        result = successors.copy()
        result[self.steps, self.envs] = self.observations[leaf]
        return result


class EndedEpisodes(NamedTuple):
    """The episodes that ended."""

    steps: np.ndarray
    envs: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class Fragment:
    """Neighbouring columns of a batch, from one worker. `observations` has a row more than the rest."""

    observations: list[np.ndarray]
    finals: FinalObservations
    actions: list[np.ndarray]
    rewards: np.ndarray
    flags: np.ndarray
    """`terminated`, `truncated` and `first`, stacked."""
    extras: dict[str, Any]
    infos: Infos
    outcomes: EndedEpisodes


class RolloutBuffer:
    """Memory that is never written costs nothing, so `most_steps` may be generous."""

    def __init__(self, flat_space: FlatSpace, most_steps: int, current: Sequence[np.ndarray]) -> None:
        self.envs = len(current[0])
        self.observations = flat_space.empty(most_steps + 1, self.envs)
        for record, part in zip(self.observations, current):
            record[0] = part
        self.flags = np.zeros((3, most_steps, self.envs), bool)
        self._flat_space = flat_space
        self._ends: list[tuple[int, int]] = []
        self._finals: list[list[Any]] = []

    def keep_final(self, t: int, env: int) -> None:
        """Saves the observation after step `t`, which is about to be overwritten."""
        self._ends.append((t, env))
        self._finals.append([record[t + 1, env : env + 1].copy() for record in self.observations])

    def finals(self) -> FinalObservations:
        steps, envs = np.array(self._ends, np.intp).reshape(-1, 2).T
        parts = [np.concatenate(each) for each in zip(*self._finals)] if self._finals else self._flat_space.empty(0)
        return FinalObservations(steps, envs, parts)

    def row(self, t: int) -> list[np.ndarray]:
        return [record[t].copy() for record in self.observations]
