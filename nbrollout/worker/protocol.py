"""The packets that a worker and the notebook exchange, and how they are written to a connection."""

import marshal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from nbrollout.platform import system

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Frames = Sequence[Any]
"""One encoded object, as `serialization.encode` returns it: a pickle, then the memory of its arrays."""

HEARTBEAT_SECONDS = 0.1
"""How often a busy worker reports its progress, and how often the notebook's waits stop to update the display."""
# An array's frame below this size is copied into the message. A larger one is written from its own memory.
_INLINE_BYTES = 1 << 13
# A packet below this size is cheap to copy and quick to send.
_SMALL_BYTES = 96 << 10


class PacketKind(IntEnum):
    """What a packet means. The notebook sends the first three kinds, and the worker sends the others."""

    CONFIG = 0
    REQUEST = 1
    """Its parts are tasks: any number that bring the worker up to date, then the one whose result is returned."""
    STOP = 2
    READY = 3
    RESULT = 4
    FAILURE = 5
    CANCELLED = 6
    HEARTBEAT = 7
    OUTPUT = 8
    CLOSING = 9
    """The worker was told to stop, and is now closing what it holds."""


class Counters(NamedTuple):
    """The values of a worker's `WorkerStats`, as they are sent with each heartbeat and reply."""

    heartbeat: int = 0
    completed: int = 0
    done: int = 0
    work_seconds: float = 0.0
    model_seconds: float = 0.0
    transfer_seconds: float = 0.0
    in_slow_section: bool = False

    def restarted(self) -> "Counters":
        """Returns these counters with `done` at 0, since that one counts only within a request."""
        return Counters(self.heartbeat, self.completed, 0, *self[3:])


class Packet(NamedTuple):
    """One message between a worker and the notebook.

    `number` is the request's number, except that READY has the pid there and OUTPUT the count of dropped lines. The
    parts stay encoded until they are used, so that a failure to decode one can be reported under its request's number.
    """

    kind: int
    number: int = 0
    parts: Sequence[Frames] = ()
    counters: tuple[Any, ...] = ()
    finished: int = 0
    """How many of the request's tasks ran to their end."""
    text: str = ""
    wake_on: int | None = None
    """In a request, the CPU on which the link should wake a local worker."""
    usual_cpus: tuple[int, ...] = ()
    """If the link has held the worker to that CPU, those that the worker must give itself back."""

    @property
    def nbytes(self) -> int:
        return sum([len(frame) for part in self.parts for frame in part])

    @property
    def is_small(self) -> bool:
        return self.nbytes < _SMALL_BYTES

    def fits(self, size: int) -> bool:
        """Whether `write` sends it with one system call of fewer than `size` bytes."""
        lengths = [len(frame) for part in self.parts for frame in part]
        return len(lengths) < system.VIEWS_PER_WRITE and sum(lengths) < size

    def copied(self) -> "Packet":
        """Returns a packet that shares no memory with the objects that this one was made from."""
        return self._replace(parts=[[bytearray(frame) for frame in part] for part in self.parts])


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker is told at its start: its index, and the notebook's import path, folder and variables."""

    index: int
    restarts: int
    timeout: float | None
    path: tuple[str, ...]
    cwd: str
    environ: dict[str, str]


@dataclass(frozen=True)
class Failure:
    """An exception in a worker, as it is sent to the notebook. `who` and `when` come from a `UserCodeError`."""

    who: str
    when: str
    traceback: str
    error: Frames | None
    """The exception itself, if it could be encoded."""
    summary: str
    is_caller_error: bool


def write(connection: "Connection", packet: Packet) -> None:
    """Sends a packet over a `multiprocess` connection. A small one takes a single system call."""
    bulk = []
    parts = []
    for part in packet.parts:
        frames: list[bytes | int] = []
        for frame in part:
            if type(frame) is bytes and len(frame) < _SMALL_BYTES:
                frames.append(frame)
                continue
            view = memoryview(frame).cast("B")
            if len(view) < _INLINE_BYTES:
                frames.append(view.tobytes())
            else:
                frames.append(len(view))  # A number tells `read` that so many bytes follow the message.
                bulk.append(view)
        parts.append(frames)
    message = marshal.dumps((int(packet.kind), packet.number, parts, *packet[3:]), 2)
    system.write_message(connection, message, bulk)


def read(reader: system.MessageReader) -> Packet:
    kind, number, parts, *rest = marshal.loads(reader.read_message())
    for part in parts:
        for at, frame in enumerate(part):
            if isinstance(frame, int):
                part[at] = _read_bulk(reader, frame)
            elif at:
                part[at] = bytearray(frame)  # Frames after the first are arrays' memory, which must be writable.
    return Packet(kind, number, parts, *rest)


def _read_bulk(reader: system.MessageReader, size: int) -> memoryview:
    import numpy as np

    # Unlike a bytearray, this memory isn't zeroed first, and NumPy asks the system for huge pages.
    frame = np.empty(size, np.uint8).data
    reader.read_into(frame)
    return frame
