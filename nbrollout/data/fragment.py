"""`Fragment`: the part of a batch that one worker collects and sends to the notebook."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbrollout.envs.infos import tabulate, unpack
from nbrollout.envs.vector_infos import unbatch
from nbrollout.serialization import Compact

_USUAL_EXTRAS = frozenset({"log_probs", "values", "next_values", "state", "mask", "next_mask"})
_DTYPES = {name: np.dtype(name) for name in ("?", "i1", "u1", "i2", "i4", "i8", "f4", "f8")}
_CODES = {dtype: name for name, dtype in _DTYPES.items()}
_MAX_COMPACT_BYTES = 1 << 15
"""If an array is larger, it is quicker to pickle, which doesn't copy it."""


class FinalObservations(NamedTuple):
    """The last observations of episodes. In `Fragment.observations`, the next episode's first replaces each."""

    steps: np.ndarray
    envs: np.ndarray
    observations: list[np.ndarray]

    def patched(self, successors: np.ndarray, leaf: int) -> np.ndarray:
        """A copy of one leaf's `observations[1:]`, with the final observations put back in."""
        result = successors.copy()
        if len(self.steps):
            result[self.steps, self.envs] = self.observations[leaf]
        return result


class EndedEpisodes(NamedTuple):
    """The step, env, return and length of each episode that ended in a fragment."""

    steps: np.ndarray
    envs: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray


_NONE = np.empty(0, np.intp)
NO_FINALS, NO_EPISODES = FinalObservations(_NONE, _NONE, []), EndedEpisodes(_NONE, _NONE, np.empty(0), _NONE)
"""For a fragment in which no episode ended, as in most short ones."""


class SerialInfos:
    """The infos of ordinary envs. Those that are empty are left out, and the others are packed by their keys."""

    def __init__(self, infos: Mapping[int, dict[str, Any]]) -> None:
        """`infos` is keyed by position, which is `step * envs + env`."""
        by_keys: dict[tuple[str, ...], list[int]] = {}
        for position, keys in zip(infos, map(tuple, infos.values())):
            by_keys.setdefault(keys, []).append(position)
        self._tables = [(each, tabulate([infos[position] for position in each])) for each in by_keys.values()]

    def rows(self, steps: int, envs: int) -> list[list[dict[str, Any]]]:
        found = {at: info for each, table in self._tables for at, info in zip(each, unpack(table, len(each)))}
        return [[found.get(step * envs + env, {}) for env in range(envs)] for step in range(steps)]


class BatchedInfos(NamedTuple):
    """The infos of a batched simulator, in Gymnasium's batched form, by the simulator's own step number."""

    infos: Mapping[int, dict[str, Any]]
    source_steps: np.ndarray
    """For each step and env of the fragment, the simulator's step that it came from."""

    def rows(self, steps: int, envs: int) -> list[list[dict[str, Any]]]:
        return [
            [unbatch(self.infos.get(step, {}), env, envs) for env, step in enumerate(row)]
            for row in self.source_steps.tolist()
        ]


class ArrayInfos(NamedTuple):
    """The infos of compiled envs, as an array of shape `[steps, envs, ...]` for each key."""

    arrays: Mapping[str, np.ndarray]

    def rows(self, steps: int, envs: int) -> list[list[dict[str, Any]]]:
        values = {key: array.tolist() if array.ndim == 2 else array for key, array in self.arrays.items()}
        return [
            [{key: each[step][env] for key, each in values.items()} for env in range(envs)] for step in range(steps)
        ]


NO_INFOS = ArrayInfos({})


class Fragment(NamedTuple):
    """The transitions of some consecutive envs, as arrays of shape `[steps, envs, ...]`, one for each leaf of a space.

    `observations` has one row more than the rest, so that successors need not be sent as well.
    """

    observations: list[np.ndarray]
    finals: FinalObservations
    actions: list[np.ndarray]
    rewards: np.ndarray
    flags: np.ndarray
    """`terminated`, `truncated` and `first`, stacked."""
    extras: dict[str, Any]
    infos: SerialInfos | BatchedInfos | ArrayInfos
    ended_episodes: EndedEpisodes
    alive: np.ndarray | None = None
    """In multi-agent games, whether each column's agent took each step."""


class Fragments(list[Fragment], Compact):
    """A worker's reply to a `collect`. If it is sent as plain data, its arrays arrive read-only."""

    def to_plain(self) -> Any:
        if len(self) != 1:
            return None
        observations, finals, actions, rewards, flags, extras, infos, ended, alive = self[0]
        if infos is not NO_INFOS or alive is not None or not _USUAL_EXTRAS.issuperset(extras):
            return None
        ends = [*ended, *finals.observations] if len(ended.steps) else []
        plain = []
        for each in (rewards, flags, *observations, *actions, *extras.values(), *ends):
            if type(each) is not np.ndarray or each.nbytes > _MAX_COMPACT_BYTES or not (code := _CODES.get(each.dtype)):
                return None
            plain.append((each.shape, code, each.tobytes()))
        return plain, len(observations), len(actions), list(map(str, extras))

    @classmethod
    def from_plain(cls, plain: Any, *frames: Any) -> "Fragments":
        parts, observation_leaves, action_leaves, names = plain
        rewards, flags, *arrays = [np.ndarray(shape, _DTYPES[code], data) for shape, code, data in parts]
        leaves = observation_leaves + action_leaves
        observations, actions = arrays[:observation_leaves], arrays[observation_leaves:leaves]
        extras, finals, ended = dict(zip(names, arrays[leaves:])), NO_FINALS, NO_EPISODES
        if ends := arrays[leaves + len(names) :]:
            finals, ended = FinalObservations(ends[0], ends[1], ends[4:]), EndedEpisodes(*ends[:4])
        return cls([Fragment(observations, finals, actions, rewards, flags, extras, NO_INFOS, ended)])


def concatenate_leaves(values: Sequence[Sequence[np.ndarray]], axis: int = 0) -> list[np.ndarray]:
    """Concatenates values that are each a list with one array per leaf of a space."""
    return [np.concatenate(matching, axis) for matching in zip(*values)]
