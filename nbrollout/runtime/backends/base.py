"""The interface between the notebook's record of a worker and the backend that runs the worker."""

from collections.abc import Callable
from typing import Protocol

from nbrollout.runtime.process_usage import Usage
from nbrollout.worker.protocol import Packet, WorkerConfig


class Listener(Protocol):
    """Receives everything that one worker sends. Its methods can be called from any thread."""

    def received(self, packet: Packet) -> None: ...

    def printed(self, line: str) -> None:
        """Takes a line that was written straight to the process's output, as by native code, not to `sys.stdout`."""

    def ended(self, how: str, error: Exception | None = None) -> None:
        """Is called once, after everything else.

        `how` completes the sentence "worker 3 ...". `error` is given when a new worker would fail in the same way.
        """

    def tick(self) -> None:
        """Lets the display update. Only an inline worker calls it, because it occupies the caller's thread."""


class Link(Protocol):
    """Starts one worker and communicates with it until it ends. Only `join` and an inline `send` ever block."""

    host: str | None

    def send(self, packet: Packet) -> None:
        """Delivers a packet whole or not at all, even if interrupted. The worker must have no request at the time."""

    def cancel(self, number: int) -> None: ...

    def stop(self) -> None:
        """Asks the worker to close what it holds and end."""

    def kill(self) -> None: ...

    def join(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether the worker has ended and all its resources are released."""

    def poll(self) -> Usage:
        """Returns the worker's usage. The monitor's thread calls it about ten times a second while there is work."""


LinkFactory = Callable[[WorkerConfig, Listener], Link]
