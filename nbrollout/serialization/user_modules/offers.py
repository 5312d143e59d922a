"""Lets a worker take or decline the notebook's values for the variables of user modules.

`variables.py` puts calls of these functions into a pickle. They do nothing if it is loaded in the notebook's process.
"""

import collections
import contextlib
import functools
import importlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbrollout.errors import TransferError
from nbrollout.serialization.introspection import attribute, namespace_of
from nbrollout.serialization.loading import LastWriter, is_loading_in_worker, load_context
from nbrollout.serialization.user_modules.digests import portable_digest

_MISSING = object()


@dataclass
class _VariableState:
    """What this worker knows about one variable since its module was last loaded."""

    spec: object  # A reload replaces the module's spec, which makes this state out of date.
    digest: bytes | None = None  # The digest of the value that the import gave, or that the notebook last sent.
    is_written_here: bool = False
    group: object = None  # Linked values that arrived in the same pickle have the same object here.


class LinkedValue(NamedTuple):
    """A value that is part of the main pickle, because it may share TensorFlow variables with other values there."""

    module: str
    variable: dict[str, object]  # `{path: value}`, since the keys of dicts show in a `TransferError`.
    digest: bytes | None  # None if it must replace even an equal copy, because later updates assign to its variables.
    has_changed: bool


class Offer(NamedTuple):
    """What a worker is told about a value that comes as a pickle of its own."""

    module: str
    path: str
    digest: bytes
    has_changed: bool
    is_filled_by_code: bool  # Code adds to the container, perhaps by another name, so it must stay the same object.
    may_stay: bool  # The worker's own value will do if this one fails to load.


_states: dict[tuple[str, str], _VariableState] = {}
_last_writers: dict[tuple[str, str], LastWriter] = collections.defaultdict(LastWriter)


def take_literal(module: str, variable: dict[str, object]) -> None:
    """Take the value of a variable that the source binds to a literal. It is cheap, so no comparison is made."""
    [(path, value)] = variable.items()
    if is_loading_in_worker():
        _last_writers[module, path].write(functools.partial(_assign_in_place, module, path, value))


def take_linked(values: Sequence[LinkedValue]) -> None:
    """Take all of the values, unless this worker has already taken equal ones from a single pickle."""
    states = [(each, path, _state(each.module, path)) for each in values for path in each.variable]
    # A receiver's updates go to the variables that it loaded, so its values must replace what this worker has written.
    wanted = [
        (each, path, old)
        for each, path, old in states
        if old and (each.has_changed or load_context.get().incremental or not old.is_written_here)
    ]
    is_known = all(each.digest is not None and each.digest == old.digest for each, _, old in wanted)
    if is_known and len({old.group for _, _, old in wanted}) == 1:
        return
    group = object()

    def assign(each: LinkedValue, path: str, state: _VariableState) -> None:
        setattr(*_owner_and_name(each.module, path), each.variable[path])
        state.digest = each.digest or b""
        state.group = group

    for each, path, old in wanted:
        _last_writers[each.module, path].write(functools.partial(assign, each, path, old))


def keep_own_value(module: str, path: str) -> None:
    """Note that code in this worker writes to the variable, so that a later task which only reads it leaves it be."""
    if state := _state(module, path):
        state.is_written_here = True


def loader(pickled: bytes) -> Callable[[], object]:
    """A function that loads a value once, so that the variables which hold it in the notebook share it here too."""
    return functools.cache(functools.partial(pickle.loads, pickled))


def take_if_different(offer: Offer, load: Callable[[], object]) -> None:
    """Load the notebook's value and assign it, unless the value here has the same digest."""
    module = offer.module
    path = offer.path

    def assign(state: _VariableState) -> None:
        if state.digest == offer.digest:
            return
        try:
            value = load()
        except Exception as error:
            if not offer.may_stay:
                refuse_if_different(module, path, offer.digest, f"it fails to load in a worker ({error!r:.200})")
        else:
            if offer.is_filled_by_code:
                _assign_in_place(module, path, value)
            else:
                setattr(*_owner_and_name(module, path), value)
        state.digest = offer.digest

    state = _state_with_digest(module, path)
    if state and (offer.has_changed or not state.is_written_here):
        _last_writers[module, path].write(functools.partial(assign, state))


def refuse_if_different(module: str, path: str, digest: bytes, reason: str) -> None:
    """Raise because the notebook's value can't come, for `reason`, unless the value here has the same digest."""
    state = _state_with_digest(module, path)
    if state and state.digest != digest:
        raise TransferError(
            f"Can't send {module}.{path}, and it differs from what a worker's import of {module} gives: {reason}. If "
            "the workers need the notebook's data, keep that in a variable of a cell, and pass it to the module's code "
            "as an argument. If each should have its own, make it in a function with @functools.cache."
        )


def _state(module: str, path: str) -> _VariableState | None:
    """What this worker knows about the variable, or None if nothing should be done about it.

    That is so in the notebook's process, and if the variable's owner can't be imported, which is no error because the
    code may never need it.
    """
    with contextlib.suppress(Exception):
        if is_loading_in_worker() and _owner_and_name(module, path):
            spec = namespace_of(importlib.import_module(module)).get("__spec__")
            if (module, path) not in _states or _states[module, path].spec is not spec:
                _states[module, path] = _VariableState(spec)
            return _states[module, path]
    return None


def _state_with_digest(module: str, path: str) -> _VariableState | None:
    state = _state(module, path)
    if state and state.digest is None:
        value = getattr(*_owner_and_name(module, path), _MISSING)
        state.digest = b"" if value is _MISSING else portable_digest(value, module)
    return state


def _owner_and_name(module: str, path: str) -> tuple[object, str]:
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), name


def _assign_in_place(module: str, path: str, value: Any) -> None:
    owner, name = _owner_and_name(module, path)
    old = attribute(owner, name)
    if old is value:
        return
    # A container is changed in place, because other modules, and objects that can't be sent, may hold it too.
    if type(old) is type(value) and type(old) in (dict, set, collections.defaultdict, collections.OrderedDict):
        old.clear()
        old.update(value)
    elif type(old) is type(value) is list:
        old[:] = value
    else:
        setattr(owner, name, value)
