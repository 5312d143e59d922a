"""Gathers, in a worker, the blocks of steps that make up one `Episode`, with its infos and extras."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbrollout import serialization
from nbrollout.data.episode import Episode
from nbrollout.data.fragment import SerialInfos, concatenate_leaves
from nbrollout.envs import infos
from nbrollout.envs.tasks import freeze
from nbrollout.policy.callables import stacked
from nbrollout.spaces import FlatSpace, leaves_of


class InfoCopier:
    """Copies infos for episodes. It leaves out a value that can't be sent or doesn't fit in memory, and warns."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self.warnings: dict[str, str] = {}

    def __call__(self, info: Mapping[str, Any]) -> dict[str, Any]:
        if infos.IMMUTABLE.issuperset(map(type, info.values())):
            return dict(info)
        copy = {}
        for key, value in info.items():
            if type(value) in infos.IMMUTABLE:
                copy[key] = value
            elif self._room <= 0:
                self.leave_out(f"infos[{key!r}]", "memory is running short")
            elif (kept := self.sendable(value, f"infos[{key!r}]")) is not None:
                copy[key] = kept
        return copy

    def sendable(self, value: Any, name: str) -> Any:
        """A copy that is sure to reach the notebook, or None."""
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self._room -= value.nbytes
            return value.copy()
        try:
            frames = freeze(value, name)
            self._room -= sum(map(len, frames))
            return serialization.decode(frames)
        except Exception:
            self.leave_out(name, "it can't be sent from a worker")
            return None

    def leave_out(self, name: str, reason: str) -> None:
        self.warnings[name] = f"Episodes leave out {name}, because {reason}."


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
    flags: tuple[bool, bool] = False, False

    def episode(self, flat_spaces: tuple[FlatSpace, FlatSpace], seed: int, copier: InfoCopier) -> Episode:
        """An episode that has not ended by itself counts as truncated."""
        terminated, truncated = self.flags
        packed: Any = _PackedInfos(SerialInfos(self.infos), self.length + 1)
        return Episode(
            flat_spaces[0].nest(concatenate_leaves(self.observations)),
            flat_spaces[1].nest(concatenate_leaves(self.actions)),
            np.concatenate(self.rewards),
            terminated,
            truncated or not terminated,
            seed,
            infos=packed,
            extras=self._joined_extras(copier),
        )

    def _joined_extras(self, copier: InfoCopier) -> dict[str, Any]:
        extras = {}
        for name in self.extras[0]:
            try:
                value = stacked([{name: block[name]} for block in self.extras], np.concatenate)[name]
            except (ValueError, LookupError):
                copier.leave_out(f"extras[{name!r}]", "it isn't there in the same shape at every step")
                continue
            has_objects = any(part.dtype.hasobject for part in leaves_of(value))
            if not has_objects or copier.sendable(value, f"extras[{name!r}]") is not None:
                extras[name] = value
        return extras


@dataclass(frozen=True)
class _PackedInfos:
    """An episode's infos on their way, which turn into a list of dicts when they are unpickled."""

    packed: SerialInfos
    count: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self.packed, self.count)


def _unpacked(packed: SerialInfos, count: int) -> list[dict[str, Any]]:
    return packed.rows(1, count)[0]
