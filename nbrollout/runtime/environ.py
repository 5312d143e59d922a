"""Notices when the notebook's environment variables change, so that workers can be sent the new ones."""

import os
from collections.abc import Mapping
from typing import Any

from nbrollout.worker.environ import SetEnviron


class EnvironTracker:
    """Turns the notebook's environment variables into a `SetEnviron` task, and makes a new one when they change."""

    def __init__(self, settings: Mapping[str, str], *, follows: bool) -> None:
        """`settings` override the notebook's variables. Unless `follows` is true, later changes are ignored."""
        self._settings = settings
        self._follows = follows
        self._latest = self._read()
        self.first = self._latest[1]

    def current(self) -> SetEnviron:
        """Returns the task for the variables as they are now. It is the same object until one of them changes."""
        if self._follows and _raw_environ() != self._latest[0]:
            self._latest = self._read()
        return self._latest[1]

    def _read(self) -> tuple[dict[object, object], SetEnviron]:
        return dict(_raw_environ()), SetEnviron({**os.environ, **self._settings})


def _raw_environ() -> Mapping[Any, Any]:
    # This runs for every request. Comparing the dict behind `os.environ` decodes nothing, and takes a microsecond.
    return getattr(os.environ, "_data", os.environ)
