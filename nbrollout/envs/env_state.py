"""Reads what an env remembers, so that two envs, or one env at two moments, can be compared.

It sees Python's objects and NumPy's arrays. Of a native simulator it sees only what the env holds of it in Python. Of
a very large array or container, which is as a rule a data set, it reads only a sample.
"""

import collections
import contextlib
import enum
import functools
import io
import itertools
import operator
import pickle
import random
import types
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.envs import running_statistics
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.infos import IMMUTABLE

OwnGenerator = np.random.Generator | np.random.RandomState | random.Random

_SELF_RESETTING = (
    "gymnasium.envs.",
    "gymnasium.wrappers.",
    "gymnasium.vector.sync_vector_env.",
    "ale_py.",
    "pettingzoo.",
    "mpe2.",
    "stable_baselines3.common.monitor.",
    "nbrollout.envs.",
)
"""The modules of envs and wrappers whose play after a seeded reset is known not to depend on earlier episodes."""
_EXCEPTIONS = ("MaxAndSkipObservation", "TurnBased", "Team")
"""The classes in those modules that may remember all the same.

`MaxAndSkipObservation` can show a frame of an earlier episode, if a later one ends in the middle of a skip.
`TurnBased` and `Team` have opponents, which may be the user's own and remember earlier games.
"""
_INNER_FIELDS = ("env", "envs", "aec_env", "simulator", "team")
"""The attributes in which wrappers and vector envs hold the envs inside them."""
_NO_STATE = (
    "nbrollout.policy.",
    "nbrollout.engines.",
    "nbrollout.envs.recorders.",
    "nbrollout.core.spaces.",
    "gymnasium.spaces.",
    "gymnasium.envs.",
    "keras.",
    "tensorflow.",
    "torch.nn.",
    "logging.",
    "threading.",
    "matplotlib.",
    "pygame.",
)
"""The modules of objects that an env uses but that don't remember its play. Many of them fill caches as they run."""
_PICKLED_AS_USUAL = ("builtins.", "collections.", "itertools.", "array.", "datetime.", "decimal.", "pandas.", "numpy.")
"""The modules of objects whose state is not in their attributes, and which pickle knows how to read."""
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_SNAPSHOT_TYPES = (*_CONTAINERS, gym.Space, enum.Enum, range)
"""Besides arrays, numbers and strings, these are the types that a `FieldSnapshot` can put back."""
_GYMNASIUMS_OWN = ("_np_random", "_np_random_seed", "_cached_spec")
"""Fields that a seeded reset sets, or that are filled when they are first read."""
_MAX_WHOLE_BYTES = 8 << 20
"""Of a larger array, only a sample is read."""
_MAX_WHOLE_ITEMS = 10_000
"""Of a longer container, only a sample is read."""
_SAMPLE_SIZE = 4096
"""About this many evenly spaced entries make up a sample."""
_MAX_VERBATIM_BYTES = 1024
"""An array below this size is written out as it is. A larger one is replaced by checksums."""

Field = tuple[int, str]
"""The number of one of an env's layers, and the name of one of its attributes."""


def resets_itself(env: object) -> bool:
    """Whether the env and all its wrappers are known to forget everything at a seeded reset."""
    return _is_known(env) and all(map(resets_itself, _inner_layers(env)))


def _is_known(layer: object) -> bool:
    """Whether this one layer, apart from those inside it, is known to forget everything at a seeded reset."""
    cls: type = type(layer)
    if not _is_known_class(cls):
        return False
    function = getattr(layer, "__dict__", {}).get("func")  # A wrapper such as TransformReward runs the user's code.
    return function is None or str(getattr(function, "__module__", "")).startswith("gymnasium.")


@functools.lru_cache(1024)
def _is_known_class(cls: type) -> bool:
    is_layer = hasattr(cls, "step") or hasattr(cls, "close")
    return is_layer and _is_from(cls, _SELF_RESETTING) and cls.__name__ not in _EXCEPTIONS


def _is_from(cls: type, modules: tuple[str, ...]) -> bool:
    return f"{cls.__module__}.".startswith(modules)


def _inner_layers(layer: object) -> Iterator[Any]:
    fields = getattr(layer, "__dict__", {})
    for name in _INNER_FIELDS:
        inner = fields.get(name)
        if isinstance(inner, list):
            yield from inner
        elif inner is not None:
            yield inner


def fingerprint(value: object, ignored: Collection[OwnGenerator] | None = None) -> bytes | None:
    """Bytes that differ if the state in `value` does, or None if it can't be read.

    The states of the `ignored` random generators don't count. With None, that of no generator does.
    """
    file = io.BytesIO()
    try:
        _StateReader(file, ignored).dump(value)
    except Exception:  # For example, a Python generator can't be read.
        return None
    return file.getvalue()


@dataclass
class Digest:
    """A checksum of a state, and its approximate size in bytes. Unlike a fingerprint, it holds no copy of the state."""

    checksum: int = 0
    size: int = 0

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self.size += len(data)


def digest(value: object) -> Digest | None:
    """The digest of the state in `value`, or None if it can't be read. The states of random generators don't count."""
    found = Digest()
    reader = _StateReader(found, None)
    try:
        reader.dump(value)
    except Exception:
        return None
    found.size += reader.array_bytes
    return found


def generators_in(env: object) -> list[OwnGenerator]:
    """The random generators that an env holds, other than `np_random`."""
    reader = _StateReader(io.BytesIO(), None)
    with contextlib.suppress(Exception):  # Those that were found up to an object that can't be read still count.
        reader.dump(env)
    return reader.generators


def reseed(generator: OwnGenerator, seed: np.random.SeedSequence) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(int(seed.generate_state(1)[0]))


class _StateReader(pickle.Pickler):
    """Writes what objects hold, in a form that is compared but never loaded.

    It is a pickler because pickle's own walk over objects is quick, and copes with cycles.
    """

    def __init__(self, file: io.BytesIO | Digest, ignored: Collection[OwnGenerator] | None) -> None:
        super().__init__(file, protocol=5)
        self._ignored = None if ignored is None else set(map(id, ignored))
        self.generators: list[OwnGenerator] = []
        self.array_bytes = 0

    def reducer_override(self, obj: Any) -> Any:
        # Every object is written as a call of `tuple` with a state. Replacing that class too would never end.
        if obj is tuple:
            return NotImplemented
        state = self._state_of(obj)
        if state is NotImplemented:
            return NotImplemented
        return tuple, (), [state]

    def _state_of(self, obj: Any) -> object:
        """What is written in place of `obj`, or `NotImplemented` if pickle is to write it as usual."""
        cls = type(obj)
        if isinstance(obj, np.ndarray | np.generic):
            if obj.dtype.hasobject:
                return _sample_of(obj).tolist()
            self.array_bytes += obj.nbytes
            content = obj.tobytes() if obj.nbytes < _MAX_VERBATIM_BYTES else _checksums(obj)
            return obj.shape, obj.dtype.num, content
        if isinstance(obj, type | types.ModuleType | types.BuiltinFunctionType):
            return obj.__name__
        if isinstance(obj, types.FunctionType):
            return obj.__name__, obj.__defaults__, obj.__closure__
        if isinstance(obj, types.CellType):
            return obj.cell_contents
        if isinstance(obj, types.MethodType):
            return obj.__func__, obj.__self__
        if isinstance(obj, functools.partial):
            return obj.func, obj.args, obj.keywords
        if isinstance(obj, OwnGenerator):
            return self._state_of_generator(obj)
        if _is_known(obj):
            return _settings_of(obj), list(_inner_layers(obj))
        if _is_from(cls, _NO_STATE) or running_statistics.has_moments(obj):
            return cls.__name__
        if isinstance(obj, _CONTAINERS) or _is_from(cls, _PICKLED_AS_USUAL) or cls.__name__ == "MjModel":
            return NotImplemented
        if _is_from(cls, ("torch.",)) and hasattr(obj, "detach"):
            return obj.detach().cpu().numpy()
        fields = running_statistics.fields_of(obj)
        return cls.__name__, {name: _abridged(fields[name]) for name in sorted(fields) if name not in _GYMNASIUMS_OWN}

    def _state_of_generator(self, generator: OwnGenerator) -> object:
        if isinstance(generator, random.SystemRandom):
            return None
        self.generators.append(generator)
        if self._ignored is None or id(generator) in self._ignored:
            return None
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def _checksums(array: np.ndarray | np.generic) -> tuple[int, int]:
    """Two checks that are quicker than a checksum of the whole array.

    The checksum of a sample shows if entries were reordered, and the sum of all bytes shows if any one has changed.
    """
    total = 0
    if array.nbytes <= _MAX_WHOLE_BYTES:
        data = np.ravel(array, "K").view(np.uint8)
        words = len(data) // 8 * 8
        total = int(data[:words].view(np.uint64).sum()) + int(data[words:].sum())
    return zlib.crc32(_sample_of(array).tobytes()), total


def _sample_of(array: np.ndarray | np.generic) -> np.ndarray:
    return array.flat[:: array.size // _SAMPLE_SIZE + 1]


def _abridged(value: Any) -> object:
    """The value itself, or the length and a sample of a very long container."""
    if type(value) not in _CONTAINERS or len(value) <= _MAX_WHOLE_ITEMS:
        return value
    stride = len(value) // _SAMPLE_SIZE
    if isinstance(value, list | tuple):
        return len(value), value[::stride]
    items = value.items() if isinstance(value, dict) else value
    return len(value), list(itertools.islice(items, 0, None, stride))


def _settings_of(layer: object) -> dict[str, Any]:
    """What a wrapper may have changed in one of Gymnasium's envs, such as its gravity."""
    if not (isinstance(layer, CompiledEnv) or _is_from(type(layer), ("gymnasium.envs.",))):
        return {}
    fields = vars(layer)
    names = [name for name in sorted(fields) if type(fields[name]) in IMMUTABLE or name == "model"]
    return {name: fields[name] for name in names if name not in _GYMNASIUMS_OWN}


def _unknown_layers(env: object) -> list[dict[str, Any]]:
    """The attributes of each of the env's layers that may remember earlier episodes."""
    layers = [env]
    for layer in layers:
        layers += [inner for inner in _inner_layers(layer) if not any(inner is each for each in layers)]
    return [vars(layer) for layer in layers if hasattr(layer, "__dict__") and not _is_known(layer)]


def _is_plain(value: Any) -> bool:
    """Whether the value is a small piece of data, which is cheap to save and safe to put back."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject and value.nbytes <= _MAX_WHOLE_BYTES // 8
    if type(value) in _CONTAINERS and len(value) <= _SAMPLE_SIZE:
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
            if isinstance(value, _CONTAINERS):
                waiting += value.values() if isinstance(value, dict) else value
    return list(found.values())


def _owner_of(value: object) -> int:
    """The id of the array that a view looks at, or else of the value itself."""
    return id(value.base if isinstance(value, np.ndarray) and value.base is not None else value)


def data_held_by(env: object) -> set[int]:
    """The ids of an env's attributes.

    An object that two envs both hold belongs to a class or a module, so restoring one env must not write into it.
    """
    values = [value for fields in _unknown_layers(env) for value in fields.values()]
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
        self._layers = _unknown_layers(env)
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
            yield from [((layer, name), value) for name, value in fields.items() if name not in _GYMNASIUMS_OWN]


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
        parts = _parts_of(value for name, value in vars(env).items() if name not in _GYMNASIUMS_OWN)
        return all(
            not each.dtype.hasobject if isinstance(each, np.ndarray) else isinstance(each, _SNAPSHOT_TYPES)
            for each in parts
        )

    def restore(self) -> None:
        self._fields.clear()
        self._fields.update(self._values)
        self._contents.restore()
