"""Keeps a later copy of an env from emptying the log file of Stable-Baselines3's `Monitor`.

A new `Monitor` opens its file for writing, which would erase the games that the first copy logged. So its module gets
an `open` of ours, which acts like the usual one except while a pool or a vector env makes such a copy.
"""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import IO, Any

from nbrollout.envs.group import wrapper_chain

_MODULE = "stable_baselines3.common.monitor"


class LogUse(Enum):
    """What a new env does with its monitor's log file."""

    BEGIN = auto()
    """It starts the file anew, as a `Monitor` usually does."""
    CONTINUE = auto()
    """It replaces an earlier env, so it appends to that env's file."""
    DISCARD = auto()
    """Its games are not those of training, so it writes them nowhere."""


_use = ContextVar("use", default=LogUse.BEGIN)
_finders_lock = threading.Lock()


def build(make: Callable[[Any], Any], use: LogUse, source: Any) -> Any:
    """Returns `make(source)`, whose monitors treat their files as `use` says."""
    if use is LogUse.BEGIN:
        return make(source)
    token = _use.set(use)
    try:
        with _our_open():
            env = make(source)
    finally:
        _use.reset(token)
    for layer in wrapper_chain(env):
        writer = getattr(layer, "__dict__", {}).get("results_writer")
        file = getattr(writer, "file_handler", None)
        if isinstance(file, _ContinuedFile):
            # Each row's time counts from the start that the header states, so the new monitor must use that start too.
            with contextlib.suppress(ValueError, KeyError):
                layer.t_start = json.loads(file.header.removeprefix("#"))["t_start"]
    return env


@contextlib.contextmanager
def _our_open() -> Iterator[None]:
    """Puts `_open` into the monitor module, even if the env's factory is the first to import that module."""
    if _MODULE in sys.modules:
        vars(sys.modules[_MODULE])["open"] = _open
        yield
        return
    finder = _Finder()
    # Another thread may be going through the list in an import, so it is replaced rather than changed.
    with _finders_lock:
        sys.meta_path = [finder, *sys.meta_path]
    try:
        yield
    finally:
        with _finders_lock:
            sys.meta_path = [each for each in sys.meta_path if each is not finder]


class _Finder:
    """Finds the monitor module where Python would, and has `_Loader` load it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    """Puts `_open` into the module before its code runs."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["open"] = _open
        super().exec_module(module)


def _open(path: str, mode: str = "r", **options: Any) -> "IO[str] | _ContinuedFile":
    use = _use.get()
    if use is LogUse.DISCARD and mode[0] in "wa":
        return open(os.devnull, mode, **options)
    if use is LogUse.CONTINUE and mode[0] == "w" and os.path.isfile(path) and os.path.getsize(path):
        return _ContinuedFile(open(path, "a+", **options))
    return open(path, mode, **options)


class _ContinuedFile:
    """Appends to a log that has a header already. It drops the new header, which is all up to the first `flush`."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._is_past_header = False
        file.seek(0)
        self.header = file.readline()

    def write(self, text: str) -> None:
        if self._is_past_header:
            self._file.write(text)

    def flush(self) -> None:
        self._is_past_header = True
        self._file.flush()

    def close(self) -> None:
        self._file.close()
