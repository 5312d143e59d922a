"""The `thread` and `inline` backends, whose workers run inside the notebook's process.

Neither can stop code that never returns.
"""

import os
from queue import SimpleQueue

from nbrollout.core.task import Isolation
from nbrollout.platform import threads
from nbrollout.runtime.backends.base import Listener
from nbrollout.runtime.process_usage import Usage
from nbrollout.worker.protocol import Packet, PacketKind, WorkerConfig
from nbrollout.worker.server import WorkerServer


class _LocalLink:
    """What the two in-process links share: a `WorkerServer` that they call directly."""

    host: str | None = None

    def __init__(self, config: WorkerConfig, listener: Listener, isolation: Isolation) -> None:
        self._listener = listener
        self._ended = False
        # Packets are copied both ways, as by a connection, so that the caller and the worker never share an array.
        self.server = WorkerServer(config.index, config.restarts, isolation, lambda p: listener.received(p.copied()))
        listener.received(Packet(PacketKind.READY, os.getpid()))

    def cancel(self, number: int) -> None:
        self.server.cancel(number)

    def kill(self) -> None:
        self.server.cancel(1 << 62)  # No request has a higher number, so this cancels all of them.
        if not self._ended:
            self._ended = True
            self._listener.ended("was abandoned")

    def poll(self) -> Usage:
        self.server.send_heartbeat()
        return Usage()


class ThreadLink(_LocalLink):
    """A link to a worker that is a thread."""

    def __init__(self, config: WorkerConfig, listener: Listener) -> None:
        super().__init__(config, listener, Isolation.THREAD)
        self._inbox: SimpleQueue[Packet] = SimpleQueue()
        self._thread = threads.start_daemon("worker", self._serve)

    def send(self, packet: Packet) -> None:
        self._inbox.put(packet.copied())

    def stop(self) -> None:
        self._inbox.put(Packet(PacketKind.STOP))

    def kill(self) -> None:
        self.stop()
        super().kill()

    def join(self, seconds: float) -> bool:
        if not self._ended:
            threads.join(self._thread, seconds)
        return self._ended

    def _serve(self) -> None:
        try:
            self.server.serve(self._inbox.get)
        finally:
            super().kill()


class InlineLink(_LocalLink):
    """A link to a worker that runs inside `send`, in the caller's own thread, where a debugger can reach it."""

    def __init__(self, config: WorkerConfig, listener: Listener) -> None:
        super().__init__(config, listener, Isolation.INLINE)
        self.server.stats.on_check_in = self._check_in

    def send(self, packet: Packet) -> None:
        self.server.answer(packet.copied())

    def stop(self) -> None:
        self.server.close()
        self.kill()

    def join(self, seconds: float) -> bool:
        return self._ended

    def poll(self) -> Usage:
        self.server.stats.check_in_requested = True
        return super().poll()

    def _check_in(self) -> None:
        self.server.stop_if_cancelled()
        self._listener.tick()
