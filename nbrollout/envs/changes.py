"""A record of a pool's `set_attr` or of a call, which a worker can repeat on every later copy of an env."""

import contextlib
import copy
import pickle
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbrollout import serialization


@dataclass(frozen=True, eq=False)
class EnvChange:
    """One use of `set_attr`, of `call_everywhere`, or of a `call` that changed the envs."""

    number: int
    """A later change has a higher number."""
    name: str
    is_call: bool
    payloads: Sequence[serialization.Payload]
    """For every env of the pool, the pickled value to set, or the pickled `(args, kwargs)` of the call."""


def without_overwritten(changes: Sequence[EnvChange]) -> tuple[EnvChange, ...]:
    """Leaves out each value that was set again before any call could have read it."""
    kept: list[EnvChange] = []
    assigned: set[str] = set()
    for change in reversed(changes):
        if change.is_call:
            assigned.clear()
        elif change.name in assigned:
            continue
        else:
            assigned.add(change.name)
        kept.append(change)
    return tuple(reversed(kept))


def with_fewer_calls(changes: Sequence[EnvChange]) -> tuple[EnvChange, ...]:
    """Shortens a long list of changes, by keeping only the latest call of each method in its older half.

    That has the same effect as all the calls if each method sets a state, as `set_difficulty(level)` would.
    """
    middle = len(changes) // 2
    latest = {change.name: change for change in changes[:middle] if change.is_call}
    older = [change for change in changes[:middle] if not change.is_call or latest[change.name] is change]
    return without_overwritten([*older, *changes[middle:]])


class OldValue:
    """An attribute as it was before `set_attr`, kept so that the change can be undone."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner = owner
        self.name = name
        self._value = getattr(owner, name)
        self._contents = self._value
        self._fields = dict(getattr(owner, "__dict__", ()))
        if name not in self._fields and isinstance(self._value, np.ndarray | list | dict | set):
            self._contents = copy.copy(self._value)  # A setter may write into the object that the getter gave.

    def restore(self) -> bool:
        """Puts the old value back, and returns whether that worked.

        It tries three ways, since a property's setter may refuse the old value or convert it.
        """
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
