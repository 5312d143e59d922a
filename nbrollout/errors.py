"""The errors and the warning that nbrollout raises."""

import importlib
import os
import sys
import warnings
from typing import Any


class WorkerError(RuntimeError):
    """Your code raised an exception in a worker.

    The message names the worker, and where they apply the env and the step, and shows your own lines of the traceback.
    The original exception is `__cause__`. `WorkerDied` and `WorkerTimeout` are subclasses, so catching this class
    catches them too.
    """

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through nbrollout's own files."""
        from nbrollout.platform import tracebacks  # Every worker imports this module, and none needs that one.

        return tracebacks.users_lines_first(self)


class WorkerDied(WorkerError):
    """A worker's process ended, and replacing it did not help.

    The message has the signal or exit code and the worker's last output. It is also raised when a worker is killed for
    using too much memory.
    """


class WorkerTimeout(WorkerError):
    """One call of your code in a worker, such as an env's `step` or the policy, took longer than `timeout`.

    The message shows the lines that the worker was running, if it could report them. The worker is replaced.
    """


class TransferError(TypeError):
    """An object, such as an open file or a lock, can't be sent between the notebook and a worker.

    The message names the object, and the chain of variables and attributes that leads to it.
    """


class WorkerWarning(RuntimeWarning):
    """The work went on, but not as planned.

    A worker was replaced, a slower route was taken, or a run of a sweep failed.
    """


def warn(text: str) -> None:
    """Issues a `WorkerWarning` that points at the user's own line. Unlike `warnings.warn`, it also shows repeats."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame = frame.f_back
    warnings.warn_explicit(text, WorkerWarning, frame.f_code.co_filename, frame.f_lineno)


class WarnOnce:
    """A function like `warn` that issues each distinct text only once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, text: str) -> None:
        if text not in self._given:
            self._given.add(text)
            warn(text)


def how_to_install(extra: str) -> str:
    """nbrollout is not on PyPI, so a command with its name would find nothing there, or a stranger's package."""
    return f'In your clone of nbrollout, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Imports a module that comes with one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{needed_by} needs {module} ({error}). {how_to_install(extra)}", name=module) from error
