"""Notices, in the notebook, when its environment variables change, so that workers can be sent the new ones."""

import os
from collections.abc import Mapping
from typing import Any

from nbrollout.worker.environ import SetEnviron


class EnvironTracker:
    """Turns the notebook's environment variables into a `SetEnviron` task, and makes a new one when they change."""

    def __init__(self, settings: Mapping[str, str], *, follows: bool) -> None:
        """`settings` override the notebook's variables. Unless `follows` is true, later changes are ignored."""
        self._settings, self._follows = settings, follows
        seen = dict(_raw_environ())
        self.first = SetEnviron({**os.environ, **settings})
        self._latest = seen, self.first

    def current(self) -> SetEnviron:
        """Returns the task for the variables as they are now. It is the same object until one of them changes."""
        seen, task = self._latest
        if self._follows and _raw_environ() != seen:
            seen = dict(_raw_environ())
            task = SetEnviron({**os.environ, **self._settings})
            self._latest = seen, task
        return task


def _raw_environ() -> Mapping[Any, Any]:
    # This runs for every request. Comparing the dict behind `os.environ` decodes nothing, and takes a microsecond.
    return getattr(os.environ, "_data", os.environ)
