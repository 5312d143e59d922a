"""Where things are shown, and the promise that showing them never stops the work."""

import os
import sys
import warnings
from contextlib import suppress
from typing import Any

from nbrollout.platform.ipython import kernel_shell as kernel_shell


def progress_wanted() -> bool:
    return os.environ.get("NBROLLOUT_PROGRESS") != "0"


class SuppressDrawErrors:
    """Turns the first exception inside it into a warning, and drops the rest. An interrupt passes through."""

    def __init__(self) -> None:
        self._warned = False

    def __enter__(self) -> None:
        return None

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
