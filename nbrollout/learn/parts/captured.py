"""Notices that something which a traced step has read, such as a global variable, now holds another value."""

import contextlib
import dis
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

_PLAIN = (int, float, str, np.generic, type(None))
_UNSET = object()
_Reading = tuple[Callable[[], Any], Any]
"""A function that reads a value, and what it gave during the trace."""
_declared: ContextVar[list[_Reading] | None] = ContextVar("declared", default=None)


def depends_on(read: Callable[[], Any]) -> None:
    """Has the step that is being traced, if there is one, traced again once `read` gives another number."""
    if (readings := _declared.get()) is not None:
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
    """The numbers, strings and functions that a step and its helpers read by name, as they are now.

    `declared` are further values to follow, from `declarations`.
    """

    def __init__(self, step: Callable[..., Any], declared: Sequence[_Reading] = ()) -> None:
        values = [(read, read()) for read in readers_of(step)] + list(declared)
        self._values = [(read, value) for read, value in values if isinstance(value, (*_PLAIN, FunctionType))]

    def have_changed(self) -> bool:
        return not all(_is_same(read(), then) for read, then in self._values)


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
    return type(now) is type(then) and bool(now == then)


def _functions_in(value: Any) -> Iterator[FunctionType]:
    if isinstance(value, FunctionType):
        yield value
    elif isinstance(value, MethodType):
        yield from _functions_in(value.__func__)
    elif isinstance(value, partial):
        yield from _functions_in(value.func)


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
