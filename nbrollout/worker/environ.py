"""Keeps a worker's environment variables the same as the notebook's."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from nbrollout.core.task import WorkerContext

_last_given: dict[str, str] = {}
"""The variables that the notebook sent last, against which its next changes are found."""


def replace_all(variables: Mapping[str, str]) -> None:
    """Replaces all of this process's variables."""
    os.environ.clear()
    _last_given.clear()
    _apply_changes(variables)


@dataclass(frozen=True)
class SetEnviron:
    """A task that gives a worker the notebook's current environment variables."""

    variables: Mapping[str, str]

    def run(self, context: WorkerContext) -> None:
        _apply_changes(self.variables)


def _apply_changes(variables: Mapping[str, str]) -> None:
    """Applies only what the notebook has changed, so that variables which the user's code set in this worker stay."""
    for name in _last_given.keys() - variables.keys():
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in variables.items() if _last_given.get(name) != value})
    _last_given.clear()
    _last_given.update(variables)
    if hasattr(time, "tzset"):  # A new TZ has no effect without this call, which Windows lacks.
        time.tzset()
