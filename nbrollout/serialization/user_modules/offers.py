"""What a worker does with the notebook's values for the variables of the user's own modules."""

import collections
import contextlib
import functools
import importlib
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbrollout.serialization.context import LastWriter, load_context
from nbrollout.serialization.identity import is_origin
from nbrollout.serialization.introspection import attribute, namespace_of
from nbrollout.serialization.user_modules.contents import portable_digest

_MISSING = object()


@dataclass
class _Record:
    spec: object  # A reload replaces the module's spec.
    digest: bytes | None = None  # Of the value that the import gave, or that the notebook last sent.
    is_written_here: bool = False
    message: object = None  # Stands for the message that brought a linked value.


_records: dict[tuple[str, str], _Record] = {}
_fillings: dict[tuple[str, str], LastWriter] = collections.defaultdict(LastWriter)
_warnings: dict[str, None] = {}


def take_warnings() -> list[str]:
    """The texts that the notebook should give as warnings. Each is handed out once."""
    return [_warnings.popitem()[0] for _ in range(len(_warnings))]


def apply_setting(module: str, setting: dict[str, Any]) -> None:
    [(path, value)] = setting.items()
    if _is_worker():
        load_context.get().fill(_fillings[module, path], functools.partial(_assign_in_place, module, path, value))


class Linked(NamedTuple):
    """A value that came with the rest of the message, since it may share TensorFlow variables with other values."""

    module: str
    variable: dict[str, Any]  # Its path and its value.
    digest: bytes | None  # None if it must replace an earlier copy even when that is the same.
    has_changed: bool


def apply_together(offers: Sequence[Linked]) -> None:
    """Takes all of them, unless this worker has already taken the same ones from a single message."""
    records = [(each, path, _record(each.module, path)) for each in offers for path in each.variable]
    wanted = [(each, path, old) for each, path, old in records if old and (each.has_changed or not old.is_written_here)]
    is_known = all(each.digest is not None and each.digest == old.digest for each, _, old in wanted)
    if is_known and len({old.message for _, _, old in wanted}) == 1:
        return
    message = object()

    def assign(each: Linked, path: str, record: _Record) -> None:
        setattr(*_place(each.module, path), each.variable[path])
        record.digest, record.message = each.digest or b"", message

    for each, path, old in wanted:
        load_context.get().fill(_fillings[each.module, path], functools.partial(assign, each, path, old))


def leave(module: str, path: str) -> None:
    """Notes that code in this worker writes to the variable, so that a message which only reads it leaves it alone."""
    if record := _record(module, path):
        record.is_written_here = True


def consider(module: str, path: str, digest: bytes, packed: tuple[bytes, bool] | None, reason: str) -> None:
    """Takes the notebook's value if it differs from the one here. If it wasn't sent, `reason` is given in a warning."""
    if not (record := _record(module, path)):
        return
    if record.digest is None:
        own = getattr(*_place(module, path), _MISSING)
        record.digest = b"" if own is _MISSING else portable_digest(own, module)

    def warn() -> None:
        text = (
            f"Workers don't get the notebook's {module}.{path}, which may differ from theirs: {reason}. If they need "
            "it, keep it in a variable of a cell and pass it to the module's code as an argument."
        )
        _warnings[text] = None

    def assign() -> None:
        if packed is not None and record.digest != digest:
            try:
                setattr(*_place(module, path), pickle.loads(packed[0]))
                record.digest = digest
            except Exception:
                warn()

    if packed is None:
        if record.digest != digest:
            warn()
    elif packed[1] or not record.is_written_here:
        load_context.get().fill(_fillings[module, path], assign)


def _is_worker() -> bool:
    return not (load_context.get().at_home or is_origin(sending=False))


def _record(module: str, path: str) -> _Record | None:
    """None in the notebook, and where the variable has no place: the code may never get to the import."""
    with contextlib.suppress(Exception):
        if _is_worker() and _place(module, path):
            spec = namespace_of(importlib.import_module(module)).get("__spec__")
            if (module, path) not in _records or _records[module, path].spec is not spec:
                _records[module, path] = _Record(spec)
            return _records[module, path]
    return None


def _place(module: str, path: str) -> tuple[Any, str]:
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), name


def _assign_in_place(module: str, path: str, value: Any) -> None:
    owner, name = _place(module, path)
    old = attribute(owner, name)
    if old is value:
        return
    # Other modules, and objects that can't travel, may hold the container.
    if type(old) is type(value) is dict or type(old) is type(value) is set:
        old.clear()
        old.update(value)
    elif type(old) is type(value) is list:
        old[:] = value
    else:
        setattr(owner, name, value)
