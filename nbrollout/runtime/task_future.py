"""The future that an `Executor` hands out."""

import concurrent.futures
import contextlib
import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from nbrollout.worker.protocol import HEARTBEAT_SECONDS


class TaskFuture(concurrent.futures.Future[Any]):
    """Calls `on_wait` while it is waited for, since some front ends draw only what the cell's own thread sends."""

    _nbrollout_stays = True

    def __init__(self, on_wait: Callable[[], None]) -> None:
        super().__init__()
        self._on_wait: Callable[[], None] | None = on_wait
        self._claim_lock = threading.Lock()

    def claim(self) -> bool:
        """Whether its task should now run. Only the first to ask can get a yes."""
        return self._claim_lock.acquire(blocking=False) and self.set_running_or_notify_cancel()

    def settle(self, result: Any = None, error: BaseException | None = None) -> None:
        """The first outcome stands."""
        self._on_wait = None
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.set_result(result) if error is None else self.set_exception(error)

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._on_wait = None
            self.claim()  # Until then `wait` and `as_completed` don't count it as done.
        return cancelled

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(self._wait(timeout))
        finally:
            del self  # Or the exception, through its traceback, would hold the future that holds it.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._wait(timeout))

    def _wait(self, timeout: float | None) -> float | None:
        """Waits out most of `timeout`, and gives what is left of it."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        while (on_wait := self._on_wait) is not None and deadline - monotonic() > HEARTBEAT_SECONDS:
            try:
                super().exception(HEARTBEAT_SECONDS)
                break
            except TimeoutError:
                on_wait()
        return None if timeout is None else max(0.0, deadline - monotonic())
