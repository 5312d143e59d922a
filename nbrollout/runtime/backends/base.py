"""The small protocol that every backend implements."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from nbrollout.worker.protocol import Packet, WorkerConfig


class Usage(NamedTuple):
    memory_bytes: int = 0
    cpu_seconds: float = 0.0


class Listener(Protocol):
    """Hears from one worker, in any thread."""

    def received(self, packet: Packet) -> None: ...

    def printed(self, line: str) -> None:
        """A line that went straight to the process's output, past `sys.stdout`."""

    def ended(self, how: str, error: Exception | None = None) -> None:
        """Comes once, last. `how` completes "worker 3 ...". `error` is given where trying again is pointless."""

    def tick(self) -> None:
        """Gives the caller's thread a moment to paint, where the worker runs in that thread."""


class Link(Protocol):
    """One worker, from its start to its end. Making one returns at once; only `join` and an inline `send` wait."""

    host: str | None

    def send(self, packet: Packet) -> None:
        """Delivers a packet whole or not at all, also when interrupted. Called only while the worker has no request."""

    def cancel(self, number: int) -> None: ...

    def stop(self) -> None:
        """Asks the worker to close what it holds and end."""

    def kill(self) -> None: ...

    def join(self, seconds: float) -> bool:
        """Whether the worker has ended and all it held is released."""

    def poll(self) -> Usage:
        """Called about ten times a second while there is work, from the monitor's thread."""


LinkFactory = Callable[[WorkerConfig, Listener], Link]
