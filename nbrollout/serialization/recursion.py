"""Handles objects that are nested more deeply than the recursion limit allows."""

import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_FRAMES = 100_000  # The recursion limit for the second attempt.
_STACK_BYTES = 255 * 2**20  # Windows refuses a thread's stack of 256 MiB or more.
_lock = threading.RLock()


def retry_on_large_stack(work: Callable[[], T]) -> T:
    """Call `work`. If that raises `RecursionError`, call it again in a thread with a larger stack and limit."""
    try:
        return work()
    except RecursionError:
        pass
    from concurrent.futures import ThreadPoolExecutor

    # A higher limit alone would overflow the caller's C stack and crash the kernel.
    with _lock:
        limit = sys.getrecursionlimit()
        size = threading.stack_size(_STACK_BYTES)
        sys.setrecursionlimit(max(limit, _FRAMES))
        try:
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(work).result()
        finally:
            threading.stack_size(size)
            sys.setrecursionlimit(limit)
