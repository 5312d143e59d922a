"""The life of a worker that has a process to itself."""

import faulthandler
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NoReturn

from nbrollout.platform import system
from nbrollout.task import Isolation
from nbrollout.worker import environ, protocol
from nbrollout.worker.output import Outlet
from nbrollout.worker.protocol import HEARTBEAT_SECONDS, Packet, PacketKind, WorkerConfig
from nbrollout.worker.server import WorkerServer


def run(work: Any, control: Any) -> NoReturn:
    """Serves on two inherited connections: one for requests and replies, one for cancelling."""
    for connection in (work, control):
        system.closed_in_forks(connection)
    system.volunteer_for_oom()
    try:
        config = pickle.loads(protocol.read(work).parts[0][0])
        _adopt(config)
        serve(
            config,
            partial(protocol.read, work),
            partial(protocol.write, work),
            lambda seconds: int(control.recv_bytes()) if control.poll(seconds) else None,
        )
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
    system.exit_with_children()


def serve(
    config: WorkerConfig,
    receive: Callable[[], Packet],
    write: Callable[[Packet], None],
    next_cancel: Callable[[float], int | None],
) -> None:
    """Takes over this process's output and answers requests until told to stop."""
    outlet = Outlet(write)
    server = WorkerServer(config.index, config.restarts, Isolation.OWN_PROCESS, outlet.send)
    faulthandler.enable(2, all_threads=False)
    outlet.capture()
    threading.Thread(target=_report, args=(server, outlet, next_cancel, config.timeout), daemon=True).start()
    outlet.send(Packet(PacketKind.READY, os.getpid()))
    server.serve(receive)
    outlet.flush()


def _adopt(config: WorkerConfig) -> None:
    environ.adopt(config.environ)
    sys.path[:] = config.path
    if os.path.isdir(config.cwd):
        os.chdir(config.cwd)
    sys.path_importer_cache.clear()
    sys.argv[1:] = []
    # What a fork server may have worked out from the variables that it started with.
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]


def _report(server: WorkerServer, outlet: Outlet, next_cancel: Callable[[float], Any], timeout: float | None) -> None:
    fuse = None if timeout is None else min(max(0.9 * timeout, 3 * HEARTBEAT_SECONDS), 1e6)
    lit = -1e9
    try:
        while True:
            # While native code holds the GIL this thread can't run to relight the fuse, and faulthandler, which
            # needs no GIL, prints where the worker stands shortly before the supervisor gives up on it.
            if fuse is not None and monotonic() - lit > fuse / 4:
                faulthandler.dump_traceback_later(fuse, file=2)
                lit = monotonic()
            if (number := next_cancel(HEARTBEAT_SECONDS)) is not None:
                server.cancel(number)
            outlet.flush()
            server.send_heartbeat()
    except (EOFError, OSError):
        system.exit_with_children()
