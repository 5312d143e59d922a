"""Functions under `functools.cache`. A factory that has run in a worker shouldn't run again for every message."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbrollout.serialization.context import DumpContext, Reduction, load_context
from nbrollout.serialization.identity import is_origin, this_process
from nbrollout.serialization.modules import goes_by_name, is_local

_clears_followed: dict[tuple[str, str, str], int] = {}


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
    def loading(self) -> Iterator[None]:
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


def reduce_cached_function(walk: DumpContext, function: Any) -> Reduction:
    if goes_by_name(function):
        walk.modules.add(module := function.__module__)
        if not is_local(module):
            return NotImplemented
        walk.names.update(function.__qualname__.split("."))
        return _imported, (module, function.__qualname__, this_process(), _times_cleared(function))
    options, wrapped = function.cache_parameters(), function.__wrapped__
    name = getattr(wrapped, "__qualname__", "")
    cleared, sent = _times_cleared(function), walk.lasting_fingerprint(function)
    return _cached, (wrapped, options["maxsize"], options["typed"], name, sent, cleared)


class _CountingClear:
    """Replaces a function's `cache_clear`. Clearing a cache that only workers filled leaves no other trace."""

    def __init__(self, function: Any) -> None:
        self._function, self.count = function, 0

    def __call__(self) -> None:
        self.count += 1
        type(self._function).cache_clear(self._function)


def _times_cleared(function: Any) -> int:
    clear = vars(function).get("cache_clear")
    if type(clear) is not _CountingClear or clear._function is not function:  # `functools.wraps` copies attributes.
        clear = function.cache_clear = _CountingClear(function)
    return clear.count


def _imported(module: str, name: str, sender: str, cleared: int) -> Any:
    function: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    is_worker = not (load_context.get().at_home or is_origin(sending=False))
    if is_worker and cleared > _clears_followed.get((sender, module, name), 0):
        _clears_followed[sender, module, name] = cleared
        if hasattr(type(function), "cache_clear"):
            type(function).cache_clear(function)
    return function


def _cached(wrapped: Any, maxsize: int | None, typed: bool, name: str, sent: bytes | None, cleared: int) -> Any:
    """`cleared` is only there to count in the fingerprint."""
    function, caches = functools.lru_cache(maxsize, typed)(wrapped), load_context.get().caches
    return function if caches is None or sent is None else caches.keep(name, sent, function)
