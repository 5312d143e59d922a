"""Finds what a gradient step can read: its outer variables, and what it can reach from those.

It goes through the user's functions, through lists and dicts, and through the attributes of the user's objects that
those functions name. It stops at a network, and at any other object of a library.
"""

import contextlib
import dis
import inspect
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from nbrollout.engines.tensorflow.networks import is_model
from nbrollout.serialization.bytecode import references
from nbrollout.serialization.describing.code import is_users, is_written_by_user
from nbrollout.serialization.introspection import class_variables, mro

Reader = Callable[[], Any]
"""Gives what one variable, attribute, container or array holds now."""
UNSET = object()
PLAIN = (int, float, str, bytes, np.generic)


class Reach:
    """A reader for everything that a step can reach, and the networks among that."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.readers: list[Reader] = []
        self.networks: list[Any] = []
        self._home = getattr(step, "__globals__", None)
        self._words = {"__call__"}
        """The names and strings in the functions found so far. They pick an object's attributes and a dict's keys."""
        known = 0
        while known < len(self._words):  # A function that is found late may name a part of an object found earlier.
            known = len(self._words)
            self._walk(step)

    def _walk(self, step: Callable[..., Any]) -> None:
        self.readers = []
        self.networks = []
        seen: dict[int, Any] = {}
        waiting = deque([step])
        while waiting:
            value = waiting.popleft()
            if isinstance(value, PLAIN) or id(value) in seen:
                continue
            seen[id(value)] = value
            if is_model(value):
                self.networks.append(value)
            else:
                waiting += self._inside(value)

    def _inside(self, value: Any) -> Iterator[Any]:
        """Notes how to read what may change in `value`, and yields what it holds."""
        if isinstance(value, np.ndarray):
            self._note(lambda: (value.shape, value.tobytes()))
        elif isinstance(value, tuple):
            yield from value
        elif isinstance(value, list | deque | set):
            yield from self._note(partial(tuple, value))
        elif isinstance(value, dict):
            yield self._note(self._reader_of_items(value))
        elif isinstance(value, MethodType):
            yield value.__func__
            yield from self._attributes(_owner(value))
        elif isinstance(value, partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, FunctionType) and (value.__globals__ is self._home or is_written_by_user(value)):
            found = references(value.__code__)
            self._words |= found.names | found.strings
            yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            yield from map(self._note, _outer_variables(value))
        else:
            yield _attribute(value, "__wrapped__")  # What a library's decorator, such as `tf.function`, was given.
            yield from self._attributes(value)

    def _reader_of_items(self, items: dict[Any, Any]) -> Reader:
        """If the code spells out some of the keys, the others are taken for a log that the step doesn't read."""
        if self._words.isdisjoint(items):
            return lambda: tuple(items.items())
        words = self._words
        return lambda: tuple(item for item in items.items() if item[0] in words)

    def _attributes(self, owner: Any) -> Iterator[Any]:
        kind = owner if isinstance(owner, type) else type(owner)
        if isinstance(owner, ModuleType):
            is_open = is_users(owner.__name__)
        else:
            is_open = isinstance(owner, SimpleNamespace | Namespace) or is_written_by_user(kind)
        for name in sorted(self._words) if is_open else ():
            if _attribute(owner, name) is not UNSET:
                yield self._note(partial(_attribute, owner, name))
                yield from (class_variables(base).get(name) for base in mro(kind)[1:])  # `super()` may reach these.

    def _note(self, read: Reader) -> Any:
        self.readers.append(read)
        return read()


def _outer_variables(function: FunctionType) -> list[Reader]:
    """A reader for each global and each enclosing variable that the function reads."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    readers: dict[tuple[str, str], Reader] = {}
    for each in _instructions(function.__code__):
        if each.opname == "LOAD_GLOBAL":
            readers[each.opname, each.argval] = partial(function.__globals__.get, each.argval, UNSET)
        elif each.opname == "LOAD_DEREF" and each.argval in cells:
            readers[each.opname, each.argval] = partial(_contents, cells[each.argval])
    return list(readers.values())


def _owner(method: MethodType) -> Any:
    """A method that is a `tf.function` is bound to a stand-in for its object."""
    owner: Any = method.__self__
    return owner.target if type(owner).__name__ == "TfMethodTarget" else owner


def _attribute(owner: Any, name: str) -> Any:
    """Runs none of the user's code, so a property is given as itself."""
    value = inspect.getattr_static(owner, name, UNSET)
    return getattr(owner, name, UNSET) if isinstance(value, MemberDescriptorType) else value


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return UNSET
