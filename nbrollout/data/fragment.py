"""`Fragment`: the part of a batch that one worker collects and sends to the notebook."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nbrollout.envs.infos import tabulate, unpack
from nbrollout.envs.vector_infos import unbatch
from nbrollout.serialization import Compact

_USUAL_EXTRAS = frozenset({"log_probs", "values", "next_values", "state", "mask", "next_mask"})
"""The extras that the built-in heads give. A fragment with any other is pickled, and not sent as plain data."""
_DTYPES = {name: np.dtype(name) for name in ("?", "i1", "u1", "i2", "i4", "i8", "f4", "f8")}
_CODES = {dtype: name for name, dtype in _DTYPES.items()}
"""The dtypes that can be sent as plain data, each with the short name that is sent in its place."""
_MAX_COPIED_BYTES = 1 << 14
"""A larger array is sent from its own memory."""


class FinalObservations(NamedTuple):
    """The last observations of episodes. `Fragment.observations` has the next episode's first in their place."""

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
    """The episodes that ended in a fragment. They are one array, since each array adds to the time of a short call."""

    table: np.ndarray
    """A row of int64 for each, with its step, its env, its length and the bits of its return."""

    @classmethod
    def of(cls, *, steps: ArrayLike, envs: ArrayLike, returns: ArrayLike, lengths: ArrayLike) -> "EndedEpisodes":
        bits = np.array(returns, float).view(np.int64)
        return cls(np.stack([steps, envs, np.asarray(lengths, np.int64), bits], 1))

    @property
    def steps(self) -> np.ndarray:
        return self.table[:, 0]

    @property
    def envs(self) -> np.ndarray:
        return self.table[:, 1]

    @property
    def lengths(self) -> np.ndarray:
        return self.table[:, 2]

    @property
    def returns(self) -> np.ndarray:
        return self.table[:, 3].view(float)

    def as_games(self) -> "EndedGames":
        """The episodes as games, for envs in which a game is one episode and no info has `is_success`."""
        return EndedGames(self.steps, np.stack([self.returns, np.full(len(self.steps), np.nan), self.lengths], 1))


class EndedGames(NamedTuple):
    """The step of each whole game that ended in a fragment, and a row with its score, its success and its length."""

    steps: np.ndarray
    results: np.ndarray


_NONE = np.empty(0, np.intp)
# A fragment in which no episode ended, as in most short ones, uses these two and so makes no arrays for them.
NO_FINALS = FinalObservations(_NONE, _NONE, [])
NO_EPISODES = EndedEpisodes(np.empty((0, 4), np.int64))


class SerialInfos:
    """The infos of ordinary envs. Those that are empty are left out, and the others are packed by their keys."""

    def __init__(self, infos: Mapping[int, dict[str, Any]]) -> None:
        """`infos` is keyed by position, which is `step * envs + env`."""
        by_keys: dict[tuple[str, ...], list[int]] = {}
        for position, keys in zip(infos, map(tuple, infos.values())):
            by_keys.setdefault(keys, []).append(position)
        self._tables = [(each, tabulate([infos[position] for position in each])) for each in by_keys.values()]

    def has_key(self, key: str) -> bool:
        return any(key in table.keys for _, table in self._tables)

    def rows(self, steps: int, envs: int) -> list[list[dict[str, Any]]]:
        found: dict[int, dict[str, Any]] = {}
        for positions, table in self._tables:
            found.update(zip(positions, unpack(table, len(positions))))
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
        # An array may have arrived read-only, and the user may change an info.
        values = {key: array.tolist() if array.ndim == 2 else array.copy() for key, array in self.arrays.items()}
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
    games: EndedGames | None = None
    """It is None if the games are just the `ended_episodes`, and no info had `is_success`."""
    statistics: Sequence[dict[str, Any]] = ()
    """The running statistics of all the worker's envs, if this is its last fragment."""


class Fragments(list[Fragment], Compact):
    """A worker's reply to a `collect`.

    An ordinary reply is sent as plain bytes, which is quicker than pickle. Its arrays may then arrive read-only.
    """

    def to_plain(self, frames: list[Any]) -> Any:
        if len(self) != 1:
            return None
        observations, finals, actions, rewards, flags, extras, infos, ended, alive, games, *others = self[0]
        if type(infos) is not ArrayInfos or alive is not None or not _USUAL_EXTRAS.issuperset(extras):
            return None
        if games is not None or any(others):
            return None
        ends = [ended.table, *finals.observations] if len(ended.table) else []
        plain = []
        for each in (rewards, flags, *observations, *actions, *extras.values(), *infos.arrays.values(), *ends):
            code = _CODES.get(each.dtype) if type(each) is np.ndarray else None
            if code is None:
                return None
            if each.nbytes <= _MAX_COPIED_BYTES:
                plain.append((each.shape, code, each.tobytes()))
            else:
                plain.append((each.shape, code, None))
                frames.append(np.ascontiguousarray(each).data.cast("B"))
        return plain, len(observations), len(actions), list(map(str, extras)), list(infos.arrays)

    @classmethod
    def from_plain(cls, plain: Any, *frames: Any) -> "Fragments":
        parts, observation_leaves, action_leaves, names, info_keys = plain
        large = iter(frames)
        rewards, flags, *arrays = [
            np.ndarray(shape, _DTYPES[code], next(large) if data is None else data) for shape, code, data in parts
        ]
        leaves = observation_leaves + action_leaves
        observations = arrays[:observation_leaves]
        actions = arrays[observation_leaves:leaves]
        rest = iter(arrays[leaves:])
        extras = dict(zip(names, rest))
        infos = ArrayInfos(dict(zip(info_keys, rest))) if info_keys else NO_INFOS
        finals = NO_FINALS
        ended = NO_EPISODES
        ends = list(rest)
        if ends:
            ended = EndedEpisodes(ends[0])
            finals = FinalObservations(ended.steps, ended.envs, ends[1:])
        fragment = Fragment(
            observations=observations,
            finals=finals,
            actions=actions,
            rewards=rewards,
            flags=flags,
            extras=extras,
            infos=infos,
            ended_episodes=ended,
        )
        return cls([fragment])


def concatenate_leaves(values: Sequence[Sequence[np.ndarray]], axis: int = 0) -> list[np.ndarray]:
    """Concatenates values that are each a list with one array per leaf of a space."""
    return [np.concatenate(matching, axis) for matching in zip(*values)]
