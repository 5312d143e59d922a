"""Starts background threads, and waits for them."""

import threading
from collections.abc import Callable

JOB_NAME = "nbrollout_job"
"""The name of each thread that runs a learner in the background."""


def is_in_job() -> bool:
    return threading.current_thread().name == JOB_NAME


def start_daemon(name: str, target: Callable[..., None], *arguments: object) -> threading.Thread:
    """Starts a daemon thread. Its name starts with "nbrollout_", so that a finalizer can tell that it is ours."""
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
