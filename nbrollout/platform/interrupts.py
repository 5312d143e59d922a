"""Controls when Ctrl-C or the notebook's Stop button takes effect, for code that can't be left half done."""

import _thread
import functools
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_REPEAT_SECONDS = 0.05
"""The wait before an interrupt is repeated, in which the finalizer that dropped it can end."""


class _ThreadStop(threading.local):
    """Signals reach only the main thread. Another can be stopped only where it asks whether it should be."""

    check: Callable[[], None] | None = None
    is_intercepting = False
    """Whether it is in a block that raises an interrupt at its end, if that was held back or lost."""


_this_thread = _ThreadStop()


def poll() -> None:
    """Lets a background job's Stop take effect here, as `KeyboardInterrupt`. Long waits and long work call this."""
    if _this_thread.check is not None:
        _this_thread.check()


@contextmanager
def polling(check: Callable[[], None] | None) -> Iterator[None]:
    """Has `poll` call `check` in this thread during the block."""
    usual = _this_thread.check
    _this_thread.check = check
    try:
        yield
    finally:
        _this_thread.check = usual


def call_then_leave(body: Callable[[], T], leave: Callable[[], None]) -> T:
    """Calls `leave` after `body`, and again if an interrupt cuts that short. It must bear being repeated.

    This is no context manager, because an interrupt just as its `__exit__` began would skip all of that.
    """
    try:
        return body()
    finally:
        try:
            leave()
        except KeyboardInterrupt:
            leave()
            raise


def put_off() -> AbstractContextManager[None]:
    """Delays an interrupt until the end of the block. A second interrupt is raised at once.

    Changing the signal handler costs system calls, so don't use this in code that runs for every request.
    """
    return _intercepted(held_back=1)


def put_off_all() -> AbstractContextManager[None]:
    """Delays every interrupt until the end of the block. Use it only for work that is sure to end."""
    return _intercepted(held_back=math.inf)


def never_lost() -> AbstractContextManager[None]:
    """Lets an interrupt through at once, and raises it again at the end of the block if code inside swallowed it."""
    return _intercepted(held_back=0)


@contextmanager
def _intercepted(held_back: float) -> Iterator[None]:
    """Holds back the first `held_back` interrupts until the block ends, and lets any further one through."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        with polling(None if held_back else _this_thread.check):
            yield
        return
    count = 0
    is_due = False
    was_intercepting = _this_thread.is_intercepting

    def intercept(number: int, frame: FrameType | None) -> None:
        nonlocal count, is_due
        count += 1
        is_due = True
        if count > held_back:
            handler(number, frame)
            is_due = False  # The handler returned, so it is the program's own, and there is nothing to raise later.

    try:
        signal.signal(signal.SIGINT, intercept)
        _this_thread.is_intercepting = True
        yield
    except KeyboardInterrupt:
        is_due = False
        raise
    finally:
        _this_thread.is_intercepting = was_intercepting
        signal.signal(signal.SIGINT, handler)
        if is_due:
            handler(signal.SIGINT, None)


@functools.cache
def repeat_when_dropped() -> None:
    """From now on, an interrupt that Python drops in anybody's finalizer is repeated.

    One that arrives during a garbage collection often lands in a finalizer, and with TensorFlow loaded a collection
    can take a third of a second.
    """
    usual_hook = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        main = threading.main_thread()
        # At exit the main thread counts as ended, and another interrupt would only cut the next cleanup short.
        if dropped.exc_type is not KeyboardInterrupt or threading.current_thread() is not main or not main.is_alive():
            usual_hook(dropped)
        elif not _this_thread.is_intercepting:
            repeat_soon()

    sys.unraisablehook = hook


def repeat_soon() -> None:
    """Interrupts the main thread again in a moment.

    Python drops an interrupt that arrives in a finalizer, and the cell would otherwise run on.
    """
    with suppress(RuntimeError):  # The interpreter is exiting anyway.
        timer = threading.Timer(_REPEAT_SECONDS, _interrupt)
        timer.daemon = True
        timer.start()


def _interrupt() -> None:
    if hasattr(signal, "pthread_kill"):  # Unlike `interrupt_main`, a real signal also ends a sleep.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()
