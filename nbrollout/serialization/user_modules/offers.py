"""Runs in a worker, and takes or declines the notebook's values for the variables of user modules.

`variables.py` puts calls of these functions into a pickle. They do nothing if it is loaded in the notebook's process.
"""

import collections
import contextlib
import functools
import importlib
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbrollout.serialization.introspection import attribute, namespace_of
from nbrollout.serialization.loading import LastWriter, is_loading_in_worker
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
    variable: dict[str, Any]  # `{path: value}`, since the keys of dicts show in a `TransferError`.
    digest: bytes | None  # None if it must replace even an equal copy, because later updates assign to its variables.
    has_changed: bool


_states: dict[tuple[str, str], _VariableState] = {}
_last_writers: dict[tuple[str, str], LastWriter] = collections.defaultdict(LastWriter)
_warnings: dict[str, None] = {}


def take_warnings() -> list[str]:
    """The texts that the notebook should give as warnings. Each is returned once."""
    return [_warnings.popitem()[0] for _ in range(len(_warnings))]


def take_literal(module: str, variable: dict[str, Any]) -> None:
    """Take the value of a variable that the source binds to a literal. It is cheap, so no comparison is made."""
    [(path, value)] = variable.items()
    if is_loading_in_worker():
        _last_writers[module, path].write(functools.partial(_assign_in_place, module, path, value))


def take_linked(values: Sequence[LinkedValue]) -> None:
    """Take all of the values, unless this worker has already taken equal ones from a single pickle."""
    states = [(each, path, _state(each.module, path)) for each in values for path in each.variable]
    wanted = [(each, path, old) for each, path, old in states if old and (each.has_changed or not old.is_written_here)]
    is_known = all(each.digest is not None and each.digest == old.digest for each, _, old in wanted)
    if is_known and len({old.group for _, _, old in wanted}) == 1:
        return
    group = object()

    def assign(each: LinkedValue, path: str, state: _VariableState) -> None:
        setattr(*_owner_and_name(each.module, path), each.variable[path])
        state.digest, state.group = each.digest or b"", group

    for each, path, old in wanted:
        _last_writers[each.module, path].write(functools.partial(assign, each, path, old))


def keep_own_value(module: str, path: str) -> None:
    """Note that code in this worker writes to the variable, so that a later task which only reads it leaves it be."""
    if state := _state(module, path):
        state.is_written_here = True


def take_if_different(module: str, path: str, digest: bytes, pickled: bytes, has_changed: bool) -> None:
    """Load the notebook's value and assign it, unless the value here has the same digest."""

    def assign(state: _VariableState) -> None:
        if state.digest != digest:
            try:
                setattr(*_owner_and_name(module, path), pickle.loads(pickled))
                state.digest = digest
            except Exception:
                warn_if_different(module, path, digest, "it failed to load in a worker")

    if (state := _state_with_digest(module, path)) and (has_changed or not state.is_written_here):
        _last_writers[module, path].write(functools.partial(assign, state))


def warn_if_different(module: str, path: str, digest: bytes, reason: str) -> None:
    """Warn that the notebook's value doesn't arrive, for `reason`, unless the value here has the same digest."""
    if (state := _state_with_digest(module, path)) and state.digest != digest:
        text = (
            f"Workers don't get the notebook's {module}.{path}, which may differ from theirs: {reason}. If they need "
            "it, keep it in a variable of a cell and pass it to the module's code as an argument."
        )
        _warnings[text] = None


def _state(module: str, path: str) -> _VariableState | None:
    """None in the notebook, and if the variable's owner can't be imported, since the code may never need it."""
    with contextlib.suppress(Exception):
        if is_loading_in_worker() and _owner_and_name(module, path):
            spec = namespace_of(importlib.import_module(module)).get("__spec__")
            if (module, path) not in _states or _states[module, path].spec is not spec:
                _states[module, path] = _VariableState(spec)
            return _states[module, path]
    return None


def _state_with_digest(module: str, path: str) -> _VariableState | None:
    if (state := _state(module, path)) and state.digest is None:
        value = getattr(*_owner_and_name(module, path), _MISSING)
        state.digest = b"" if value is _MISSING else portable_digest(value, module)
    return state


def _owner_and_name(module: str, path: str) -> tuple[Any, str]:
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), name


def _assign_in_place(module: str, path: str, value: Any) -> None:
    owner, name = _owner_and_name(module, path)
    old = attribute(owner, name)
    if old is value:
        return
    # A container is changed in place, because other modules, and objects that can't be sent, may hold it too.
    if type(old) is type(value) is dict or type(old) is type(value) is set:
        old.clear()
        old.update(value)
    elif type(old) is type(value) is list:
        old[:] = value
    else:
        setattr(owner, name, value)
