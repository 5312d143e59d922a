"""The errors and the warning that nbrollout raises."""

import os
import sys
import warnings


class WorkerError(RuntimeError):
    """Your code raised in a worker. The text says where; the original exception is `__cause__`."""


class WorkerDied(WorkerError):
    """A worker's process ended, and replacing it did not help."""


class WorkerTimeout(WorkerError):
    """One call of an env or a policy took longer than `timeout`."""


class TransferError(TypeError):
    """Something can't be sent between processes. The text names the variable and the way to it."""


class WorkerWarning(RuntimeWarning):
    """The work went on, but not as planned: a worker was replaced, or a slower route was taken."""


def warn(text: str) -> None:
    """Gives a `WorkerWarning` at the user's own line, and again when the same thing happens again."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame = frame.f_back
    warnings.warn_explicit(text, WorkerWarning, frame.f_code.co_filename, frame.f_lineno)


class WarnOnce:
    """Like `warn`, but each text is given only the first time."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, text: str) -> None:
        if text not in self._given:
            self._given.add(text)
            warn(text)
