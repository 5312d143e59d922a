"""Names for objects and for this process that, unlike `id()` and the pid, are never used twice."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class IdentityMap(Generic[T]):
    """Values kept for as long as their keys live. Keys need not be hashable, as TensorFlow's variables aren't."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, key: object) -> T | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def put(self, key: object, value: T) -> T:
        address, entries = id(key), self._entries
        entries[address] = weakref.ref(key, lambda _: entries.pop(address, None)), value
        return value


_tokens: IdentityMap[int] = IdentityMap()
_counter = itertools.count(1)
_process = os.urandom(12).hex()
_sent_first: dict[str, bool] = {}
_tokens_are_off = ContextVar("tokens_are_off", default=False)


def token(obj: object) -> int:
    """A number that stands for `obj` in this process."""
    if _tokens_are_off.get():
        return 0
    try:
        return _tokens.get(obj) or _tokens.put(obj, next(_counter))
    except TypeError:  # It can't be weakly referenced.
        return -id(obj)


@contextlib.contextmanager
def without_tokens() -> Iterator[None]:
    """Makes every token 0, for a digest that another process will compare with its own."""
    previous = _tokens_are_off.set(True)
    try:
        yield
    finally:
        _tokens_are_off.reset(previous)


def this_process() -> str:
    return _process


def is_origin(*, sending: bool) -> bool:
    """Whether this process is a notebook rather than a worker: a notebook sends before it receives."""
    return _sent_first.setdefault(_process, sending)


def _rename_process() -> None:
    global _process
    _process = os.urandom(12).hex()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_rename_process)
