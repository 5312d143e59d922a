"""A record of a pool's `set_attr` or `call_everywhere`, which a worker can repeat on every later copy of an env."""

import contextlib
import copy
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout import serialization


@dataclass(frozen=True, eq=False)
class EnvChange:
    """One call of `set_attr` or of `call_everywhere`."""

    number: int
    """A later change has a higher number."""
    name: str
    is_call: bool
    payloads: Sequence[serialization.Payload]
    """For every env of the pool, the pickled value to set, or the pickled `(args, kwargs)` of the call."""


def without_superseded(changes: Sequence[EnvChange]) -> tuple[EnvChange, ...]:
    """Keeps the latest change of each name, in order, and any earlier value that a kept call may have read."""
    kept: list[EnvChange] = []
    called: set[str] = set()
    assigned: set[str] = set()
    for change in reversed(changes):
        later = called if change.is_call else assigned
        if change.name not in later:
            later.add(change.name)
            kept.append(change)
            if change.is_call:
                assigned.clear()
    return tuple(reversed(kept))


class OldValue:
    """An attribute as it was before `set_attr`, kept so that the change can be undone."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self.name = owner, name
        self._value = self._contents = getattr(owner, name)
        self._fields = dict(getattr(owner, "__dict__", ()))
        if name not in self._fields and isinstance(self._value, np.ndarray | list | dict | set):
            self._contents = copy.copy(self._value)  # A setter may write into the object that the getter gave.

    def restore(self) -> bool:
        """Tries three ways, since a setter may refuse or convert the old value. It returns whether one worked."""
        for attempt in (
            lambda: setattr(self._owner, self.name, self._value),
            lambda: setattr(self._owner, self.name, self._contents),
            self._restore_fields,
        ):
            with contextlib.suppress(Exception):
                attempt()
                value = getattr(self._owner, self.name)
                if value is self._contents or pickle.dumps(value) == pickle.dumps(self._contents):
                    return True
        return False

    def _restore_fields(self) -> None:
        fields = vars(self._owner)
        fields.update(self._fields)
        for name in fields.keys() - self._fields.keys():
            del fields[name]
