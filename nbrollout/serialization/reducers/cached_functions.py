"""The reducer for functions under `functools.cache`.

A worker keeps such a function's results from one payload to the next, so that a cached factory runs there only once.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbrollout.serialization.context import DumpContext, Reduction
from nbrollout.serialization.identity import this_process
from nbrollout.serialization.loading import is_loading_in_worker, load_context
from nbrollout.serialization.modules import is_found_by_name

_clears_repeated: dict[tuple[str, str, str], int] = {}  # By sender, module and function.


@dataclass
class _CacheEntry:
    """A cached function that this process has received."""

    function: object
    sent_fingerprint: bytes  # The function's fingerprint in the process that sent it.
    loaded_fingerprint: bytes | None = None  # Its fingerprint in this process, before it was first called.


class FunctionCaches:
    """The cached functions that earlier payloads brought, with the results that they have cached since."""

    def __init__(self, fingerprint: Callable[[object], bytes]) -> None:
        self._fingerprint = fingerprint
        self._entries: dict[str, _CacheEntry] = {}

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """The block in which a payload is loaded."""
        # A function that has changed one of its globals must run again, because this load brings new globals.
        entries = self._entries.items()
        self._entries = {
            name: each for name, each in entries if self._fingerprint(each.function) == each.loaded_fingerprint
        }
        yield
        for entry in self._entries.values():
            entry.loaded_fingerprint = self._fingerprint(entry.function)

    def get_or_add(self, name: str, sent_fingerprint: bytes, function: object) -> object:
        """The function received earlier under `name` if it had the same fingerprint, and otherwise `function`."""
        if name not in self._entries or self._entries[name].sent_fingerprint != sent_fingerprint:
            self._entries[name] = _CacheEntry(function, sent_fingerprint)
        return self._entries[name].function


def reduce_cached_function(context: DumpContext, function: Any) -> Reduction:
    if is_found_by_name(function):
        if not context.record_name(function):
            return NotImplemented
        return _import_cached, (function.__module__, function.__qualname__, this_process(), _times_cleared(function))
    options = function.cache_parameters()
    wrapped = function.__wrapped__
    name = getattr(wrapped, "__qualname__", "")
    cleared = _times_cleared(function)
    sent_fingerprint = None if context.hashing else context.reusable_fingerprint(function)
    return _new_cached, (wrapped, options["maxsize"], options["typed"], name, sent_fingerprint, cleared)


class _CountingClear:
    """A replacement for a function's `cache_clear` that counts its calls.

    The notebook's own cache may be empty before and after, so nothing else shows that workers should clear theirs.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self.count = 0

    def __call__(self) -> None:
        self.count += 1
        type(self._function).cache_clear(self._function)


def _times_cleared(function: Any) -> int:
    clear = vars(function).get("cache_clear")
    # `functools.wraps` copies attributes, so the counter may belong to another function.
    if type(clear) is not _CountingClear or clear._function is not function:
        clear = _CountingClear(function)
        function.cache_clear = clear
    return clear.count


def _import_cached(module: str, name: str, sender: str, cleared: int) -> object:
    """Import a cached function of a user module, and clear its cache if the sender has done so since the last time."""
    function: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    if is_loading_in_worker() and cleared > _clears_repeated.get((sender, module, name), 0):
        _clears_repeated[sender, module, name] = cleared
        if hasattr(type(function), "cache_clear"):
            type(function).cache_clear(function)
    return function


def _new_cached(
    wrapped: Callable[..., object],
    maxsize: int | None,
    typed: bool,
    name: str,
    sent_fingerprint: bytes | None,
    cleared: int,
) -> object:
    """Rebuild a cached function. `cleared` is an argument only so that `cache_clear()` changes the fingerprint."""
    function = functools.lru_cache(maxsize, typed)(wrapped)
    caches = load_context.get().caches
    if caches is None or sent_fingerprint is None:
        return function
    return caches.get_or_add(name, sent_fingerprint, function)
