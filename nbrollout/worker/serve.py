"""The serve loop: runs each request's tasks, answers under the request's number, and reports while it works."""

import contextlib
import threading
from collections.abc import Callable
from time import perf_counter

from nbrollout import transfer
from nbrollout.place import Cancelled, Meter, Place, Sharing
from nbrollout.transfer.module_offers import take_warnings
from nbrollout.worker import failure
from nbrollout.worker.messages import Kind, Packet


class Server:
    """One worker. `send` must be safe to call from two threads: `pulse` and `cancel` come from a second one."""

    def __init__(self, index: int, restarts: int, sharing: Sharing, send: Callable[[Packet], None]) -> None:
        self.meter = Meter()
        self.meter.on_attention = self.stop_if_cancelled
        self.meter.on_patience = self.pulse
        self.place = Place(index, restarts, sharing, self.meter)
        self.last_error: BaseException | None = None
        """Kept only inline, where its frames can be debugged."""
        self._send = send
        self._number = self._cancelled = 0
        self._thread: int | None = None
        self._pulsed_beat = -1

    def serve(self, receive: Callable[[], Packet]) -> None:
        """Answers requests until told to stop."""
        while (packet := receive()).kind != Kind.STOP:
            self.answer(packet)
            del packet
        self.close()

    def answer(self, request: Packet) -> None:
        if request.number <= self._number:
            return  # An interrupted sender can't tell whether a request left, and so sends it again.
        meter = self.meter
        meter.done = finished = 0
        self._number, self._thread = request.number, threading.get_ident()
        try:
            for part in request.parts:
                if finished == len(request.parts) - 1:
                    self.stop_if_cancelled()
                meter.beat += 1
                result = transfer.decode(part).run(self.place)
                finished += 1
            began = perf_counter()
            kind, parts = Kind.RESULT, [transfer.encode(result, "the result")]
        except Cancelled:
            began = perf_counter()
            kind, parts = Kind.CANCELLED, []
        except BaseException as error:
            if self.place.sharing is Sharing.TAKES_TURNS:
                if isinstance(failure.original_of(error), KeyboardInterrupt):
                    self._thread = None
                    self._send(Packet(Kind.CANCELLED, request.number, (), self._counters(), finished))
                    raise
                self.last_error = failure.original_of(error)
            began = perf_counter()
            kind, parts = Kind.FAILURE, [transfer.encode(failure.describe(error), "the error")]
        self._thread = None
        warnings = "\n".join(take_warnings()) if kind == Kind.RESULT else ""
        reply = Packet(kind, request.number, parts, self._counters(), finished, warnings)
        with contextlib.nullcontext() if reply.is_small else meter.patient():
            self._send(reply)
        meter.transfer_seconds += perf_counter() - began

    def pulse(self) -> None:
        """Reports the counters if a request is under way, and where it stands if they haven't moved."""
        thread, beat = self._thread, self.meter.beat
        if thread is None and not self.meter.is_patient:
            return
        stack = failure.stack_of(thread) if thread and beat == self._pulsed_beat else ""
        self._pulsed_beat = beat
        self._send(Packet(Kind.PULSE, self._number, (), self._counters(), text=stack))

    def cancel(self, number: int) -> None:
        self._cancelled = max(self._cancelled, number)
        self.meter.attention = True

    def stop_if_cancelled(self) -> None:
        if self._cancelled >= self._number:
            raise Cancelled

    def close(self) -> None:
        service, self.place.service = self.place.service, None
        self.last_error = None
        if hasattr(service, "close"):
            self._send(Packet(Kind.CLOSING))
            service.close()

    def _counters(self) -> tuple[float, ...]:
        m = self.meter
        return m.beat, m.steps, m.done, m.env_seconds, m.policy_seconds, m.transfer_seconds, m.is_patient
