"""The backends that stay in the caller's process: `thread` and `inline`. Neither can stop code that never returns."""

import os
import threading
from queue import SimpleQueue

from nbrollout.place import Sharing
from nbrollout.runtime.link import Listener, Usage
from nbrollout.worker.messages import Greeting, Kind, Packet
from nbrollout.worker.serve import Server


class _LocalLink:
    host: str | None = None

    def __init__(self, greeting: Greeting, listener: Listener, sharing: Sharing) -> None:
        self._listener = listener
        self._ended = False
        # Copied both ways, as a connection would, so that the caller and the worker never share an array.
        self.server = Server(greeting.index, greeting.restarts, sharing, lambda p: listener.received(p.copied()))
        listener.received(Packet(Kind.READY, os.getpid()))

    def cancel(self, number: int) -> None:
        self.server.cancel(number)

    def kill(self) -> None:
        self.server.cancel(1 << 62)
        if not self._ended:
            self._ended = True
            self._listener.ended("was abandoned")

    def poll(self) -> Usage:
        self.server.pulse()
        return Usage()


class ThreadLink(_LocalLink):
    def __init__(self, greeting: Greeting, listener: Listener) -> None:
        super().__init__(greeting, listener, Sharing.CONCURRENT)
        self._inbox: SimpleQueue[Packet] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="nbrollout_worker", daemon=True)
        self._thread.start()

    def send(self, packet: Packet) -> None:
        self._inbox.put(packet.copied())

    def stop(self) -> None:
        self._inbox.put(Packet(Kind.STOP))

    def kill(self) -> None:
        self.stop()
        super().kill()

    def join(self, seconds: float) -> bool:
        if not self._ended and self._thread is not threading.current_thread():
            self._thread.join(seconds)
        return self._ended

    def _serve(self) -> None:
        try:
            self.server.serve(self._inbox.get)
        finally:
            super().kill()


class InlineLink(_LocalLink):
    def __init__(self, greeting: Greeting, listener: Listener) -> None:
        super().__init__(greeting, listener, Sharing.TAKES_TURNS)
        self.server.meter.on_attention = self._attend

    def send(self, packet: Packet) -> None:
        self.server.answer(packet.copied())

    def stop(self) -> None:
        self.server.close()
        self.kill()

    def join(self, seconds: float) -> bool:
        return self._ended

    def poll(self) -> Usage:
        self.server.meter.attention = True
        return super().poll()

    def _attend(self) -> None:
        self.server.stop_if_cancelled()
        self._listener.attend()
