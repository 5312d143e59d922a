"""The future that an `Executor` returns."""

import concurrent.futures
import contextlib
import math
import threading
from collections.abc import Callable, Collection
from time import monotonic
from typing import Any

from nbrollout.worker.protocol import HEARTBEAT_SECONDS


class TaskFuture(concurrent.futures.Future[Any]):
    """A future that calls `on_wait` about ten times a second while a thread waits for it.

    That keeps the dashboard moving in Jupyter front ends that draw only what the cell's own thread sends.
    """

    _nbrollout_stays = True  # The pickler refuses to send an object with this mark to a worker.

    def __init__(self, on_wait: Callable[[], None]) -> None:
        super().__init__()
        self._on_wait: Callable[[], None] | None = on_wait
        self.news = b""
        """What the task last gave to `executor_tasks.tell`. It is up to a second old."""
        self._claim_lock = threading.Lock()

    def claim(self) -> bool:
        """Marks the future as running, and returns whether its task should run. Only the first call can return True."""
        return self._claim_lock.acquire(blocking=False) and self.set_running_or_notify_cancel()

    def settle(self, result: object = None, error: BaseException | None = None) -> None:
        """Sets the result or the exception, unless the future already has one or was cancelled."""
        self._on_wait = None
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            if error is None:
                self.set_result(result)
            else:
                self.set_exception(error)

    def cancel(self) -> bool:
        cancelled = super().cancel()
        if cancelled:
            self._on_wait = None
            self.claim()  # `wait` and `as_completed` count a cancelled future as done only after this.
        return cancelled

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(self._wait(timeout))
        finally:
            del self  # Otherwise the future and its exception would form a cycle through this frame's traceback.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._wait(timeout))

    @staticmethod
    def wait_for_any(futures: Collection["TaskFuture"], seconds: float) -> None:
        """Waits until one of these futures of one executor is done, or `seconds` are over, and then calls `on_wait`."""
        concurrent.futures.wait(futures, seconds, concurrent.futures.FIRST_COMPLETED)
        on_wait = next(filter(None, [future._on_wait for future in futures]), None)
        if on_wait is not None:
            on_wait()

    def _wait(self, timeout: float | None) -> float | None:
        """Calls `on_wait` until the future is done or `timeout` is nearly over, and returns the seconds left."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        while deadline - monotonic() > HEARTBEAT_SECONDS:
            on_wait = self._on_wait  # It is read once, because another thread clears it when the future is done.
            if on_wait is None:
                break
            try:
                super().exception(HEARTBEAT_SECONDS)
                break
            except TimeoutError:
                on_wait()
        return None if timeout is None else max(0.0, deadline - monotonic())
