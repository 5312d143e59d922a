"""The spawn backend, in which each worker is a new Python process.

    caller ── small packets ─────────────▶ request connection ──▶ WorkerServer
       └── large ones ──▶ write thread ──▶
    listener ◀──────── read thread ◀────── reply connection ◀──── replies, heartbeats, printed lines
             ◀──────── output thread ◀──── pipe ◀──────────────── native output, crash reports

Cancellations go the other way on the reply connection. Requests don't, because Linux wakes a thread that waits to read
a socket whenever the other side has read from it.

Only the background threads ever block on a connection. Interrupts reach only the main thread, so no message is left
half sent or half read. The connections are inherited, and have no address that another program could connect to.
"""

import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Mapping
from io import FileIO
from queue import SimpleQueue
from typing import TYPE_CHECKING, Protocol

import multiprocess.connection
import psutil

from nbrollout.platform import system, threads
from nbrollout.runtime.backends.base import Listener
from nbrollout.runtime.backends.orphans import OrphanTracker
from nbrollout.runtime.backends.placement import Placement
from nbrollout.runtime.process_usage import ProcessUsage, Usage
from nbrollout.worker import protocol
from nbrollout.worker.output import last_redraw
from nbrollout.worker.protocol import Packet, PacketKind, WorkerConfig

if TYPE_CHECKING:  # `multiprocess` has no types, but its connections are the same as the standard library's.
    from multiprocessing.connection import Connection

# -u also unbuffers C's printf, whose buffered output would be lost in a crash.
ENTRY_POINT = (sys.executable, "-P", "-u", "-m", "nbrollout.worker")


class ChildProcess(Protocol):
    """The part of `subprocess.Popen` that a link needs, which a worker from the fork server also has."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int | None: ...


Launcher = Callable[[WorkerConfig, list[int], int, int, Callable[[], bool]], ChildProcess | None]
"""Starts a worker's process. It takes the config, the connections' handles, the sentinel pipe, the output pipe, and a
function that says whether the worker is still wanted. It returns None if it gave up."""


def sentinel_pipe() -> tuple[int, FileIO]:
    """Returns a child's and the notebook's end of a pipe for `system.die_with_parent`. Closing ours kills the child."""
    theirs, ours = os.pipe()
    return theirs, system.closed_in_forks(os.fdopen(ours, "wb", buffering=0))


def start_environment(environ: Mapping[str, str], path: tuple[str, ...]) -> dict[str, str]:
    """Returns variables with which a new Python finds the kernel's libraries, but not yet the user's modules."""
    homes = {os.path.dirname(module.__path__[0]) for module in (sys.modules["nbrollout"], multiprocess, psutil)}
    kept = [entry for entry in path if entry in homes or entry.startswith((sys.prefix, sys.base_prefix))]
    asked = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {**environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys([*asked, *kept, *sorted(homes)]))}


def launch(
    config: WorkerConfig, handles: list[int], sentinel: int, output: int, wanted: Callable[[], bool]
) -> ChildProcess:
    command = [*ENTRY_POINT, "serve", *map(str, handles)]
    return system.launch(command, start_environment(config.environ, config.path), handles, sentinel, output)


class ProcessLink:
    """A link to a worker that is a local process, whether spawned or forked."""

    host: str | None = None

    def __init__(self, config: WorkerConfig, listener: Listener, launcher: Launcher = launch) -> None:
        self._listener = listener
        self._outbox: SimpleQueue[Packet | None] = SimpleQueue()
        self._outbox.put(Packet(PacketKind.CONFIG, parts=[[pickle.dumps(config)]]))
        # These are re-entrant because garbage collection can close a pool from inside any of these methods.
        self._send_lock = threading.RLock()
        self._cancel_lock = threading.RLock()
        self._child: ChildProcess | None = None
        self._child_started: float | None = None
        self._usage: ProcessUsage | None = None
        self._orphans: OrphanTracker | None = None
        self._requests: Connection | None = None
        self._replies: Connection | None = None
        self._wanted = True
        self._ready = False
        self._has_replied = False
        self._cancelled = 0
        self._placement = Placement()
        self._whole_bytes = 0
        """A smaller packet fits in the connection's buffer, so the caller can write it without blocking."""
        self._reader = threads.start_daemon("read", self._read, config, launcher)

    def send(self, packet: Packet) -> None:
        packet = self._placement.hold_for(packet)
        if self._ready and packet.fits(self._whole_bytes):
            assert self._requests is not None
            # With `acquire` and `try`, an interrupt between the two would leave the lock held.
            with self._send_lock:
                try:
                    protocol.write(self._requests, packet)
                except OSError:
                    return  # The worker has died, and the read thread is about to report that.
        else:
            self._outbox.put(packet)

    def cancel(self, number: int) -> None:
        with self._cancel_lock, contextlib.suppress(OSError):
            self._cancelled = number
            if self._replies is not None:
                self._replies.send_bytes(b"%d" % number)

    def stop(self) -> None:
        if self._ready:
            self._outbox.put(Packet(PacketKind.STOP))
        else:
            self.kill()

    def kill(self) -> None:
        self._wanted = False
        child = self._child
        if child is not None:
            living = [*system.descendants(child.pid), child.pid] if child.poll() is None else []
            for pid in living:
                with contextlib.suppress(psutil.Error):
                    psutil.Process(pid).kill()
            system.kill_group(child.pid, self._child_started)
            with self._cancel_lock:
                for connection in (self._requests, self._replies):
                    if connection is not None and not connection.closed:
                        system.shutdown_connection(connection)

    def join(self, seconds: float) -> bool:
        return threads.join(self._reader, seconds)

    def poll(self) -> Usage:
        child = self._child
        if child is not None and child.poll() is not None:
            self.kill()  # The worker is dead, but its children may hold its connection open and hide that.
        elif self._orphans is not None:
            self._orphans.scan()
        return self._usage.read() if self._usage else Usage()

    def _read(self, config: WorkerConfig, launcher: Launcher) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                how = self._run_process(cleanup, config, launcher)
        except Exception as error:
            how = f"could not be started or reached ({error})"
        self._listener.ended(how)

    def _run_process(self, cleanup: contextlib.ExitStack, config: WorkerConfig, launcher: Launcher) -> str:
        """Starts the process, passes on its packets until it ends, and returns how it ended."""
        with contextlib.ExitStack() as theirs:
            requests, their_requests = multiprocess.connection.Pipe()
            self._requests = requests
            cleanup.callback(self._close, requests)
            self._whole_bytes = system.widen(requests)
            handles = [theirs.enter_context(their_requests).fileno()]
            replies, their_replies = multiprocess.connection.Pipe()
            self._replies = replies
            cleanup.callback(self._close, replies)
            handles.append(theirs.enter_context(their_replies).fileno())
            their_sentinel, sentinel = sentinel_pipe()
            cleanup.enter_context(sentinel)
            theirs.callback(os.close, their_sentinel)
            output, their_output = os.pipe()
            theirs.callback(os.close, their_output)
            try:
                child = launcher(config, handles, their_sentinel, their_output, lambda: self._wanted)
                self._child = child
            finally:
                if self._child is None:
                    os.close(output)
        if child is None:
            return "was stopped"
        self._child_started = system.start_time(child.pid)
        try:
            cleanup.callback(threads.start_daemon("read_output", self._read_output, output).join, 0.5)
            cleanup.callback(threads.start_daemon("write", self._write).join, 0.5)
            cleanup.callback(self._outbox.put, None)
            with self._cancel_lock:
                if self._cancelled:  # The request was cancelled before there was a connection to say so on.
                    self.cancel(self._cancelled)
            if not self._wanted:
                self.kill()
            with contextlib.suppress(EOFError, OSError):
                reader = system.MessageReader(replies)
                while True:  # Reading goes on to the end of the stream, to get a dead worker's last lines.
                    self._receive(protocol.read(reader))
                    self._placement.follow_worker()
        finally:
            self._ready = False
            self._placement.pid = None
            self.kill()
            if self._orphans is not None:
                self._orphans.close()
            code = child.wait()
            self._child = None
        return system.describe_exit(code)

    def _receive(self, packet: Packet) -> None:
        if packet.kind == PacketKind.READY and self._child is not None:
            self._usage = ProcessUsage(packet.number)
            # The id that the worker reports would name a stranger if a sandbox gave it a PID namespace of its own.
            self._orphans = OrphanTracker(self._child.pid)
            self._placement.pid = packet.number if packet.number == self._child.pid else None
            self._ready = True
        elif packet.kind == PacketKind.RESULT and not self._has_replied and self._orphans is not None:
            self._has_replied = True
            # The first request runs the user's constructors, which may have started processes.
            self._orphans.scan(now=True)
        self._listener.received(packet)

    def _write(self) -> None:
        assert self._requests is not None
        with contextlib.suppress(OSError):
            while (packet := self._outbox.get()) is not None:
                with self._send_lock:
                    protocol.write(self._requests, packet)
                del packet  # Otherwise its arrays would stay in memory while this thread waits for the next.

    def _read_output(self, output: int) -> None:
        with open(output, "rb") as lines:
            while line := lines.readline(4096):
                self._listener.printed(last_redraw(line.rstrip(b"\n")))

    def _close(self, connection: "Connection") -> None:
        # The locks keep a write from going to a descriptor number that has been reused for another file.
        with self._send_lock, self._cancel_lock:
            connection.close()
