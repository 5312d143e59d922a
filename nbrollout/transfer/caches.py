"""Functions under `functools.cache`. A factory that has run in a worker shouldn't run again for every message."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbrollout.transfer.context import Reduction, Walk, opening
from nbrollout.transfer.modules import goes_by_name


@dataclass
class _Entry:
    function: Any
    sent: bytes  # The sender's fingerprint of it.
    opened: bytes | None = None  # Ours, before it was used.


class Caches:
    """The cached functions that earlier messages brought, with what they have computed since."""

    def __init__(self, fingerprint: Callable[[object], bytes]) -> None:
        self._fingerprint = fingerprint
        self._entries: dict[str, _Entry] = {}

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        # One that has written into a global must run again, because the next message brings new globals.
        entries = self._entries.items()
        self._entries = {name: each for name, each in entries if self._fingerprint(each.function) == each.opened}
        yield
        for entry in self._entries.values():
            entry.opened = self._fingerprint(entry.function)

    def keep(self, name: str, sent: bytes, function: Any) -> Any:
        if name not in self._entries or self._entries[name].sent != sent:
            self._entries[name] = _Entry(function, sent)
        return self._entries[name].function


def reduce_cached_function(walk: Walk, function: Any) -> Reduction:
    if goes_by_name(function):
        walk.modules.add(function.__module__)
        return NotImplemented
    options, wrapped = function.cache_parameters(), function.__wrapped__
    name = getattr(wrapped, "__qualname__", "")
    return _cached, (wrapped, options["maxsize"], options["typed"], name, walk.lasting_fingerprint(function))


def _cached(wrapped: Any, maxsize: int | None, typed: bool, name: str, sent: bytes | None) -> Any:
    function, caches = functools.lru_cache(maxsize, typed)(wrapped), opening.get().caches
    return function if caches is None or sent is None else caches.keep(name, sent, function)
