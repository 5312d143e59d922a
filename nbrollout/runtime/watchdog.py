"""Decides when to kill a worker: it hangs, ignores a cancellation or uses too much memory."""

from collections.abc import Sequence

from nbrollout.core.status import Terms
from nbrollout.errors import WorkerDied
from nbrollout.runtime import resources, worker_errors
from nbrollout.runtime.resources import show_bytes
from nbrollout.runtime.worker_handle import WorkerHandle
from nbrollout.worker.protocol import HEARTBEAT_SECONDS

START_SECONDS = 120.0
"""The least time allowed for imports, constructors and traces, however short `timeout` is."""
# A worker that ignores a cancellation for this long is killed, or the next call would have to wait for it.
CANCEL_SECONDS = 2.0
_SLOW_SECTION_CANCEL_SECONDS = 60.0
"""A cancelled import or constructor is worth waiting this long for, since a new worker would have to repeat it."""
# A worker that has grown by fewer bytes than this isn't blamed for a shortage, since ending it would free little.
_MIN_GROWTH = 50 << 20


class Watchdog:
    """Enforces `timeout` and `memory_limit`, and keeps workers from using up the memory that the kernel needs."""

    def __init__(self, timeout: float | None, memory_limit: int | None, backend: str, terms: Terms) -> None:
        self.timeout = timeout
        self.memory_limit = memory_limit
        self._terms = terms
        self._can_kill = backend != "inline"
        self._is_local = backend != "ray"
        self._short_of_memory = False

    def is_stalled(self, worker: WorkerHandle) -> bool:
        """Returns whether the worker has made no progress for so long that the dashboard should say so."""
        is_timed = not self._terms.has_long_tasks and not worker.in_slow_section
        return is_timed and worker.seconds_without_progress > min(5.0, (self.timeout or 10.0) / 2)

    def inspect(self, workers: Sequence[WorkerHandle], elapsed: float, memory: resources.Memory) -> None:
        """Kills the workers that must go. The monitor's thread calls it, so it also works while the notebook is busy.

        `elapsed` is the number of seconds since the last inspection.
        """
        living = [w for w in workers if w.how_ended is None and w.fatal_error is None and w.stop_reason is None]
        if not self._can_kill:
            return
        for worker in living:
            if worker.baseline_memory is None and worker.reply_count > 1 and worker.usage.memory_bytes:
                worker.baseline_memory = worker.usage.memory_bytes
            request = worker.request
            if request is None:
                continue
            # Time is added up in short intervals, not read from a clock, so a laptop's sleep doesn't look like a hang.
            worker.seconds_without_progress += elapsed
            if request.cancelled and not worker.in_slow_section:
                worker.seconds_since_cancel += elapsed
            is_stuck_in_set_up = request.cancelled and worker.seconds_without_progress > _SLOW_SECTION_CANCEL_SECONDS
            allowed = self.timeout
            if allowed and worker.in_slow_section:
                allowed = max(allowed, START_SECONDS)
            if worker.seconds_since_cancel > CANCEL_SECONDS or is_stuck_in_set_up:
                worker.kill(stop_reason="did not stop the work that was called off")
            elif allowed and worker.seconds_without_progress > allowed + 3 * HEARTBEAT_SECONDS:
                worker.timed_out_after = allowed
                worker.kill(fatal_error=worker_errors.timed_out(worker, allowed))
            elif self.memory_limit and worker.usage.memory_bytes > 2 * self.memory_limit:
                self._kill_for_memory(worker, f"twice the memory_limit of {show_bytes(self.memory_limit)}")
        if self._is_local:
            self._protect_kernel_memory(living, memory)

    def reason_to_recycle(self, worker: WorkerHandle) -> str | None:
        """Returns why the worker should be replaced, or None. It is asked between requests, when no work is lost."""
        used = worker.usage.memory_bytes
        if self.memory_limit and used > self.memory_limit and worker.reply_count > 1:
            return f"used {show_bytes(used)} of memory, over the memory_limit of {show_bytes(self.memory_limit)}"
        if self._short_of_memory and worker.baseline_memory and used > 2 * worker.baseline_memory + _MIN_GROWTH:
            return f"grew from {show_bytes(worker.baseline_memory)} to {show_bytes(used)} while memory ran short"
        return None

    def _protect_kernel_memory(self, workers: Sequence[WorkerHandle], memory: resources.Memory) -> None:
        """Kills the largest worker if memory is nearly gone and it has grown, before the system kills the kernel."""
        # A sixteenth of the limit is kept free, but at least 64 MiB and at most 512 MiB.
        reserve = min(max(memory.limit // 16, 64 << 20), 512 << 20)
        self._short_of_memory = memory.free < 2.5 * reserve
        if memory.free < reserve and workers:
            largest = max(workers, key=lambda worker: worker.usage.memory_bytes)
            if largest.usage.memory_bytes - (largest.baseline_memory or 0) > max(reserve, _MIN_GROWTH):
                left = f"{show_bytes(memory.free)} of {show_bytes(memory.limit)} ({memory.source})"
                self._kill_for_memory(largest, f"which left only {left}")

    def _kill_for_memory(self, worker: WorkerHandle, measure: str) -> None:
        text = (
            f"worker {worker.index} was ended to protect the kernel: it used {show_bytes(worker.usage.memory_bytes)} "
            f"of memory, {measure}. Ask for less in one call, or look for something in {self._terms.user_code} that "
            "keeps growing."
        )
        worker.kill(fatal_error=WorkerDied(text))
