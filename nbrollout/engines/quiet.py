"""Hides what converters and runtimes warn of or write straight to standard error, which a notebook shows in red."""

import contextlib
import io
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from nbrollout.platform import ipython, threads

lock = threading.RLock()
"""There is one standard error for all threads, and one graph optimiser in TensorFlow."""


@contextlib.contextmanager
def without_native_stderr() -> Iterator[None]:
    with lock, contextlib.ExitStack() as undo:
        # In a script, a background job would hide the main thread's errors too. A kernel sends those another way.
        if threads.is_in_job() and ipython.kernel_shell() is None:
            yield
            return
        with contextlib.suppress(OSError, ValueError, AttributeError, io.UnsupportedOperation):
            sys.stderr.flush()
            saved = os.dup(2)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, 2)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
        yield


class _FromThisThread:
    """Takes the place of a warning filter's pattern, and matches whatever the thread that made it warns of."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, text: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """In a background job, `catch_warnings` would hide the warnings of cells too, and undo their changes of filters."""
    if not threads.is_in_job():
        with warnings.catch_warnings(action="ignore"):
            yield
        return
    filters: Any = warnings.filters
    entry = ("ignore", _FromThisThread(), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        present: Any = warnings.filters  # A cell's `catch_warnings` may have copied the list.
        for each in (filters, present):
            if entry in each:
                each.remove(entry)
