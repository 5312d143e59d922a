"""Sets up and runs a worker that has a process to itself."""

import faulthandler
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NoReturn

from nbrollout.core.task import Isolation
from nbrollout.platform import scheduling, system
from nbrollout.worker import environ, protocol
from nbrollout.worker.output import PacketSender
from nbrollout.worker.protocol import HEARTBEAT_SECONDS, Packet, PacketKind, WorkerConfig
from nbrollout.worker.server import WorkerServer

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


def run(requests: "Connection", replies: "Connection") -> NoReturn:
    """Runs a local worker on two inherited connections. Cancellations arrive on `replies`."""
    for connection in (requests, replies):
        system.closed_in_forks(connection)
    system.prefer_for_oom_kill()
    scheduling.yield_to_waker()
    try:
        receive = partial(protocol.read, system.MessageReader(requests))
        config = pickle.loads(receive().parts[0][0])
        _apply_config(config)
        serve(config, receive, partial(protocol.write, replies), partial(_next_cancel, replies))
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
    """Redirects this process's output to the notebook, and answers requests until it is told to stop."""
    sender = PacketSender(write)
    server = WorkerServer(config.index, config.restarts, Isolation.OWN_PROCESS, sender.send)
    faulthandler.enable(2, all_threads=False)
    sender.capture()
    threading.Thread(target=_control_loop, args=(server, sender, next_cancel, config.timeout), daemon=True).start()
    sender.send(Packet(PacketKind.READY, os.getpid()))
    server.serve(receive)
    sender.flush()


def _next_cancel(connection: "Connection", seconds: float) -> int | None:
    return int(connection.recv_bytes()) if connection.poll(seconds) else None


def _apply_config(config: WorkerConfig) -> None:
    environ.replace_all(config.environ)
    sys.path[:] = config.path
    if os.path.isdir(config.cwd):
        os.chdir(config.cwd)
    sys.path_importer_cache.clear()
    sys.argv[1:] = []
    # A fork server may have cached a temporary folder from the environment variables that it started with.
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]


def _control_loop(
    server: WorkerServer, sender: PacketSender, next_cancel: Callable[[float], int | None], timeout: float | None
) -> None:
    """Receives cancellations and sends heartbeats, in a second thread, while the first runs the tasks."""
    # The upper limit keeps a huge `timeout` from overflowing faulthandler's timer.
    dump_after = None if timeout is None else min(max(0.9 * timeout, 3 * HEARTBEAT_SECONDS), 1e6)
    armed_at = -1e9
    try:
        while True:
            # This thread keeps putting off faulthandler's timer. If native code holds the GIL it can't, so the timer,
            # which needs no GIL, prints the worker's stack shortly before the notebook's timeout.
            if dump_after is not None and monotonic() - armed_at > dump_after / 4:
                faulthandler.dump_traceback_later(dump_after, file=2)
                armed_at = monotonic()
            number = next_cancel(HEARTBEAT_SECONDS)
            if number is not None:
                server.cancel(number)
            sender.flush()
            server.send_heartbeat()
    except (EOFError, OSError):
        system.exit_with_children()
