"""Keeps what `set_attr` and `call_everywhere` have done to a run's envs, and does it again in another pool."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbrollout import serialization
from nbrollout.envs.changes import EnvChange
from nbrollout.policy.keeping.frozen import FrozenPolicy
from nbrollout.policy.keeping.saved import SavedPolicy
from nbrollout.pool import RolloutPool
from nbrollout.serialization.describing import Description, describe, is_alike
from nbrollout.serialization.identity import IdentityMap

_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True, eq=False)
class SavedChange:
    """One change of a pool's envs, apart from that pool."""

    number: int
    """It seeds what a call draws, as `EnvChange.number` does."""
    name: str
    is_call: bool
    description: Description
    shown: str
    """The value as a message shows it."""
    payloads: Sequence[serialization.Payload] | None
    """The distinct values, or `(args, kwargs)` of a call. It is None if a file couldn't hold them."""
    of_env: Sequence[int]
    """Which of those each env got."""

    @property
    def path(self) -> str:
        return _path(self.name, self.is_call)

    @property
    def adds_up(self) -> bool:
        """Whether it is a call without arguments, such as `next_level()`, of which each one counts."""
        return self.is_call and self.description[self.path] == "[]"

    def can_be_made(self, num_envs: int) -> bool:
        return self.payloads is not None and (len(self.of_env) == num_envs or not any(self.of_env))

    def for_envs(self, num_envs: int) -> EnvChange:
        assert self.payloads is not None
        of_env = self.of_env if any(self.of_env) else [0] * num_envs
        return EnvChange(self.number, self.name, self.is_call, tuple(self.payloads[at] for at in of_env))

    def to_record(self) -> dict[str, Any]:
        try:
            values = [_to_plain(payload.open(refill=False)) for payload in self.payloads or ()] or None
        except TypeError:
            values = None
        return {
            "number": self.number,
            "name": self.name,
            "is_call": self.is_call,
            "description": self.description,
            "shown": self.shown,
            "values": values,
            "of_env": list(self.of_env),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "SavedChange":
        name = str(record["name"])
        values = record["values"]
        payloads = values and [serialization.pack(_from_plain(value), name) for value in values]
        of_env = [int(at) for at in record["of_env"]]
        if payloads is not None and not all(0 <= at < len(payloads) for at in of_env):
            raise ValueError(f"it lacks a value of {name}")
        return cls(
            int(record["number"]),
            name,
            bool(record["is_call"]),
            dict(record["description"]),
            str(record["shown"]),
            payloads,
            of_env,
        )


_saved: IdentityMap[SavedChange] = IdentityMap()


def changes_of(pool: RolloutPool) -> list[SavedChange]:
    """The changes that all of a pool's envs have, in order."""
    return [_saved.get(change) or _saved.put(change, _saved_change(change)) for change in pool.training.changes]


def overridden(
    own: Sequence[SavedChange], start: Sequence[SavedChange], latest: Sequence[SavedChange], differing: Sequence[str]
) -> set[str]:
    """The paths of the changes in which a resuming cell has the last word.

    `own` are the cell's changes, and `differing` the paths at which its description is not the experiment's. A change
    that the cell has dropped stays dropped, unless the run itself went on to change that again.
    """
    found = {change.path for change in own if not change.description.keys().isdisjoint(differing)}
    # A constructor's argument or a class's attribute of the same name, such as "env.keywords['level']", counts too.
    names = {re.split(r"[.\[]", path)[-1].strip("']") for path in differing if path.startswith("env")}
    found |= {change.path for change in latest if change.name in names}
    dropped = {change.path for change in start} - {change.path for change in own}
    first = {each.path: each for each in start}
    last = {each.path: each for each in latest}
    return found | {path for path in dropped if path not in last or _is_among(first[path], [last[path]])}


def make_again(
    pool: RolloutPool, wanted: Sequence[SavedChange], last_word: Sequence[SavedChange], source: str, skips_unknown: bool
) -> set[str]:
    """Gives the pool's envs the `wanted` changes, in order. It returns the paths of those that they have no place for.

    `last_word` are changes that the cell has made, which may be to the same attributes under other names.
    """
    unmatched = changes_of(pool)
    made: dict[SavedChange, SavedChange] = {}
    for change in wanted:
        twin = next((each for each in unmatched if _is_among(change, [each])), None)
        if twin is not None:
            unmatched.remove(twin)
            made[change] = twin
    missing = [change for change in wanted if change not in made]
    stuck = [change for change in missing if not change.can_be_made(pool.num_envs)]
    if stuck:
        lines = [f"  pool.{each.path[:-1]}, ...)  # It was {each.shown}." for each in stuck]
        raise ValueError(
            f"{source} is from a run that gave its envs something which a file can't hold, or which was for another "
            "number of envs. Before this call, give it again as the run last had it:\n" + "\n".join(lines)
        )
    unknown: set[str] = set()
    if not missing:
        return unknown
    # A value that comes after a missing change is set again, so that it has the last word. A call must not run twice.
    for change in wanted[wanted.index(missing[0]) :]:
        if change.is_call and change in made:
            continue
        try:
            _make(pool, made.get(change, change).for_envs(pool.num_envs))
        except AttributeError:
            if not skips_unknown:
                raise
            unknown.add(change.path)
    for change in last_word:
        if not change.adds_up:
            _make(pool, change.for_envs(pool.num_envs))
    return unknown


def at_start(
    own: Sequence[SavedChange], start: Sequence[SavedChange], overridden: set[str], num_envs: int
) -> list[SavedChange]:
    """The changes with which a resumed run began. The cell's `own` stand in where a file couldn't hold the value."""
    replaced = overridden | {change.path for change in start if not change.can_be_made(num_envs)}
    return [each for each in start if each.path not in replaced] + [each for each in own if each.path in replaced]


def _is_among(change: SavedChange, others: Sequence[SavedChange]) -> bool:
    return any(other.path == change.path and is_alike(other.description, change.description) for other in others)


def _make(pool: RolloutPool, change: EnvChange) -> None:
    opened = {id(payload): payload.open(refill=False) for payload in set(change.payloads)}
    values = [opened[id(payload)] for payload in change.payloads]
    if change.is_call:
        args, kwargs = values[0]
        pool.call_everywhere(change.name, *args, **kwargs)
    else:
        pool.set_attr(change.name, values)


def _saved_change(change: EnvChange) -> SavedChange:
    payloads = list(dict.fromkeys(change.payloads))
    positions = {payload: at for at, payload in enumerate(payloads)}
    of_env = [positions[payload] for payload in change.payloads]
    opened = [payload.open(refill=False) for payload in payloads]
    if change.is_call:
        args, kwargs = opened[0]
        value = [*args, kwargs] if kwargs else list(args)
    else:
        value = opened[0] if len(opened) == 1 else [opened[at] for at in of_env]
    description = describe(value, _path(change.name, change.is_call))
    return SavedChange(
        change.number,
        change.name,
        change.is_call,
        description,
        f"{getattr(value, '__name__', None) or repr(value):.100}",
        payloads,
        of_env,
    )


def _path(name: str, is_call: bool) -> str:
    return f"{'call_everywhere' if is_call else 'set_attr'}({name!r})"


def _to_plain(value: Any) -> tuple[str, Any]:
    """A kind, and data that a file can hold. A subclass, such as an enum, would come back as its base, so it raises."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return "value", value
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        return "value", value
    if kind in _CONTAINERS.values():
        return kind.__name__, [_to_plain(each) for each in value]
    if kind is dict:
        return "dict", [(_to_plain(key), _to_plain(each)) for key, each in value.items()]
    if isinstance(value, Path):
        return "path", str(value)
    if kind is FrozenPolicy:
        return "policy", value._saved.to_record()
    raise TypeError(f"A file can't hold a {kind.__name__}.")


def _from_plain(record: tuple[str, Any]) -> Any:
    kind, content = record
    match kind:
        case "value":
            return content
        case "dict":
            return {_from_plain(key): _from_plain(each) for key, each in content}
        case "path":
            return Path(content)
        case "policy":
            return FrozenPolicy(SavedPolicy.from_record(content))
    return _CONTAINERS[kind](map(_from_plain, content))
