"""Sends what a worker prints to the notebook, at a bounded rate."""

import io
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from nbrollout.platform.rate_limit import RateLimiter
from nbrollout.worker.protocol import Packet, PacketKind

# An env that prints at every step would flood the connection, so lines beyond these limits are dropped.
_BURST = 200
_LINES_PER_SECOND = 100
_LONGEST_LINE = 2000


class PacketSender:
    """Sends all of a worker's packets, from any thread.

    Printed lines are sent before the next packet, so that they appear under the cell that caused them.
    """

    def __init__(self, write: Callable[[Packet], None]) -> None:
        self._write = write
        self._lock = threading.Lock()
        self._lines: deque[str] = deque(maxlen=10)
        self._printed = 0
        self._limiter = RateLimiter(_LINES_PER_SECOND, _BURST)
        if hasattr(os, "register_at_fork"):
            # If an env forks while the heartbeat thread is sending, the child would wait for that lock for ever.
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def capture(self) -> None:
        """Replaces `sys.stdout` and `sys.stderr` with streams that send their lines to the notebook."""
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(_LineWriter(self, fd), "utf-8", "backslashreplace", write_through=True) for fd in (1, 2)
        )

    def send(self, packet: Packet) -> None:
        with self._lock:
            if self._lines:
                self._flush()
            self._write(packet)

    def flush(self) -> None:
        # A finalizer can print in the middle of a send, so waiting for the lock here could deadlock.
        if self._lines and self._lock.acquire(blocking=False):
            try:
                self._flush()
            finally:
                self._lock.release()

    def print(self, line: str) -> None:
        self._lines.append(line[:_LONGEST_LINE])
        self._printed += 1
        if self._limiter.allows():
            self.flush()  # The line is sent at once, because the user's next statement may crash the process.

    def _flush(self) -> None:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        skipped = max(0, self._printed - len(lines))
        self._printed = 0
        self._write(Packet(PacketKind.OUTPUT, skipped, text="\n".join(lines)))


class _LineWriter(io.RawIOBase):
    """The raw stream under a worker's `sys.stdout` or `sys.stderr`, which hands whole lines to a `PacketSender`."""

    def __init__(self, sender: PacketSender, fd: int) -> None:
        self._sender = sender
        self._fd = fd
        self._pid = os.getpid()
        self._unfinished = b""
        self.name = "<stdout>" if fd == 1 else "<stderr>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # A child that the user forked must not write to its parent's connection.
            return os.write(self._fd, data)
        *lines, rest = (self._unfinished + bytes(data)).split(b"\n")
        self._unfinished = rest[-_LONGEST_LINE:]
        for line in lines:
            self._sender.print(last_redraw(line))
        return len(data)

    def flush(self) -> None:
        if self._unfinished and b"\r" not in self._unfinished:
            self.write(b"\n")


def last_redraw(line: bytes) -> str:
    """Returns the text after the last carriage return, which is what a terminal shows of a progress bar's line."""
    return line.rstrip(b"\r").rpartition(b"\r")[2][:_LONGEST_LINE].decode("utf-8", "replace")
