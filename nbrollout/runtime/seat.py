"""The supervisor's record of one worker, and of the request that it is working on."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from nbrollout.place import Task
from nbrollout.runtime.link import Link, Opener, Usage
from nbrollout.runtime.local import InlineLink
from nbrollout.runtime.transcript import Transcript, is_greeting
from nbrollout.show.markup import for_terminal
from nbrollout.worker.failure import is_plumbing
from nbrollout.worker.messages import Counters, Greeting, Kind, Packet

_DUMP_LINE = re.compile(r'Timeout \(|Thread 0x|  File ".*", line \S+ in |  <no Python frame>|  \.\.\.|$')
_DUMPED_FRAME = re.compile(r'  File "(.*)", line \d+ in ')


@dataclass(frozen=True)
class Brief:
    """A task that brings a worker up to date. Once it has run, the worker's `knows[key]` is `value`."""

    key: Any
    value: Any
    task: Task


@dataclass(eq=False)
class Ticket:
    """One request. It is done when the worker has answered or ended."""

    worker: "Worker"
    task: Task
    number: int
    briefs: Sequence[Brief]
    request: Packet | None
    """Held until it is certain to have left."""
    environ: object = None
    reply: Packet | None = None
    cancelled: bool = False

    @property
    def done(self) -> bool:
        return self.reply is not None or self.worker.how_ended is not None


class Worker:
    """One process or thread in a seat. Its link calls the `Listener` methods, from any thread."""

    def __init__(
        self, greeting: Greeting, transcript: Transcript, wake: Callable[[Any], None], attend: Callable[[], None]
    ) -> None:
        self.index = greeting.index
        self.pid: int | None = None
        self.link: Link | None = None
        self.ticket: Ticket | None = None
        self.knows: dict[Any, Any] = {}
        self.answered = 0
        self.answered_at: float | None = None
        self.counters = Counters()
        self.usage = Usage()
        self.first_memory: int | None = None
        self.patient = True
        self.still_for = self.cancelled_for = 0.0
        self.timed_out_after: float | None = None
        self.stack = ""
        self.dump: list[str] = []
        """What faulthandler printed because native code held the GIL."""
        self.last_lines: deque[str] = deque(maxlen=25)
        self.how_ended: str | None = None
        self.verdict: Exception | None = None
        """Raised in place of trying again."""
        self.dismissal: str | None = None
        """Why it was ended on purpose; empty if that needs no mention."""
        self.reported = self.is_closing = False
        self.attend = attend
        self._greeting, self._transcript, self._wake = greeting, transcript, wake
        self._dumping = False

    def open(self, opener: Opener) -> None:
        self.link = opener(self._greeting, self)

    @property
    def busy(self) -> bool:
        return self.ticket is not None and self.how_ended is None

    def call_off(self) -> None:
        if (ticket := self.ticket) is not None and not ticket.cancelled and self.link is not None:
            self.link.cancel(ticket.number)
            ticket.cancelled = True

    def take_back(self) -> None:
        """Calls off the request and sees to it that it will be answered, even if an interrupt came as it was sent."""
        self.call_off()
        if (ticket := self.ticket) is None or ticket.request is None or self.link is None or not self.busy:
            return
        if isinstance(self.link, InlineLink):  # Whatever part of it was to run has run.
            for brief in ticket.briefs:
                self.knows.pop(brief.key, None)
            self.received(Packet(Kind.CANCELLED, ticket.number, (), self.counters))
        else:
            self.link.send(ticket.request)
        ticket.request = None

    def received(self, packet: Packet) -> None:
        kind = packet.kind
        if kind == Kind.OUTPUT:
            for at, line in enumerate(map(for_terminal, packet.text.split("\n"))):
                self.last_lines.append(line)
                self._transcript.add(self.index, line, skipped=0 if at else packet.number)
        elif kind == Kind.CLOSING:
            self.is_closing = True
        elif kind == Kind.READY:
            self.pid, self.still_for = packet.number, 0.0
        elif (ticket := self.ticket) is not None and ticket.number == packet.number:
            counters = Counters(*packet.counters)
            if counters.beat > self.counters.beat or kind != Kind.PULSE:
                self.counters, self.patient, self.still_for = counters, counters.patient, 0.0
                self.stack, self.dump = "", []
            if kind == Kind.PULSE:
                self.stack = for_terminal(packet.text) or self.stack
            else:
                self._finish(ticket, packet)

    def _finish(self, ticket: Ticket, reply: Packet) -> None:
        for brief in ticket.briefs[: reply.finished]:
            self.knows[brief.key] = brief.value
        for brief in ticket.briefs[reply.finished : reply.finished + 1]:
            self.knows.pop(brief.key, None)  # It may have been applied in part.
        self.answered += 1
        self.answered_at = monotonic()
        self.ticket, self.cancelled_for = None, 0.0
        ticket.reply = reply
        self._wake(None)

    def printed(self, line: str) -> None:
        line = for_terminal(line)
        if line.startswith("Timeout (") and line.endswith(")!"):
            self._dumping, self.dump = True, []
        self._dumping = self._dumping and _DUMP_LINE.match(line) is not None
        if self._dumping:
            self.dump.append(line)
        elif not is_greeting(line) and not _buries_the_crash(line):
            self.last_lines.append(line)
            self._transcript.add(self.index, line)

    def ended(self, how: str, error: Exception | None = None) -> None:
        self.verdict = self.verdict or error
        self.how_ended = for_terminal(how)
        self._wake(None)

    def kill(self, *, verdict: Exception | None = None, dismissal: str | None = None) -> None:
        self.verdict, self.dismissal = verdict, dismissal
        if self.link is not None:
            self.link.kill()
        else:
            self.ended("was never started")


def _buries_the_crash(line: str) -> bool:
    """Whether this is one of the lines of faulthandler's report that would crowd out the user's own."""
    frame = _DUMPED_FRAME.match(line)
    return is_plumbing(frame[1]) if frame else line.startswith("Extension modules: ")


@dataclass
class Seat:
    """A position in the pool. Its totals carry on when its worker is replaced."""

    worker: Worker
    envs: int = 0
    restarts: int = 0
    earlier: Counters = field(default_factory=Counters)
    waited: float = 0.0
    """Seconds between one request and the next, not counting pauses long enough to be the user's own."""
