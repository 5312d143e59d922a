"""Gathers the blocks of steps that make up one `Episode`, with its infos and extras."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbrollout import serialization
from nbrollout.core.spaces import FlatSpace
from nbrollout.core.task import CallerError
from nbrollout.data.episode import Episode
from nbrollout.data.fragment import SerialInfos, concatenate_leaves
from nbrollout.envs import infos
from nbrollout.envs.tasks import freeze
from nbrollout.policy.acting.functions import stacked


class InfoCopier:
    """Copies infos for episodes, and refuses a value that can't be sent or doesn't fit in memory."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes

    def __call__(self, info: Mapping[str, Any]) -> dict[str, Any]:
        if infos.IMMUTABLE.issuperset(map(type, info.values())):
            return dict(info)
        return {key: value if type(value) in infos.IMMUTABLE else self._copy(value, key) for key, value in info.items()}

    def _copy(self, value: Any, key: Any) -> Any:
        if self._room <= 0:
            raise CallerError(
                ValueError(
                    f"The episodes' infos, such as info[{key!r}], don't fit in memory. Play fewer episodes, cut them "
                    "short with max_steps=, or take large values out of the info. Finished ones are in pool.partial."
                )
            )
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self._room -= value.nbytes
            return value.copy()
        frames = freeze(value, f"info[{key!r}]")
        self._room -= sum(map(len, frames))
        return serialization.decode(frames)


@dataclass
class EpisodeRecord:
    """One column's episode so far. All lists but `infos` get an entry per block of steps."""

    observations: list[list[np.ndarray]] = field(default_factory=list)
    actions: list[list[np.ndarray]] = field(default_factory=list)
    rewards: list[np.ndarray] = field(default_factory=list)
    extras: list[dict[str, Any]] = field(default_factory=list)
    infos: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Those that aren't empty, by the number of steps before them."""
    length: int = 0
    first_step: int = 0
    """In a game, how many of its steps went by before this agent joined."""
    flags: tuple[bool, bool] = False, False

    def episode(self, flat_spaces: tuple[FlatSpace, FlatSpace], seed: int) -> Episode:
        """An episode that has not ended by itself counts as truncated."""
        terminated, truncated = self.flags
        packed: Any = _PackedInfos(SerialInfos(self.infos), self.length + 1)
        episode = Episode(
            flat_spaces[0].nest(concatenate_leaves(self.observations)),
            flat_spaces[1].nest(concatenate_leaves(self.actions)),
            np.concatenate(self.rewards),
            terminated,
            truncated or not terminated,
            seed,
            infos=packed,
            extras=self._joined_extras(),
        )
        episode._first_step = self.first_step
        return episode

    def _joined_extras(self) -> dict[str, Any]:
        extras = {}
        for name in self.extras[0]:
            try:
                extras[name] = stacked([{name: block[name]} for block in self.extras], np.concatenate)[name]
            except (ValueError, LookupError):
                text = f"The policy must give extras[{name!r}] at every step, and always in the same shape."
                raise CallerError(ValueError(text)) from None
        return extras


def with_last_info(infos: Any, more: dict[str, Any]) -> Any:
    """An episode's infos, packed or not, with more entries in the last."""
    if isinstance(infos, _PackedInfos):
        return _PackedInfos(infos.packed, infos.count, more)
    return [*infos[:-1], infos[-1] | more]


@dataclass(frozen=True)
class _PackedInfos:
    """An episode's infos on their way, which turn into a list of dicts when they are unpickled."""

    packed: SerialInfos
    count: int
    more_in_last: dict[str, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self.packed, self.count, self.more_in_last)


def _unpacked(packed: SerialInfos, count: int, more_in_last: dict[str, Any]) -> list[dict[str, Any]]:
    infos = packed.rows(1, count)[0]
    infos[-1] |= more_in_last
    return infos
