"""Reads what an env remembers, so that two envs, or one env at two moments, can be compared.

It sees Python's objects and NumPy's arrays. Of a native simulator it sees only what the env holds of it in Python. Of
a very large array or container, which is as a rule a data set, it reads only a sample.
"""

import collections
import contextlib
import functools
import io
import itertools
import pickle
import random
import types
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.envs import running_statistics
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.infos import IMMUTABLE
from nbrollout.envs.layers import GYMNASIUMS_OWN, inner_layers, is_from, is_known

OwnGenerator = np.random.Generator | np.random.RandomState | random.Random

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
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_MAX_WHOLE_BYTES = 8 << 20
"""Of a larger array, only a sample is read."""
_MAX_WHOLE_ITEMS = 10_000
"""Of a longer container, only a sample is read."""
_SAMPLE_SIZE = 4096
"""About this many evenly spaced entries make up a sample."""
_MAX_VERBATIM_BYTES = 1024
"""An array below this size is written out as it is. A larger one is replaced by checksums."""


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
        if is_known(obj):
            return _settings_of(obj), list(inner_layers(obj))
        if is_from(cls, _NO_STATE) or running_statistics.has_moments(obj):
            return cls.__name__
        if isinstance(obj, CONTAINERS) or is_from(cls, _PICKLED_AS_USUAL) or cls.__name__ == "MjModel":
            return NotImplemented
        if is_from(cls, ("torch.",)) and hasattr(obj, "detach"):
            return obj.detach().cpu().numpy()
        fields = running_statistics.fields_of(obj)
        return cls.__name__, {name: _abridged(fields[name]) for name in sorted(fields) if name not in GYMNASIUMS_OWN}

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
    if type(value) not in CONTAINERS or len(value) <= _MAX_WHOLE_ITEMS:
        return value
    stride = len(value) // _SAMPLE_SIZE
    if isinstance(value, list | tuple):
        return len(value), value[::stride]
    items = value.items() if isinstance(value, dict) else value
    return len(value), list(itertools.islice(items, 0, None, stride))


def _settings_of(layer: object) -> dict[str, Any]:
    """What a wrapper may have changed in one of Gymnasium's envs, such as its gravity."""
    if not (isinstance(layer, CompiledEnv) or is_from(type(layer), ("gymnasium.envs.",))):
        return {}
    fields = vars(layer)
    names = [name for name in sorted(fields) if type(fields[name]) in IMMUTABLE or name == "model"]
    return {name: fields[name] for name in names if name not in GYMNASIUMS_OWN}
