"""Identifies objects and processes by values that, unlike `id()` and pids, are never reused."""

import itertools
import os
import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class IdentityMap(Generic[T]):
    """A mapping with weak keys that compares them by identity, so it also takes unhashable ones like `tf.Variable`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], T]] = {}

    def get(self, key: object) -> T | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def put(self, key: object, value: T) -> T:
        address = id(key)
        entries = self._entries
        entries[address] = weakref.ref(key, lambda _: entries.pop(address, None)), value
        return value


_tokens: IdentityMap[int] = IdentityMap()
_counter = itertools.count(1)
_process_id = os.urandom(12).hex()
_sent_first: dict[str, bool] = {}


def token(obj: object) -> int:
    """A number that identifies `obj` in this process."""
    try:
        return _tokens.get(obj) or _tokens.put(obj, next(_counter))
    except TypeError:  # The object can't be weakly referenced, so its id is the best that there is.
        return -id(obj)


def this_process() -> str:
    """A random string that identifies this process. A forked child gets a new one."""
    return _process_id


def is_notebook(*, sending: bool) -> bool:
    """Whether this process is the notebook and not a worker.

    The first call decides: the notebook sends before it receives, and a worker receives first. Every function that
    sends or receives therefore calls this, even if it ignores the answer.
    """
    return _sent_first.setdefault(_process_id, sending)


def _new_process_id() -> None:
    global _process_id
    _process_id = os.urandom(12).hex()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_process_id)
