"""Saves the attributes of a new env, so that a used one can be put back as it was without being made again."""

import collections
import enum
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.env_state import CONTAINERS, fingerprint
from nbrollout.envs.infos import IMMUTABLE
from nbrollout.envs.layers import GYMNASIUMS_OWN, unknown_layers

_SNAPSHOT_TYPES = (*CONTAINERS, gym.Space, enum.Enum, range)
"""Besides arrays, numbers and strings, these are the types that a `FieldSnapshot` can put back."""
_MAX_PLAIN_BYTES = 1 << 20
_MAX_PLAIN_ITEMS = 4096
"""`PlainFields` saves no larger array and no longer container than these."""

Field = tuple[int, str]
"""The number of one of an env's layers, and the name of one of its attributes."""


def _is_plain(value: Any) -> bool:
    """Whether the value is a small piece of data, which is cheap to save and safe to put back."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject and value.nbytes <= _MAX_PLAIN_BYTES
    if type(value) in CONTAINERS and len(value) <= _MAX_PLAIN_ITEMS:
        return all(map(_is_plain_item, value.values() if isinstance(value, dict) else value))
    return type(value) in IMMUTABLE


def _is_plain_item(value: object) -> bool:
    """Only immutable items count, since a container inside a container may hold any amount of data."""
    return type(value) in IMMUTABLE or (type(value) is tuple and all(map(_is_plain_item, value)))


def _parts_of(values: Iterable[Any]) -> list[Any]:
    """The values and all that their containers hold, each once, without numbers, strings and the like."""
    found: dict[int, Any] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if type(value) not in IMMUTABLE and id(value) not in found:
            found[id(value)] = value
            if isinstance(value, CONTAINERS):
                waiting += value.values() if isinstance(value, dict) else value
    return list(found.values())


def _owner_of(value: object) -> int:
    """The id of the array that a view looks at, or else of the value itself."""
    return id(value.base if isinstance(value, np.ndarray) and value.base is not None else value)


def data_held_by(env: object) -> set[int]:
    """The ids of an env's attributes.

    An object that two envs both hold belongs to a class or a module, so restoring one env must not write into it.
    """
    values = [value for fields in unknown_layers(env) for value in fields.values()]
    return set(map(_owner_of, _parts_of(values) if isinstance(env, CompiledEnv) else values))


class _SavedData:
    """What some arrays and containers hold. It is put back in place, so views and second names go on sharing it."""

    def __init__(self, values: Iterable[Any], shared: Collection[int]) -> None:
        parts = [each for each in _parts_of(values) if _owner_of(each) not in shared]
        self._arrays = [(each, each.copy()) for each in parts if isinstance(each, np.ndarray) and each.flags.writeable]
        self._containers: list[tuple[Any, Any]] = [
            (each, each.copy()) for each in parts if isinstance(each, list | collections.deque | dict | set)
        ]

    def restore(self) -> None:
        for array, numbers in self._arrays:
            array[...] = numbers
        for container, items in self._containers:
            # A container that hasn't changed is not emptied and refilled, because another thread may be reading it.
            if not _hold_the_same(container, items):
                container.clear()
                refill = container.update if isinstance(container, dict | set) else container.extend
                refill(items)


def _hold_the_same(one: Any, other: Any) -> bool:
    if isinstance(one, set):
        return bool(one == other)
    if len(one) != len(other) or not all(map(operator.is_, one, other)):
        return False
    return not isinstance(one, dict) or all(map(operator.is_, one.values(), other.values()))


class PlainFields:
    """The small attributes of a new env that hold only data, so that some can be put back as they were.

    It never writes into those that are `shared` with other envs, as `data_held_by` gives them.
    """

    def __init__(self, env: object, shared: Collection[int]) -> None:
        self._layers = unknown_layers(env)
        self._present = {field for field, _ in self._items()}
        self._values = {field: value for field, value in self._items() if _is_plain(value)}
        self._contents = {field: _SavedData([value], shared) for field, value in self._values.items()}

    def states(self) -> dict[Field, bytes | None]:
        """A fingerprint of each attribute that `restore` could put back."""
        return {
            field: fingerprint(value)
            for field, value in self._items()
            if field in self._values or (field not in self._present and _is_plain(value))
        }

    def restore(self, fields: Iterable[Field]) -> None:
        for field in self._with_aliases(fields):
            layer, name = field
            if field in self._values:
                self._layers[layer][name] = self._values[field]
                self._contents[field].restore()
            elif field not in self._present:
                self._layers[layer].pop(name, None)

    def _with_aliases(self, fields: Iterable[Field]) -> set[Field]:
        """The fields, and all others that shared an array or a container with one of them when the env was new.

        Such a field may hold the right numbers and yet be a view of a newer array, so it must be put back as well.
        """
        chosen = set(fields)
        mutable = {field: value for field, value in self._values.items() if type(value) not in IMMUTABLE}
        owners = {_owner_of(mutable[field]) for field in chosen & mutable.keys()}
        return chosen | {field for field, value in mutable.items() if _owner_of(value) in owners}

    def _items(self) -> Iterator[tuple[Field, Any]]:
        for layer, fields in enumerate(self._layers):
            yield from [((layer, name), value) for name, value in fields.items() if name not in GYMNASIUMS_OWN]


class FieldSnapshot:
    """A copy of a `CompiledEnv`'s fields, which are all of its state.

    Putting them all back before an episode is quicker than finding out whether that is needed.
    """

    def __init__(self, env: CompiledEnv, shared: Collection[int]) -> None:
        self._fields = vars(env)
        self._values = dict(self._fields)
        self._contents = _SavedData(self._values.values(), shared)

    @staticmethod
    def fits(env: object) -> bool:
        if not isinstance(env, CompiledEnv):
            return False
        parts = _parts_of(value for name, value in vars(env).items() if name not in GYMNASIUMS_OWN)
        return all(
            not each.dtype.hasobject if isinstance(each, np.ndarray) else isinstance(each, _SNAPSHOT_TYPES)
            for each in parts
        )

    def restore(self) -> None:
        self._fields.clear()
        self._fields.update(self._values)
        self._contents.restore()
