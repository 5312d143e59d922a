"""Finds the attributes that a call has changed in an env, so that a replacement can be given them.

The call itself is not repeated: it may have written a file, or have read a state that the new env lacks.
"""

import collections
import contextlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from nbrollout import serialization
from nbrollout.envs.group import EnvGroup, user_code, wrapper_chain
from nbrollout.envs.infos import IMMUTABLE
from nbrollout.envs.tasks import Encoded, EnvAttr, EnvTask, freeze
from nbrollout.errors import TransferError

UNWATCHED = frozenset({"reset", "step", "render", "close"})
"""What these methods change belongs to an episode or to a window, which a new env makes for itself."""
# Attributes are compared before and after each call. These limits keep that quick for an env with much data.
_MAX_DEPTH = 3
_MAX_ITEMS = 200
_MAX_ARRAY_BYTES = 1 << 20


class Field(NamedTuple):
    """An attribute of an env, or of one of its wrappers."""

    env: int
    layer: int
    """How many wrappers are around the attribute's owner."""
    name: str


@dataclass(frozen=True)
class WatchedCall(EnvTask):
    """Returns the results of `call`, and the new value of each attribute that it changed."""

    call: EnvAttr

    def run_on(self, worker: EnvGroup) -> tuple[list[Any], dict[Field, Encoded]]:
        results = []
        changed = {}
        for pair in self.call.arguments:
            index = pair[0]
            env = worker.entries[index].env
            if not _is_method(env, self.call.name):  # Gymnasium's `call` reads any other attribute.
                results += replace(self.call, arguments=[pair]).run_on(worker)
                continue
            before = _fields(index, env)
            contents = {field: _contents(value, _MAX_DEPTH) for field, value in before.items()}
            results += replace(self.call, arguments=[pair]).run_on(worker)
            for field, value in _fields(index, env).items():
                if field not in before or _contents(value, _MAX_DEPTH) != contents[field]:
                    with contextlib.suppress(TransferError):  # What can't be sent, such as a file, is left out.
                        changed[field] = freeze(value, field.name)
        return results, changed


@dataclass(frozen=True)
class SetField(EnvTask):
    """Gives a replacement's env a value that a call left in the lost one."""

    field: Field
    value: Encoded

    def run_on(self, worker: EnvGroup) -> None:
        index, layer, name = self.field
        with user_code(index, f"as {name} was set to what an earlier call had made it"):
            fields = vars(wrapper_chain(worker.entries[index].env)[layer])
            old = fields.get(name)
            new = serialization.decode(self.value)
            is_view = type(old) is np.ndarray and old.base is not None and old.flags.writeable
            if is_view and type(new) is np.ndarray and (old.shape, old.dtype) == (new.shape, new.dtype):
                old[...] = new  # The array may be a view of a simulator's memory, so it is filled in place.
            else:
                fields[name] = new


def _is_method(env: object, name: str) -> bool:
    """Whether the env has such a method. The attribute isn't read, because a property would run the user's code."""
    return any(callable(inspect.getattr_static(layer, name, None)) for layer in wrapper_chain(env))


def _fields(index: int, env: object) -> dict[Field, object]:
    layers = wrapper_chain(env)
    return {
        Field(index, depth, name): value
        for depth, layer in enumerate(layers)
        for name, value in getattr(layer, "__dict__", {}).items()
        if not any(value is each for each in layers)
    }


def _contents(value: Any, depth: int) -> object:
    """A snapshot of the value, which equals a later one only if the value is unchanged.

    A part that is large, or more than `depth` levels down, is not read. Only its identity and length are compared.
    """
    if type(value) in IMMUTABLE:
        return (value,)  # A bare NaN would never equal itself, but tuples compare by identity first.
    if isinstance(value, np.ndarray) and value.nbytes <= _MAX_ARRAY_BYTES:
        return value.shape, value.tobytes()
    if depth and not isinstance(value, type | ModuleType | FunctionType | gym.Space | gym.Env):
        is_container = isinstance(value, dict | list | tuple | set | collections.deque)
        parts = value if is_container else getattr(value, "__dict__", None)
        if isinstance(parts, Mapping) and len(parts) <= _MAX_ITEMS:
            return type(value), {key: _contents(part, depth - 1) for key, part in parts.items()}
        if parts is not None and len(parts) <= _MAX_ITEMS:
            return type(value), [_contents(part, depth - 1) for part in parts]
    return id(value), len(value) if type(value) in (dict, list, set) else None
