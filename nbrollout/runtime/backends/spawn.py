"""The spawn backend: each worker is a fresh interpreter, reached through connections that have no address.

    caller ── small packets ─────────────▶ work connection ──▶ serve loop
       └── big ones ──▶ writer thread ───▶
    listener ◀──────── keeper thread ◀──── work connection ◀── replies, pulses, printed lines
             ◀──────── output thread ◀──── pipe ◀───────────── native output, crash dumps

Only the threads ever wait on a connection, and no interrupt reaches a thread, so no message is left half sent or read.
"""

import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Any, Protocol

import multiprocess.connection
import psutil

from nbrollout.platform import system
from nbrollout.runtime.backends.base import Listener, Usage
from nbrollout.runtime.backends.orphans import OrphanTracker
from nbrollout.runtime.process_usage import ProcessUsage
from nbrollout.worker import protocol
from nbrollout.worker.output import last_redraw
from nbrollout.worker.protocol import Packet, PacketKind, WorkerConfig

# -u reaches C's printf too, whose buffer a crash would take with it.
ENTRY_POINT = (sys.executable, "-P", "-u", "-m", "nbrollout.worker")


class Child(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int | None: ...


Launcher = Callable[[WorkerConfig, list[int], int, int, Callable[[], bool]], Child | None]
"""From the connections' handles, the lifeline, the output pipe and "is it still wanted?" to a process."""


def new_lifeline() -> tuple[int, Any]:
    """A pipe whose first end is for `system.die_with_parent`. Closing the second ends the process."""
    theirs, ours = os.pipe()
    return theirs, system.closed_in_forks(os.fdopen(ours, "wb", buffering=0))


def start_environment(environ: Mapping[str, str], path: tuple[str, ...]) -> dict[str, str]:
    """Lets a new interpreter find nbrollout and its libraries wherever the kernel did, but not the user's modules."""
    homes = {os.path.dirname(module.__path__[0]) for module in (sys.modules["nbrollout"], multiprocess, psutil)}
    kept = [entry for entry in path if entry in homes or entry.startswith((sys.prefix, sys.base_prefix))]
    asked = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {**environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys([*asked, *kept, *sorted(homes)]))}


def launch(config: WorkerConfig, handles: list[int], lifeline: int, output: int, wanted: Callable[[], bool]) -> Child:
    command = [*ENTRY_POINT, "serve", *map(str, handles)]
    return system.launch(command, start_environment(config.environ, config.path), handles, lifeline, output)


class ProcessLink:
    host: str | None = None

    def __init__(self, config: WorkerConfig, listener: Listener, launcher: Launcher = launch) -> None:
        self._listener = listener
        self._outbox: SimpleQueue[Packet | None] = SimpleQueue()
        self._outbox.put(Packet(PacketKind.GREETING, parts=[[pickle.dumps(config)]]))
        # Re-entrant, because garbage collection can close a pool from inside any of these methods.
        self._sending, self._controlling = threading.RLock(), threading.RLock()
        self._child: Child | None = None
        self._gauge: ProcessUsage | None = None
        self._strays: OrphanTracker | None = None
        self._work: Any = None
        self._control: Any = None
        self._wanted, self._ready, self._has_answered = True, False, False
        self._cancelled = 0
        self._keeper = _start_thread(self._keep, config, launcher)

    def send(self, packet: Packet) -> None:
        if self._ready and packet.is_small and system.SMALL_WRITES_ARE_WHOLE:
            # Only `with` takes a lock in a way that an interrupt can't leave held.
            with self._sending:
                try:
                    protocol.write(self._work, packet)
                except OSError:
                    return  # The keeper is about to report the death.
        else:
            self._outbox.put(packet)

    def cancel(self, number: int) -> None:
        with self._controlling, contextlib.suppress(OSError):
            self._cancelled = number
            if self._control is not None:
                self._control.send_bytes(b"%d" % number)

    def stop(self) -> None:
        if self._ready:
            self._outbox.put(Packet(PacketKind.STOP))
        else:
            self.kill()

    def kill(self) -> None:
        self._wanted = False
        if (child := self._child) is not None:
            for pid in [*system.descendants(child.pid), child.pid] if child.poll() is None else ():
                with contextlib.suppress(psutil.Error):
                    psutil.Process(pid).kill()
            system.kill_group(child.pid)
            with self._controlling:
                if not self._work.closed:
                    system.hang_up(self._work)

    def join(self, seconds: float) -> bool:
        if self._keeper is not threading.current_thread():
            self._keeper.join(seconds)
        return not self._keeper.is_alive()

    def poll(self) -> Usage:
        if (child := self._child) is not None and child.poll() is not None:
            self.kill()  # The worker's own children may hold its connection open.
        elif self._strays is not None:
            self._strays.survey()
        return self._gauge.read() if self._gauge else Usage()

    def _keep(self, config: WorkerConfig, launcher: Launcher) -> None:
        try:
            with contextlib.ExitStack() as held:
                how = self._live(held, config, launcher)
        except Exception as error:
            how = f"could not be started or reached ({error})"
        self._listener.ended(how)

    def _live(self, held: contextlib.ExitStack, config: WorkerConfig, launcher: Launcher) -> str:
        with contextlib.ExitStack() as theirs:
            self._work, their_work = multiprocess.connection.Pipe()
            held.callback(self._close, self._work)
            theirs.enter_context(their_work)
            self._control, their_control = multiprocess.connection.Pipe()
            held.callback(self._close, self._control)
            theirs.enter_context(their_control)
            their_lifeline, lifeline = new_lifeline()
            held.enter_context(lifeline)
            theirs.callback(os.close, their_lifeline)
            output, their_output = os.pipe()
            theirs.callback(os.close, their_output)
            handles = [their_work.fileno(), their_control.fileno()]
            try:
                self._child = child = launcher(config, handles, their_lifeline, their_output, lambda: self._wanted)
            finally:
                if self._child is None:
                    os.close(output)
        if child is None:
            return "was stopped"
        try:
            held.callback(_start_thread(self._relay, output).join, 0.5)
            held.callback(_start_thread(self._write).join, 0.5)
            held.callback(self._outbox.put, None)
            with self._controlling:
                if self._cancelled:  # Before there was a connection to say so on.
                    self.cancel(self._cancelled)
            if not self._wanted:
                self.kill()
            with contextlib.suppress(EOFError, OSError):
                while True:  # To the end, for a dead worker's last lines.
                    self._take(protocol.read(self._work))
        finally:
            self._ready = False
            self.kill()
            if self._strays is not None:
                self._strays.close()
            code, self._child = child.wait(), None
        return system.describe_exit(code)

    def _take(self, packet: Packet) -> None:
        if packet.kind == PacketKind.READY:
            self._gauge, self._strays, self._ready = ProcessUsage(packet.number), OrphanTracker(packet.number), True
        elif packet.kind == PacketKind.RESULT and not self._has_answered and self._strays is not None:
            self._has_answered = True
            self._strays.survey(now=True)  # What the envs' constructors have started.
        self._listener.received(packet)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (packet := self._outbox.get()) is not None:
                with self._sending:
                    protocol.write(self._work, packet)
                del packet

    def _relay(self, output: int) -> None:
        with open(output, "rb") as lines:
            while line := lines.readline(4096):
                self._listener.printed(last_redraw(line.rstrip(b"\n")))

    def _close(self, connection: Any) -> None:
        # Under the locks, so that no write can land on a descriptor whose number was given out again.
        with self._sending, self._controlling:
            connection.close()


def _start_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=f"nbrollout{target.__name__}", daemon=True)
    thread.start()
    return thread
