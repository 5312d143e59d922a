"""Copies an env's fields into a record of 8-byte words, and back.

A record has `OWN_FIELDS`, then a place for each field, and then the regions:

    a number, None or a string      its value and its tag
    an array that is never assigned its elements
    anything else                   the offset and the size of its region, in bytes

In a region, a tuple is its items; a list is its length and its items; an array is its flags, its shape, a word for its
mark and its elements; and a `Choice` is its position and that option. `translator/fields.py` reads the same form.
"""

import math
import struct
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.compiled.layout import Layout, NotCompilable, StoredField
from nbrollout.envs.compiled.translator import values
from nbrollout.envs.compiled.translator.values import MISSING, Array, Choice, Composite, List, Scalar, Symbol, Value

if TYPE_CHECKING:
    from nbrollout.envs.compiled.translator.builder import Findings

OWN_FIELDS = ("steps", "limit", "generator", "return", "is_idle", "is_in_python")
"""What every record begins with. The return is a float, and the generator is the address of NumPy's `bitgen_t`."""
STEPS, LIMIT, GENERATOR, RETURN, IS_IDLE, IS_IN_PYTHON = range(len(OWN_FIELDS))
_NO_LIMIT = 2**62
"""The step limit that is stored for an env that has none. No episode gets this long."""
_MIN_REGION_BYTES = 512
"""Every region has at least this much room, so that a list that starts out empty can grow for a while."""
_FLOAT_TAG = values.tag_of(float)
_WORD = struct.Struct("=q")
_REAL_SCALAR = struct.Struct("=dq")
_WHOLE_SCALAR = struct.Struct("=qq")


class OtherKind(NotCompilable):
    """A field holds a kind of value that this program wasn't compiled for, though another program could be."""


def value_of(env: CompiledEnv, name: str) -> Any:
    own = vars(env)
    return own[name] if name in own else getattr(type(env), name, MISSING)


def kind_for(value: Any, findings: "Findings", key: Hashable) -> Value:
    """The kind of a value that `is_storable`. `key` tells the lists in this place apart from all others."""
    scalar_type = values.scalar_type(value)
    if scalar_type:
        return Scalar(frozenset({scalar_type}))
    if isinstance(value, np.ndarray):
        return values.array_kind(np.dtype(value.dtype.str), value.ndim)
    if isinstance(value, tuple):
        return Composite(type(value), tuple([kind_for(each, findings, (key, at)) for at, each in enumerate(value)]))
    contents = findings.contents_at(key)
    for kind in dict.fromkeys(kind_for(each, findings, (key, "items")) for each in value):
        contents.admit(kind)
    return List(type(value), contents)


def offsets_of(layout: Layout) -> tuple[dict[str, int], int]:
    """Where each field's place is, and where the regions begin, in bytes."""
    offsets = {}
    end = 8 * len(OWN_FIELDS)
    for field in layout.fields:
        offsets[field.name] = end
        if field.dtype is None:
            end += 16  # These are two words: a value and its tag, or a region's offset and its size.
        else:
            end += _padded(field.dtype.itemsize * math.prod(field.shape))
    return offsets, end


def _padded(size: int) -> int:
    """The size, rounded up to whole words."""
    return (size + 7) // 8 * 8


class Claims:
    """Refuses an array or a list that has two owners and is changed in place.

    In Python both owners would see the change. In records each has a copy of its own, so the results would differ.
    """

    def __init__(self, outside: Iterable[int]) -> None:
        self._owners = dict.fromkeys(outside, ("a global or an attribute of the class", False))

    def add(self, value: Any, name: str, is_edited: bool) -> None:
        while isinstance(getattr(value, "base", None), np.ndarray):
            value = value.base
        if id(value) in self._owners:
            owner, is_edited_there = self._owners[id(value)]
            if is_edited or is_edited_there:
                raise NotCompilable(
                    f"its field {name} shares an array or a list with {owner}, and that is changed in place. Give "
                    "each its own, with .copy()"
                )
        self._owners[id(value)] = (f"the field {name} of this env or another", is_edited)


class Storage:
    """The records of one program. `changed` names the fields that its code may assign or edit."""

    def __init__(self, layout: Layout, kinds: dict[str, Value], edited: set[str], changed: set[str]) -> None:
        self._fields = layout.fields
        self._kinds = kinds
        self._edited = edited
        self.changed = [field for field in layout.fields if field.name in changed]
        self._offsets, self._fixed_size = offsets_of(layout)
        self._region_sizes: dict[str, int] = {}

    def encode(self, env: CompiledEnv, generator: int, claims: Claims, skipped: Collection[str] = ()) -> bytes:
        """The env's record. It raises `NotCompilable` if a field doesn't fit."""
        limit = min(env.max_episode_steps or _NO_LIMIT, _NO_LIMIT)
        parts = [struct.pack("=3qd2q", env._steps, math.ceil(limit), generator, 0.0, 0, 0)]  # These are `OWN_FIELDS`.
        regions = []
        end = self._fixed_size
        for name, dtype, shape in self._fields:
            value = value_of(env, name)
            kind = self._kinds.get(name)
            if name in skipped:
                continue
            if dtype is not None:
                if not (type(value) is np.ndarray and value.dtype == dtype and value.shape == shape):
                    raise OtherKind(f"its field {name} has become another array")
                claims.add(value, name, name in self._edited)
                if name in self._edited and not value.flags.writeable:
                    raise NotCompilable(f"its field {name} is read-only, and is changed in place")
                parts.append(_bytes_of(value))
            elif isinstance(kind, Scalar):
                parts.append(_scalar_bytes(kind, value, name))
            else:
                data = self._encoded(kind, value, name, claims)
                # A list may grow. If it outgrows its region, Python takes that step, and the next region is larger.
                has_lists = kind is not None and any(isinstance(part, List) for part in values.parts_of(kind))
                wanted = 2 * len(data) if has_lists else len(data)
                size = max(wanted, self._region_sizes.get(name, _MIN_REGION_BYTES))
                self._region_sizes[name] = size
                parts.append(_WHOLE_SCALAR.pack(end, size))
                regions.append(data.ljust(size, b"\0"))
                end += size
        return b"".join(parts + regions)

    def _encoded(self, kind: Any, value: Any, name: str, claims: Claims) -> bytes:
        if isinstance(kind, Scalar):
            return _scalar_bytes(kind, value, name)
        if isinstance(kind, Choice):
            for which, option in enumerate(kind.options):
                if _is_of_family(option, value):
                    return _WORD.pack(which) + self._encoded(option, value, name, claims)
        if not _is_of_family(kind, value):
            raise _other_kind(name, value)
        if isinstance(kind, Composite):
            return b"".join([self._encoded(*pair, name, claims) for pair in zip(kind.items, value)])
        if isinstance(kind, Array):
            claims.add(value, name, name in self._edited)
            if name in self._edited and not value.flags.writeable:
                raise NotCompilable(f"its field {name} is read-only, and is changed in place")
            flags = 0 if value.flags.c_contiguous else values.UNKNOWN_ORDER
            return struct.pack(f"={value.ndim + 2}q", flags, *value.shape, 0) + _bytes_of(value)
        if kind.container is not tuple:
            claims.add(value, name, kind.contents.root.is_edited)
        return _WORD.pack(len(value)) + b"".join([self._encoded(kind.item, each, name, claims) for each in value])

    def decode(self, record: np.ndarray, field: StoredField) -> Any:
        """The field's value. An array that is never assigned is a view of the record."""
        data = record.view(np.uint8).data
        offset = self._offsets[field.name]
        if field.dtype is not None:
            return np.ndarray(field.shape, field.dtype, data, offset)
        kind = self._kinds[field.name]
        if not isinstance(kind, Scalar):
            offset = int(record[offset // 8])  # The field's place holds the offset of its region.
        value, _ = _decoded(kind, data, offset)
        return value

    def write(self, record: np.ndarray, env: CompiledEnv, *, in_place: bool = True) -> None:
        """Gives the env the record's state. `in_place` keeps its arrays, to which other attributes may refer."""
        own = vars(env)
        own["_steps"] = int(record[STEPS])
        for field in self.changed:
            value = self.decode(record, field)
            if field.dtype is not None and in_place:
                own[field.name][...] = value
            elif value is MISSING:
                own.pop(field.name, None)
            else:
                own[field.name] = value if field.dtype is None else value.copy()


def _bytes_of(array: np.ndarray) -> bytes:
    return array.tobytes().ljust(_padded(array.nbytes), b"\0")


def _other_kind(name: str, value: object) -> OtherKind:
    return OtherKind(f"its field {name} holds {value!r:.40}")


def _scalar_bytes(kind: Scalar, value: Any, name: str) -> bytes:
    if type(value) is float and float in kind.types:  # This is the usual case.
        return _REAL_SCALAR.pack(value, _FLOAT_TAG)
    own = values.scalar_type(value)
    if own not in kind.types:
        raise _other_kind(name, value)
    if own in values.REALS:
        number = value
    else:
        number = 0 if isinstance(own, Symbol) else int(value)
        # A field that may also hold a float is stored as a double, which is exact only up to 2**53.
        limit = 2**53 if kind.is_real else 2**63
        if not -limit <= number < limit:
            raise NotCompilable(f"its field {name} holds {value!r:.40}, which is too large. Keep it smaller, with %")
    form = _REAL_SCALAR if kind.is_real else _WHOLE_SCALAR
    return form.pack(number, values.tag_of(own))


def _is_of_family(kind: Value, value: Any) -> bool:
    match kind:
        case Scalar():
            return values.scalar_type(value) is not None
        case Composite():
            return type(value) is kind.label and len(value) == len(kind.items)
        case Array():
            return type(value) is np.ndarray and value.dtype == kind.dtype and value.ndim == len(kind.shape)
        case List():
            return type(value) is kind.container and getattr(value, "maxlen", None) is None
    return False


def _decoded(kind: Any, data: memoryview, offset: int) -> tuple[Any, int]:
    """Reads a value of this kind, and returns it with the offset that follows it."""
    if isinstance(kind, Scalar):
        form = _REAL_SCALAR if kind.is_real else _WHOLE_SCALAR
        number, tag = form.unpack_from(data, offset)
        own = values.type_with(tag)
        offset += form.size
        if own is MISSING:
            return MISSING, offset
        if isinstance(own, Symbol):
            return own.value, offset
        return own(number), offset
    if isinstance(kind, Choice):
        return _decoded(kind.options[_WORD.unpack_from(data, offset)[0]], data, offset + 8)
    if isinstance(kind, Array):
        flags, *shape, _ = struct.unpack_from(f"={len(kind.shape) + 2}q", data, offset)
        offset += 8 * (len(shape) + 2)
        array = np.ndarray(shape, kind.dtype, data, offset).copy("F" if flags & values.UNKNOWN_ORDER else "C")
        return array, offset + _padded(array.nbytes)
    if isinstance(kind, Composite):
        kinds = kind.items
        make = getattr(kind.label, "_make", tuple)
    else:
        kinds = (kind.item,) * _WORD.unpack_from(data, offset)[0]
        make = kind.container
        offset += 8
    items = []
    for each in kinds:
        item, offset = _decoded(each, data, offset)
        items.append(item)
    return make(items), offset


def owned_by(kind: Value, name: str) -> Value:
    """The kind, with all of its arrays noted as the field's, so that an edit of one is known to change the field."""
    match kind:
        case Array():
            return replace(kind, fields=kind.fields | {name})
        case Composite():
            return Composite(kind.label, tuple([owned_by(item, name) for item in kind.items]))
        case Choice():
            return Choice(tuple([owned_by(option, name) for option in kind.options]))
        case List() if kind.item is not None:
            kind.contents.admit(owned_by(kind.item, name))
    return kind
