"""Notices that something which a traced step has read, such as a global variable, now holds another value."""

import contextlib
import dis
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from nbrollout.engines.registry import engine_for
from nbrollout.engines.tensorflow.networks import is_model, is_tf_function

_PLAIN = (int, float, str, np.generic)
_UNSET = object()
_Reading = tuple[Callable[[], Any], Any]
"""A function that reads a value, and what it gave during the trace."""
_declared: ContextVar[list[_Reading] | None] = ContextVar("declared", default=None)


def depends_on(read: Callable[[], Any]) -> None:
    """Has the step that is being traced, if there is one, traced again once `read` gives another number."""
    readings = _declared.get()  # A user's `tf.function` puts this through AutoGraph, which can't read `:=`.
    if readings is not None:
        readings.append((read, read()))


@contextlib.contextmanager
def declarations() -> Iterator[list[_Reading]]:
    """Yields a list, which gets what is passed to `depends_on` in this block."""
    readings: list[_Reading] = []
    previous = _declared.set(readings)
    try:
        yield readings
    finally:
        _declared.reset(previous)


class CapturedValues:
    """What a step and its helpers read by name, as it is now, with the layers and attributes of any network in that.

    `declared` are further values to follow, from `declarations`.
    """

    def __init__(self, step: Callable[..., Any], declared: Sequence[_Reading] = ()) -> None:
        self._values = [(read, read()) for read in readers_of(step)] + list(declared)
        self._networks = [(net, engine_for(net).structure(net, None)) for _, net in self._values if is_model(net)]

    def have_changed(self) -> bool:
        if not all(_is_same(read(), then) for read, then in self._values):
            return True
        return any(engine_for(net).structure(net, then) != then for net, then in self._networks)


def readers_of(step: Callable[..., Any]) -> list[Callable[[], Any]]:
    """A function for each outer variable that a step or its helpers read, which gives its value.

    Helpers are the functions that it names, if they are from its own module or notebook.
    """
    readers: dict[str | int, Callable[[], Any]] = {}
    assigned = set()
    functions = list(_functions_in(step))
    for function in functions:  # The list grows as helpers are found.
        for key, read, is_assigned in _variables_of(function):
            readers[key] = read
            if is_assigned:
                assigned.add(key)
            for helper in _functions_in(read()):
                if helper.__globals__ is function.__globals__ and helper not in functions:
                    functions.append(helper)
    # What the step assigns, such as a count of its traces, changes with every trace and is no setting.
    return [read for key, read in readers.items() if key not in assigned]


def _is_same(now: Any, then: Any) -> bool:
    if now is then or now is _UNSET:  # A variable that was deleted leaves nothing to trace with.
        return True
    return isinstance(now, _PLAIN) and type(now) is type(then) and bool(now == then)


def _functions_in(value: Any) -> Iterator[FunctionType]:
    if isinstance(value, FunctionType):
        yield value
    elif isinstance(value, MethodType):
        yield from _functions_in(value.__func__)
    elif isinstance(value, partial):
        yield from _functions_in(value.func)
    elif is_tf_function(value):
        yield from _functions_in(value.python_function)


def _variables_of(function: FunctionType) -> Iterator[tuple[str | int, Callable[[], Any], bool]]:
    """For each use of an outer variable: what identifies it, a function that reads it, and whether it is assigned."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    for each in _instructions(function.__code__):
        is_assigned = each.opname.startswith("STORE_")
        if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            yield each.argval, partial(function.__globals__.get, each.argval, _UNSET), is_assigned
        elif each.opname in ("LOAD_DEREF", "STORE_DEREF") and each.argval in cells:
            yield id(cells[each.argval]), partial(_contents, cells[each.argval]), is_assigned


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _UNSET
