"""The forkserver backend (Linux), whose workers start with TensorFlow already imported.

One server process per kernel imports TensorFlow, and the workers of every pool are forked from it.
"""

import atexit
import contextlib
import functools
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping

import psutil

from nbrollout.platform import system, threads
from nbrollout.runtime.backends import spawn
from nbrollout.worker.protocol import WorkerConfig

_PRELOADED_MODULES = ("numpy.random", "gymnasium", "tensorflow", "keras", "nbrollout.rollout.tasks")
"""The fork server imports these, so that its workers spend no time or memory on them."""

assert sys.platform == "linux"

# Libraries read variables with these prefixes as they are imported, so other values need another server.
_READ_AT_IMPORT = (
    "TF_",
    "KERAS_",
    "CUDA_",
    "XLA_",
    "OMP_",
    "MKL_",
    "OPENBLAS_",
    "ONEDNN_",
    "NPY_",
    "NUMPY_",
    "LD_",
    "PYTHON",
    "PROTOCOL_BUFFERS_",
)


class _ForkServer:
    """The notebook's handle on a fork server: its process, and the socket on which it takes requests."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.requests, server_socket = socket.socketpair()
        child_end, self._sentinel = spawn.sentinel_pipe()
        idle_seconds = str(float(environ.get("NBROLLOUT_FORKSERVER_IDLE", 600)))
        command = [*spawn.ENTRY_POINT, "fork", str(server_socket.fileno()), idle_seconds, *_PRELOADED_MODULES]
        with server_socket, open(child_end):
            self.process = system.launch(command, environ, [server_socket.fileno()], child_end, subprocess.DEVNULL)
        threads.start_daemon("forkserver", self._reap)

    def _reap(self) -> None:
        self.process.wait()
        with _lock:
            self.requests.close()
            self._sentinel.close()


_lock = threading.RLock()
_servers: dict[tuple[tuple[str, str], ...], _ForkServer] = {}


def server_for(environ: Mapping[str, str], path: tuple[str, ...]) -> _ForkServer:
    """Returns a server that was started with these variables, starting one if needed, and stops unused others."""
    # Importing Keras imports OpenCV, which adds a folder that doesn't exist to LD_LIBRARY_PATH. Such folders are
    # ignored, or a server from `warm_up` would no longer match.
    libraries = os.pathsep.join(filter(os.path.isdir, environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    settings = {**environ, "LD_LIBRARY_PATH": libraries}
    key = tuple(sorted(item for item in settings.items() if item[0].startswith(_READ_AT_IMPORT)))
    with _lock:
        for other, server in list(_servers.items()):
            if server.process.poll() is not None:
                del _servers[other]
            elif other != key:
                with contextlib.suppress(psutil.Error):
                    if not psutil.Process(server.process.pid).children():
                        _servers.pop(other).process.kill()
        if key not in _servers:
            _servers[key] = _ForkServer(spawn.start_environment(environ, path))
        return _servers[key]


def server_pids() -> list[int]:
    return [server.process.pid for server in list(_servers.values()) if server.process.returncode is None]


@atexit.register
def stop_servers() -> None:
    while _servers:
        process = _servers.popitem()[1].process
        process.kill()
        process.wait()


system.in_forked_children(_servers.clear)


class _ForkedProcess:
    """A worker that was forked by the server. Only its parent can wait for it, so its exit code comes by a pipe."""

    def __init__(self, pid: int, status: int) -> None:
        self.pid = pid
        self._status = status
        self._process = psutil.Process(pid)

    def poll(self) -> int | None:
        with contextlib.suppress(psutil.Error):
            if self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE:
                return None
        return 0

    def wait(self) -> int | None:
        try:
            return _read_number(self._status)
        finally:
            os.close(self._status)


def _read_number(status: int) -> int | None:
    line = b""
    while (byte := os.read(status, 1)) not in (b"\n", b""):
        line += byte
    return int(line) if line else None


def _launch(
    config: WorkerConfig, handles: list[int], sentinel: int, output: int, wanted: Callable[[], bool]
) -> spawn.ChildProcess | None:
    status, their_status = os.pipe()
    with contextlib.ExitStack() as unless_forked:
        unless_forked.callback(os.close, status)
        with open(their_status, "wb"), _lock, contextlib.suppress(OSError):
            server = server_for(config.environ, config.path)
            socket.send_fds(server.requests, [b"f"], [*handles, sentinel, output, their_status], socket.MSG_DONTWAIT)
        answer = select.poll()
        answer.register(status, select.POLLIN)
        while not answer.poll(50):
            if not wanted():
                return None  # If the server still forks this worker, it finds its sentinel pipe closed and dies.
        if pid := _read_number(status):
            child = _ForkedProcess(pid, status)
            unless_forked.pop_all()
            return child
    os.write(output, b"nbrollout: the fork server could not fork safely, so this worker was spawned.\n")
    return spawn.launch(config, handles, sentinel, output, wanted)


open_link = functools.partial(spawn.ProcessLink, launcher=_launch)
