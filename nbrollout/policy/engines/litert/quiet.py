"""Hides what LiteRT and its converter write straight to standard error, which the notebook would show in red."""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Iterator

lock = threading.RLock()
"""There is one standard error for all threads, and one graph optimiser in TensorFlow."""


@contextlib.contextmanager
def without_native_stderr() -> Iterator[None]:
    with lock, contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError, ValueError, AttributeError, io.UnsupportedOperation):
            sys.stderr.flush()
            saved = os.dup(2)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, 2)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
        yield
