"""Decides whether progress is shown, and keeps an error in drawing from stopping the work."""

import os
import sys
import warnings
from contextlib import AbstractContextManager, suppress
from typing import Any


def progress_wanted() -> bool:
    return os.environ.get("NBROLLOUT_PROGRESS") != "0"


class SuppressDrawErrors(AbstractContextManager[Any]):
    """A context manager that turns its first exception into a warning and drops later ones. Interrupts pass through."""

    _warned = False

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self._warned and not sys.is_finalizing():
            self._warned = True
            # Where warnings are errors, the warning itself would stop the collection.
            with suppress(Exception):
                message = f"nbrollout could not draw its progress ({error!r}). The work is not affected."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return True
