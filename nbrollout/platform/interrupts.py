"""Keeps Ctrl-C and the Stop button out of the few stretches that can't be left half done."""

import _thread
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType


def put_off() -> AbstractContextManager[None]:
    """Raises an interrupt at the end of the block, not inside it. A second one gets through at once.

    It costs system calls, so it has no place on the path of an ordinary call.
    """
    return _intercepted(held_back=1)


def put_off_all() -> AbstractContextManager[None]:
    """Like `put_off`, but a second interrupt waits too. Only for work that is sure to end."""
    return _intercepted(held_back=math.inf)


def never_lost() -> AbstractContextManager[None]:
    """Lets an interrupt through at once, and raises it again at the end of the block if code inside swallowed it."""
    return _intercepted(held_back=0)


@contextmanager
def _intercepted(held_back: float) -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    count, is_due = 0, False

    def intercept(number: int, frame: FrameType | None) -> None:
        nonlocal count, is_due
        count, is_due = count + 1, True
        if count > held_back:
            handler(number, frame)
            is_due = False  # The program has a handler of its own, which raises nothing.

    try:
        signal.signal(signal.SIGINT, intercept)
        yield
    except KeyboardInterrupt:
        is_due = False
        raise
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
