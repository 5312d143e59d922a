"""The fork server (Linux): imports TensorFlow once, never runs it, and forks a worker for each request."""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
from collections.abc import Sequence
from typing import NoReturn

from nbrollout.platform import system
from nbrollout.worker import process

assert sys.platform == "linux"


def run(handle: int, idle_seconds: float, modules: Sequence[str]) -> NoReturn:
    """Serves requests until the notebook closes the socket, or no worker has existed for `idle_seconds`.

    A request is five file descriptors: the four that `_become_worker` takes, and a status pipe. The server writes the
    worker's pid to that pipe, or 0 if it can't fork safely, and later the worker's exit code.
    """
    requests = socket.socket(fileno=handle)
    gc.disable()  # It would take a fifth of the time of these imports.
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # Otherwise each worker's garbage collector would write to every page, and so copy it.
    gc.enable()
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake)
    statuses: dict[int, int] = {}
    waiting = select.poll()
    waiting.register(handle, select.POLLIN)
    waiting.register(woken, select.POLLIN)
    while ready := dict(waiting.poll(None if statuses else idle_seconds * 1000)):
        if woken in ready:
            os.read(woken, 4096)
            _reap(statuses)
        if handle in ready:
            message, fds, _, _ = socket.recv_fds(requests, 1, 5)
            if not message:
                break
            *inherited, status = fds
            is_safe = _can_fork_safely()
            pid = os.fork() if is_safe else 0
            if is_safe and pid == 0:
                for fd in (requests.detach(), woken, wake, status, *statuses.values()):
                    os.close(fd)
                _become_worker(*inherited)
            _write_status(status, pid)
            if is_safe:
                statuses[pid] = status
            else:
                os.close(status)  # There is no worker, so no exit code will follow.
            for fd in inherited:
                os.close(fd)
    os._exit(0)


def _can_fork_safely() -> bool:
    """Returns whether this is the only thread and TensorFlow's runtime has not started.

    A fork copies locks but not the threads that hold them, so the worker could otherwise hang.
    """
    from tensorflow.python.eager import context

    runtime = context.context_safe()
    return len(os.listdir("/proc/self/task")) == 1 and (runtime is None or not runtime._initialized)


def _reap(statuses: dict[int, int]) -> None:
    for pid in list(statuses):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _write_status(statuses[pid], os.waitstatus_to_exitcode(status))
            os.close(statuses.pop(pid))


def _write_status(status: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(status, b"%d\n" % number)


def _become_worker(requests: int, replies: int, sentinel: int, output: int) -> NoReturn:
    os.setsid()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for source, target in ((sentinel, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(sentinel)
    os.close(output)
    system.die_with_parent()
    sys.modules["numpy"].random.seed()  # `random` reseeds itself after a fork; NumPy doesn't.
    process.run(system.inherited_connection(requests), system.inherited_connection(replies))
