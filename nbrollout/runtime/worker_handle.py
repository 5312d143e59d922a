"""The notebook's record of one running worker, and of the request that it is working on."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from time import time

from nbrollout.core.task import SyncTask, Task
from nbrollout.display.markup import for_terminal
from nbrollout.platform import cells
from nbrollout.runtime.backends.base import Link, LinkFactory
from nbrollout.runtime.backends.in_process import InlineLink
from nbrollout.runtime.crash_report import StackDump, is_crash_noise
from nbrollout.runtime.output_log import OutputLog, is_startup_noise
from nbrollout.runtime.process_usage import Usage
from nbrollout.worker.protocol import Counters, Packet, PacketKind, WorkerConfig


@dataclass(eq=False)
class PendingRequest:
    """A request that was sent to a worker. It is done when the worker has replied or ended."""

    worker: "WorkerHandle"
    task: Task
    number: int
    sync_tasks: Sequence[SyncTask]
    packet: Packet | None
    """The packet is kept until it has certainly been sent, so that it can be sent again after an interrupt."""
    environ: object = None
    reply: Packet | None = None
    cancelled: bool = False
    news: bytes = b""
    """The latest `WorkerStats.news` of its task."""

    @property
    def done(self) -> bool:
        return self.reply is not None or self.worker.how_ended is not None


class WorkerHandle:
    """One worker process or thread, from its start to its end. A replacement gets a new handle.

    It is its link's `Listener`, so `received`, `printed` and `ended` can be called from any thread.
    """

    def __init__(
        self, config: WorkerConfig, output_log: OutputLog, wake: Callable[[None], None], tick: Callable[[], None]
    ) -> None:
        self.index = config.index
        self.pid: int | None = None
        self.link: Link | None = None
        self.request: PendingRequest | None = None
        self.synced: dict[Hashable, object] = {}
        """What this worker is known to have: the key and value of each `SyncTask` that it has run."""
        self.reply_count = 0
        self.replied_at: float | None = None
        """When it last replied, by the clock that runs only during cells."""
        self.counters = Counters()
        self.usage = Usage()
        self.baseline_memory: int | None = None
        """Its memory after its first requests, against which growth is measured."""
        self.in_slow_section = True
        """Whether it is starting, importing or the like, for which it is allowed longer than `timeout`."""
        self.seconds_without_progress = 0.0
        self.seconds_since_cancel = 0.0
        self.timed_out_after: float | None = None
        self.stack = ""
        self.dump = StackDump()
        self.last_lines: deque[str] = deque(maxlen=25)
        self.how_ended: str | None = None
        """None while it lives, and then words such as "exited with code 1"."""
        self.ended_at: float | None = None
        """When it ended, in seconds since the epoch."""
        self.fatal_error: Exception | None = None
        """If set, this error is raised instead of sending the worker's task again."""
        self.stop_reason: str | None = None
        """Why the worker was stopped on purpose, or None if it wasn't. With an empty reason, the user gets no
        warning."""
        self.reported = False
        """Whether its end has been raised as an error, so that its replacement needs no warning."""
        self.is_closing = False
        self.tick = tick
        self._config = config
        self._output_log = output_log
        self._wake = wake

    def start(self, link_factory: LinkFactory) -> None:
        self.link = link_factory(self._config, self)

    @property
    def busy(self) -> bool:
        return self.request is not None and self.how_ended is None

    @property
    def inline_error(self) -> BaseException | None:
        """The exception that an inline worker last caught, with its frames for %debug."""
        return self.link.server.last_error if isinstance(self.link, InlineLink) else None

    def cancel(self) -> None:
        request = self.request
        if request is not None and not request.cancelled and self.link is not None:
            self.link.cancel(request.number)
            request.cancelled = True

    def cancel_and_ensure_reply(self) -> None:
        """Cancels the request, and makes sure that a reply will come even if an interrupt cut the sending short."""
        self.cancel()
        request = self.request
        if request is None or request.packet is None or self.link is None or not self.busy:
            return
        if isinstance(self.link, InlineLink):
            # An inline worker runs inside `send`, so it has already stopped, and no reply will come from it.
            for sync_task in request.sync_tasks:
                self.synced.pop(sync_task.key, None)
            self.received(Packet(PacketKind.CANCELLED, request.number, (), self.counters))
        else:
            self.link.send(request.packet)
        request.packet = None

    def received(self, packet: Packet) -> None:
        kind = packet.kind
        if kind == PacketKind.OUTPUT:
            for at, line in enumerate(map(for_terminal, packet.text.split("\n"))):
                self.last_lines.append(line)
                self._output_log.add(self.index, line, skipped=0 if at else packet.number)
        elif kind == PacketKind.CLOSING:
            self.is_closing = True
        elif kind == PacketKind.READY:
            self.pid = packet.number
            self.seconds_without_progress = 0.0
        else:
            request = self.request
            if request is None or request.number != packet.number:
                return  # The packet belongs to an earlier request.
            counters = Counters(*packet.counters)
            if counters.heartbeat > self.counters.heartbeat or kind != PacketKind.HEARTBEAT:
                self.counters = counters
                self.in_slow_section = counters.in_slow_section
                self.seconds_without_progress = 0.0
                self.stack = ""
                self.dump.lines = []
            if kind == PacketKind.HEARTBEAT:
                self.stack = for_terminal(packet.text) or self.stack
                if packet.parts:
                    request.news = bytes(packet.parts[0][0])
            else:
                self._finish(request, packet)

    def _finish(self, request: PendingRequest, reply: Packet) -> None:
        for sync_task in request.sync_tasks[: reply.finished]:
            self.synced[sync_task.key] = sync_task.value
        if reply.finished < len(request.sync_tasks):
            # This task may have been applied in part, so it must be sent again.
            self.synced.pop(request.sync_tasks[reply.finished].key, None)
        self.reply_count += 1
        self.replied_at = cells.clock.seconds()
        self.request = None
        self.seconds_since_cancel = 0.0
        request.reply = reply
        self._wake(None)

    def printed(self, line: str) -> None:
        line = for_terminal(line)
        if not (self.dump.take(line) or is_startup_noise(line) or is_crash_noise(line)):
            self.last_lines.append(line)
            self._output_log.add(self.index, line)

    def ended(self, how: str, error: Exception | None = None) -> None:
        self.fatal_error = self.fatal_error or error
        self.ended_at = time()
        self.how_ended = for_terminal(how)
        self._wake(None)

    def kill(self, *, fatal_error: Exception | None = None, stop_reason: str | None = None) -> None:
        self.fatal_error = fatal_error
        self.stop_reason = stop_reason
        if self.link is not None:
            self.link.kill()
        else:
            self.ended("was never started")
