"""Stops a background job when its cell is run again, and when the program or the kernel ends."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbrollout.platform.ipython import kernel_shell
from nbrollout.platform.reruns import CellRun, running_cell

_SECONDS_AT_EXIT = 10.0
_SECONDS_BEFORE_A_CELL = 30.0


@dataclass(frozen=True, eq=False)
class Followed:
    """A job that hasn't ended."""

    ask_to_stop: Callable[[], None]
    wait: Callable[[float], None]
    cell: CellRun | None
    pid: int


_followed: list[Followed] = []


def follow(ask_to_stop: Callable[[], None], wait: Callable[[float], None]) -> Followed:
    """Call this in the cell that starts the job. `wait` waits for the job's end, for at most so many seconds."""
    shell = kernel_shell()
    if shell is not None and _before_cell not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _before_cell)
    # The latest exit function runs first, and a job needs its workers for its last checkpoint.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    job = Followed(ask_to_stop, wait, running_cell(), os.getpid())
    _followed.append(job)
    return job


def forget(job: Followed) -> None:
    if job in _followed:
        _followed.remove(job)


def _before_cell(*_: Any) -> None:
    cell = running_cell() if _followed else None
    if cell is not None:
        _stop([job for job in _followed if job.cell is not None and cell.repeats(job.cell)], _SECONDS_BEFORE_A_CELL)


def _at_exit() -> None:
    _stop([job for job in _followed if job.pid == os.getpid()], _SECONDS_AT_EXIT)


def _stop(jobs: list[Followed], seconds: float) -> None:
    for job in jobs:
        job.ask_to_stop()
    for job in jobs:
        job.wait(seconds)
