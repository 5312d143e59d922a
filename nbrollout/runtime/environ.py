"""Notices changes to the notebook's environment variables."""

import os
from collections.abc import Mapping
from typing import Any

from nbrollout.worker.environ import SetEnviron


class EnvironTracker:
    def __init__(self, settings: Mapping[str, str], *, follows: bool) -> None:
        """`settings` are the workers' own, and stand over the notebook's."""
        self._settings, self._follows = settings, follows
        seen = dict(_raw_environ())
        self.first = SetEnviron({**os.environ, **settings})
        self._latest = seen, self.first

    def current(self) -> SetEnviron:
        """The same object for as long as nothing changes."""
        seen, task = self._latest
        if self._follows and _raw_environ() != seen:
            seen = dict(_raw_environ())
            task = SetEnviron({**os.environ, **self._settings})
            self._latest = seen, task
        return task


def _raw_environ() -> Mapping[Any, Any]:
    # Comparing the dict behind `os.environ` takes about a microsecond, as it decodes nothing.
    return getattr(os.environ, "_data", os.environ)
