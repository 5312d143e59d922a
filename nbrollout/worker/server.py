"""A worker's request loop: runs each request's tasks, and replies under the request's number."""

import threading
from collections.abc import Callable
from operator import attrgetter
from time import perf_counter

from nbrollout import serialization
from nbrollout.core.task import Cancelled, Isolation, WorkerContext, WorkerStats
from nbrollout.platform import scheduling
from nbrollout.worker import failure
from nbrollout.worker.protocol import Counters, Packet, PacketKind

_read_counters = attrgetter(*Counters._fields)
"""Copies a `WorkerStats` into a plain tuple, since `marshal` can't write a named one."""
_SLOW_REPLY_BYTES = 8 << 20
"""To send this much may take longer than a short `timeout` allows."""


class WorkerServer:
    """Runs the requests of one worker, on any backend.

    A second thread calls `send_heartbeat` and `cancel`, so `send` must be safe to call from two threads.
    """

    def __init__(self, index: int, restarts: int, isolation: Isolation, send: Callable[[Packet], None]) -> None:
        self.stats = WorkerStats()
        self.stats.on_check_in = self.stop_if_cancelled
        self.stats.on_slow_section = self.send_heartbeat
        self.context = WorkerContext(index, restarts, isolation, self.stats)
        self.last_error: BaseException | None = None
        """The last task's exception. Only an inline worker keeps it, since only there can %debug reach its frames."""
        self._send = send
        self._number = 0
        self._cancelled = 0
        self._thread: int | None = None
        self._sent_heartbeat = -1

    def serve(self, receive: Callable[[], Packet]) -> None:
        """Answers requests until told to stop."""
        while True:
            packet = receive()
            if packet.kind == PacketKind.STOP:
                break
            self.answer(packet)
            del packet  # Otherwise its arrays would stay in memory while the worker waits for the next.
        self.close()

    def answer(self, request: Packet) -> None:
        if request.number <= self._number:
            return  # This is a repeat. After an interrupt, the notebook sends again a request that may not have left.
        if request.usual_cpus:
            scheduling.set_cpus(request.usual_cpus)
        stats = self.stats
        stats.done = 0
        finished = 0
        self._number = request.number
        self._thread = threading.get_ident()
        try:
            for part in request.parts:
                if finished == len(request.parts) - 1:
                    self.stop_if_cancelled()
                stats.heartbeat += 1
                result = serialization.decode(part).run(self.context)
                finished += 1
            began = perf_counter()
            kind = PacketKind.RESULT
            parts = [serialization.encode(result, "the result")]
        except Cancelled:
            began = perf_counter()
            kind = PacketKind.CANCELLED
            parts = []
        except BaseException as error:
            if self.context.isolation is Isolation.INLINE:
                if isinstance(failure.original_of(error), KeyboardInterrupt):
                    self._thread = None
                    self._send(Packet(PacketKind.CANCELLED, request.number, (), _read_counters(self.stats), finished))
                    raise
                self.last_error = failure.original_of(error)
            began = perf_counter()
            kind = PacketKind.FAILURE
            parts = [serialization.encode(failure.describe(error), "the error")]
        self._thread = None
        reply = Packet(kind, request.number, parts, _read_counters(self.stats), finished)
        if reply.nbytes < _SLOW_REPLY_BYTES:
            self._send(reply)
        else:
            with stats.slow_section():
                self._send(reply)
        stats.transfer_seconds += perf_counter() - began

    def send_heartbeat(self) -> None:
        """Sends the counters if a request is running, and also its stack if it has not advanced since the last time."""
        thread = self._thread
        heartbeat = self.stats.heartbeat
        if thread is None and not self.stats.in_slow_section:
            return
        stack = failure.stack_of(thread) if thread and heartbeat == self._sent_heartbeat else ""
        self._sent_heartbeat = heartbeat
        news = self.stats.news
        parts = [[news]] if news else ()
        self._send(Packet(PacketKind.HEARTBEAT, self._number, parts, _read_counters(self.stats), text=stack))

    def cancel(self, number: int) -> None:
        self._cancelled = max(self._cancelled, number)
        self.stats.check_in_requested = True

    def stop_if_cancelled(self) -> None:
        if self._cancelled >= self._number:
            raise Cancelled

    def close(self) -> None:
        state = self.context.state
        self.context.state = None
        self.last_error = None
        if hasattr(state, "close"):
            self._send(Packet(PacketKind.CLOSING))
            state.close()
