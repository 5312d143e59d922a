"""Starts and waits for background threads, in the notebook and in workers."""

import threading
from collections.abc import Callable
from typing import Any


def start_daemon(name: str, target: Callable[..., None], *arguments: Any) -> threading.Thread:
    """Starts a daemon thread. Its name gets the prefix by which a finalizer knows that it runs in one of ours."""
    thread = threading.Thread(target=target, args=arguments, name=f"nbrollout_{name}", daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread, seconds: float) -> bool:
    """Waits up to `seconds` for a thread, and returns whether it is no longer running.

    Garbage collection can close a pool from any thread, so a thread may be asked to wait for itself. It then doesn't.
    """
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(seconds)
    return not thread.is_alive()
