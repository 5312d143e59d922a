"""Notices that something which a traced step has read, such as a global variable, now holds another value."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from nbrollout.engines.registry import engine_for
from nbrollout.learn.parts.reach import PLAIN, UNSET, Reach, Reader

_Reading = tuple[Reader, Any]
"""A function that reads a value, and what it gave during the trace."""
_declared: ContextVar[list[_Reading] | None] = ContextVar("declared", default=None)


def depends_on(read: Reader) -> None:
    """Has the step that is being traced, if there is one, traced again once `read` gives another number."""
    readings = _declared.get()  # A user's `tf.function` puts this through AutoGraph, which can't read `:=`.
    if readings is not None:
        readings.append((read, read()))


@contextlib.contextmanager
def watching(step: Callable[..., Any]) -> Iterator[Callable[[], bool]]:
    """Notes all that a step can read as it is traced in this block, and what is passed to `depends_on`.

    It yields a function that says whether any of that has changed since. The values of variables don't count.
    """
    reach = Reach(step)
    before = [(read, read()) for read in reach.readers]
    readings: list[_Reading] = []
    structures: list[tuple[Any, Any]] = []

    def has_changed() -> bool:
        if not all(_is_same(read(), then) for read, then in readings):
            return True
        return any(engine_for(net).structure(net, then) != then for net, then in structures)

    previous = _declared.set(readings)
    try:
        yield has_changed
    finally:
        _declared.reset(previous)
    # What the trace itself changes, such as a count of traces, is no setting.
    readings += [(read, then) for read, then in before if _is_same(read(), then)]
    structures += [(net, engine_for(net).structure(net, None)) for net in reach.networks]


def _is_same(now: Any, then: Any) -> bool:
    if now is then or now is UNSET:  # A variable that was deleted leaves nothing to trace with.
        return True
    if type(now) is not type(then):
        return False
    if isinstance(now, tuple):
        return len(now) == len(then) and all(map(_is_same, now, then))
    return isinstance(now, PLAIN) and bool(now == then)
