"""Runs a function in a child process of the standard library's, in such a way that a hang does no harm."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from multiprocessing import resource_tracker
from typing import IO, Any

_NO_FORK = "This system has no fork, so there is nothing to show. Its only way to start a process is spawn."
_MOST_LINES = 6


class Ending(StrEnum):
    FINISHED = "finished"
    HUNG = "hung"
    FAILED = "failed"
    UNAVAILABLE = "unavailable"


@dataclass(frozen=True, repr=False)
class Outcome:
    ending: Ending
    text: str

    def __repr__(self) -> str:
        return self.text


def in_child(method: str, function: Callable[..., Any], *arguments: Any, seconds: int) -> Outcome:
    """`multiprocessing.get_context(method).Process(target=function, args=arguments)`, ended after `seconds`."""
    if method == "fork" and method not in multiprocessing.get_all_start_methods():
        return Outcome(Ending.UNAVAILABLE, _NO_FORK)
    context: Any = multiprocessing.get_context(method)
    with tempfile.TemporaryFile() as log, _no_tracker_left():
        if method == "fork":
            child = context.Process(target=_with_alarm, args=(function, arguments, seconds, log))
        else:
            child = context.Process(target=function, args=arguments)
        try:
            # From 3.12 on, Python warns of the very thing that is being shown.
            with _stderr_to(log), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child.start()
            child.join(seconds + 2)
            code = child.exitcode
        finally:
            if child.pid is not None:
                child.kill()
                child.join()
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
    if code == 0:
        return Outcome(Ending.FINISHED, f"The {method}ed child finished.")
    if code is None or (method == "fork" and code == -signal.SIGALRM):
        frames = [line for line in lines if line.startswith("  File")][:_MOST_LINES]
        stack = ["It stood here, innermost call first:", *map(_without_prefix, frames)] if frames else []
        return Outcome(Ending.HUNG, "\n".join([f"The {method}ed child HUNG, and was ended after {seconds} s.", *stack]))
    last = map(_without_prefix, lines[-_MOST_LINES:])
    return Outcome(Ending.FAILED, "\n".join([f"The {method}ed child FAILED, with exit code {code}.", *last]))


def _with_alarm(function: Callable[..., Any], arguments: tuple[Any, ...], seconds: int, log: IO[bytes]) -> None:
    """The alarm writes the stack and ends the child, even if the kernel has gone by then."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, log, all_threads=False, chain=True)
    signal.alarm(seconds)
    # The kernel's own streams need a thread that the fork has lost.
    with open(log.fileno(), "w", closefd=False) as text, contextlib.redirect_stdout(text):
        try:
            function(*arguments)
        except Exception as error:
            print(f"{type(error).__name__}: {error}", flush=True)
            os._exit(1)
    os._exit(0)


@contextlib.contextmanager
def _stderr_to(log: IO[bytes]) -> Iterator[None]:
    saved = os.dup(2)
    try:
        os.dup2(log.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextlib.contextmanager
def _no_tracker_left() -> Iterator[None]:
    """Spawning starts a second process that would stay as long as the kernel. There is no public way to stop it."""
    tracker: Any = resource_tracker._resource_tracker
    was_running = tracker._pid is not None
    try:
        yield
    finally:
        if not was_running and tracker._pid is not None:
            tracker._stop()


def _without_prefix(line: str) -> str:
    return '  File "' + line.partition("site-packages" + os.sep)[2] if "site-packages" + os.sep in line else line
