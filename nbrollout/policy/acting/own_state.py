"""What a worker's copy of a policy changes as it runs: its random generators, and a function's own state.

A function's state, such as a counter or correlated noise, is whatever differs from the copy as the notebook sent it.
It is treated as generators are. An update leaves it alone, `reset` restarts it, and each episode of `episodes` begins
with the notebook's values and leaves `collect`'s as they were.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbrollout import serialization
from nbrollout.engines.base import has_same_bits
from nbrollout.policy.acting.state_slots import MISSING, SCALARS, Holder, Route, has_slots_for_keys, holders_in, is_data
from nbrollout.serialization.identity import is_notebook
from nbrollout.serialization.reducers.tf_objects import read_variable

_LARGEST_STATE_BYTES = 16 << 20
"""A larger array is taken for weights or data. Edits to it aren't looked for, which would take a copy of it."""


class _Sent(NamedTuple):
    """What a slot held when the policy arrived."""

    value: Any
    is_copy: bool
    """Plain data is kept as a copy, so that an edit in place shows. Anything else is kept as the object itself."""


_NOT_SENT = _Sent(MISSING, is_copy=False)


class _Change(NamedTuple):
    """A slot whose value is the worker's own."""

    route: Route
    name: Any
    sent: _Sent
    value: Any


class PolicyState(serialization.RngRegistry):
    """The policy's generators, and with them the state of a policy that is a function."""

    def __init__(self, seed: np.random.SeedSequence) -> None:
        super().__init__(seed)
        self.forget_function()

    def forget_function(self) -> None:
        self._holders: dict[Route, Holder] = {}
        self._sent: dict[Route, dict[Any, _Sent]] = {}
        self._variables: list[tuple[Any, np.ndarray]] = []
        """TensorFlow's variables, with the values that were sent."""

    def apply(self, receiver: serialization.Receiver, update: serialization.Update) -> bool:
        """As `receiver.apply`, but a new copy takes over the state in each slot that the notebook hasn't changed."""
        is_new_copy = update.payload is not None
        changes = self._changes() if is_new_copy else []
        self._undo(changes)  # Classes and modules outlast the copy.
        receiver.apply(update)
        sent = {at: value for at, (_, value) in enumerate(self._variables)}
        if is_new_copy:
            sent = {new: sent[old] for new, old in update.kept_values.items()}
            self._note_slots(receiver.value)
            self._redo([each for each in changes if self._was_sent_alike(each)])
        sent.update(update.values)
        self._variables = [(variable, sent[at]) for at, variable in enumerate(receiver.variables)]
        return is_new_copy

    def restart_function(self) -> None:
        self._undo(self._changes())
        for variable, sent, _ in self._changed_variables():
            variable.assign(sent)

    def reseed(self, seed: np.random.SeedSequence) -> None:
        super().reseed(seed)
        self.restart_function()

    def states(self) -> list[Any]:
        """The generators' states, and whether the function has changed its own. Episodes that change any of these
        depend on each other, and so are played one at a time.
        """
        return [*super().states(), bool(self._changes() or self._changed_variables())]

    @contextlib.contextmanager
    def borrowed(self, seed: np.random.SeedSequence) -> Iterator[None]:
        changes = self._changes()
        variables = self._changed_variables()
        try:
            with super().borrowed(seed):
                yield
        finally:
            self.restart_function()
            self._redo(changes)
            for variable, _, value in variables:
                variable.assign(value)

    def _note_slots(self, policy: Any) -> None:
        self._holders = holders_in(policy, owns_process=not is_notebook(sending=False))
        copies: dict[int, Any] = {}
        self._sent = {
            route: {name: _as_sent(value, copies) for name, value in holder.read().items()}
            for route, holder in self._holders.items()
        }

    def _changes(self) -> list[_Change]:
        found = []
        for route, holder in self._holders.items():
            present = holder.read()
            sent = self._sent[route]
            for name in sent | present:
                change = _Change(route, name, sent.get(name, _NOT_SENT), present.get(name, MISSING))
                if not _holds(change.sent, change.value):
                    found.append(change)
        # A model or a file that the policy makes on first use isn't state, nor is the flag that says that it was made.
        # It stays through `episodes`, and is made again after an update, from the new weights.
        if any(_was_unset(each) and _is_resource(each.value) for each in found):
            return [each for each in found if not _was_unset(each)]
        return found

    def _changed_variables(self) -> list[tuple[Any, np.ndarray, np.ndarray]]:
        """Each with the value that was sent, and its present one."""
        read = [(variable, sent, read_variable(variable)) for variable, sent in self._variables]
        return [(variable, sent, value) for variable, sent, value in read if not _are_equal(sent, value)]

    def _was_sent_alike(self, change: _Change) -> bool:
        if change.route not in self._sent:
            return False
        new = self._sent[change.route].get(change.name, _NOT_SENT)
        return _holds(change.sent, new.value)

    def _undo(self, changes: list[_Change]) -> None:
        copies: dict[int, Any] = {}
        for route, name, sent, _ in changes:
            self._holders[route].write(name, copy.deepcopy(sent.value, copies) if sent.is_copy else sent.value)

    def _redo(self, changes: list[_Change]) -> None:
        for route, name, _, value in changes:
            self._holders[route].write(name, value)


def _as_sent(value: Any, copies: dict[int, Any]) -> _Sent:
    is_large = isinstance(value, np.ndarray) and value.nbytes > _LARGEST_STATE_BYTES
    if not (is_large or has_slots_for_keys(value)) and is_data(value):
        with contextlib.suppress(TypeError):  # Not every iterator can be copied.
            return _Sent(copy.deepcopy(value, copies), is_copy=True)
    return _Sent(value, is_copy=False)


def _holds(sent: _Sent, value: Any) -> bool:
    return value is sent.value or (sent.is_copy and _are_equal(sent.value, value))


def _are_equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray) and not (a.dtype.hasobject or b.dtype.hasobject):
        is_alike = a.shape == b.shape and a.dtype == b.dtype
        return is_alike and has_same_bits(np.ascontiguousarray(a), np.ascontiguousarray(b))
    if isinstance(a, SCALARS):
        return bool(a == b or (a != a and b != b))  # NaN counts as equal to itself.
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    if isinstance(a, set | frozenset):
        return a == b
    return serialization.fingerprint(a) == serialization.fingerprint(b)


def _was_unset(change: _Change) -> bool:
    return any(change.sent.value is each for each in (MISSING, None, False))


def _is_resource(value: Any) -> bool:
    """Whether it is something like a model or a file, and neither tensors nor plain data."""
    is_tensor = hasattr(value, "__array__")
    are_tensors = isinstance(value, tuple) and all(hasattr(part, "__array__") for part in value)
    return not (is_tensor or are_tensors or is_data(value))
