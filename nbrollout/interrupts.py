"""Keeps Ctrl-C and the Stop button out of the few stretches that can't be left half done."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType


@contextmanager
def put_off() -> Iterator[None]:
    """Raises an interrupt at the end of the block, not inside it. A second one gets through at once.

    It costs system calls, so it has no place on the path of an ordinary call.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    is_due = has_noted = False

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal is_due, has_noted
        is_due, has_noted = not has_noted, True
        if not is_due:
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, note)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_due:
            handler(signal.SIGINT, None)


def repeat_soon() -> None:
    """For an interrupt that landed in a finaliser, where Python would drop it and let the cell run on."""
    with suppress(RuntimeError):  # The interpreter is exiting anyway.
        timer = threading.Timer(0.05, _interrupt)
        timer.daemon = True
        timer.start()


def _interrupt() -> None:
    if hasattr(signal, "pthread_kill"):  # Only a real signal ends a sleep.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()
