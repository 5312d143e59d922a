"""Packs envs' info dicts so that they are quick to send, and unpacks them.

Most simulators return the same few numbers in every info. Pickling NumPy scalars one by one would cost more than a
MuJoCo step, so infos that have the same keys travel as a table, in which all the numbers are one string of bytes.
"""

import copy
import functools
import struct
from collections.abc import Mapping, Sequence
from itertools import chain, compress, cycle
from typing import Any, NamedTuple

import numpy as np

_NUMBER_CODES: dict[type, str] = {
    bool: "?",
    int: "q",
    float: "d",
    np.bool_: "?",
    np.float16: "e",
    np.float32: "f",
    np.float64: "d",
    np.int8: "b",
    np.int16: "h",
    np.int32: "i",
    np.int64: "q",
    np.uint8: "B",
    np.uint16: "H",
    np.uint32: "I",
    np.uint64: "Q",
}
"""The types of numbers that a table holds as bytes, each with its code in the `struct` module."""
_SCALAR_TYPES = tuple(_NUMBER_CODES)
_STRUCT_CODES = tuple(_NUMBER_CODES.values())
_TYPE_IDS = {cls: number for number, cls in enumerate(_SCALAR_TYPES)}
IMMUTABLE = frozenset([*_SCALAR_TYPES, str, bytes, type(None)])
"""The types whose values can't be changed in place, and so never need a copy."""


class InfoTable(NamedTuple):
    """Infos that all have the same keys. Their values are stored info by info, in `numbers` or in `objects`."""

    keys: tuple[Any, ...]
    type_ids: tuple[int | None, ...]
    """For a key whose values are all numbers of one type, that type's index in `_SCALAR_TYPES`. Otherwise None."""
    numbers: bytes
    objects: list[Any]

    def columns(self) -> list[tuple[Any, type | None, Any]]:
        """Each key with its type of number and an array of its values, or with None and a list of them."""
        record, types, lookups = _layout(self.type_ids)
        # NumPy can't read records of no bytes, which is what a table without numbers would have.
        table: Any = np.frombuffer(self.numbers, record) if self.numbers else None
        width = self.type_ids.count(None)
        return [
            (key, cls, table[lookup] if cls else self.objects[lookup::width])
            for key, cls, lookup in zip(self.keys, types, lookups)
        ]


PackedInfos = InfoTable | list[dict[Any, Any]] | None
"""A list of infos, in the form in which it travels. None means that all of them are empty."""


def copied(info: Mapping[str, Any]) -> dict[str, Any]:
    """Copies an info, because an env may go on changing the dict that it returned, and what is in it."""
    if IMMUTABLE.issuperset(map(type, info.values())):
        return dict(info)
    return {
        key: value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else copy.deepcopy(value)
        for key, value in info.items()
    }


def pack(infos: list[dict[Any, Any]]) -> PackedInfos:
    """Packs one step's infos, one for each env. They become a table if they all have the same keys."""
    if not any(infos):
        return None
    has_same_keys = [*chain(*infos)] == [*infos[0]] * len(infos)
    return tabulate(infos) if has_same_keys and "final_obs" not in infos[0] else infos


def tabulate(infos: Sequence[dict[Any, Any]]) -> InfoTable:
    """Packs infos that are known to have the same keys, in the same order."""
    keys = tuple(infos[0])
    values = [*chain(*map(dict.values, infos))]
    all_types = tuple(map(type, values))
    width = len(keys)
    types = all_types[:width]
    if types * len(infos) != all_types:  # A key whose values differ in type is stored among the objects.
        types = tuple(cls if len(set(all_types[at::width])) == 1 else object for at, cls in enumerate(types))
    type_ids, codes = _type_ids_and_codes(types)
    numbers = values
    objects = []
    if len(codes) < width:
        numbers = [*compress(values, cycle([each is not None for each in type_ids]))]
        objects = [*compress(values, cycle([each is None for each in type_ids]))]
    try:
        return InfoTable(keys, type_ids, struct.pack("=" + codes * len(infos), *numbers), objects)
    except struct.error:  # A Python int may need more than 64 bits.
        return InfoTable(keys, (None,) * width, b"", values)


def join(parts: Sequence[PackedInfos], counts: Sequence[int]) -> PackedInfos:
    """Concatenates the packed infos of several workers, which have `counts` envs."""
    first = parts[0]
    if len(parts) == 1 or not any(parts):
        return first
    # The first two fields of a table are its keys and their types.
    if isinstance(first, InfoTable) and all(isinstance(part, InfoTable) and part[:2] == first[:2] for part in parts):
        _, _, numbers, objects = zip(*parts)
        return InfoTable(first.keys, first.type_ids, b"".join(numbers), [*chain(*objects)])
    return [info for part, count in zip(parts, counts) for info in unpack(part, count)]


def unpack(infos: PackedInfos, count: int) -> list[dict[Any, Any]]:
    """The `count` dicts that were packed, with each value in its original type."""
    if not isinstance(infos, InfoTable):
        return infos or [{} for _ in range(count)]
    columns = [values.tolist() if cls in (bool, int, float) else values for _, cls, values in infos.columns()]
    return [dict(zip(infos.keys, row)) for row in zip(*columns)]


@functools.lru_cache(64)
def _type_ids_and_codes(types: tuple[type, ...]) -> tuple[tuple[int | None, ...], str]:
    type_ids = tuple(map(_TYPE_IDS.get, types))
    return type_ids, "".join(_STRUCT_CODES[each] for each in type_ids if each is not None)


@functools.lru_cache(64)
def _layout(type_ids: tuple[int | None, ...]) -> tuple[np.dtype, list[type | None], list[Any]]:
    """The dtype of one info's numbers, each key's type, and its field in that dtype or its index among the objects."""
    types = [None if each is None else _SCALAR_TYPES[each] for each in type_ids]
    lookups = [f"f{at}" if cls else types[:at].count(None) for at, cls in enumerate(types)]
    return np.dtype([(lookup, cls) for lookup, cls in zip(lookups, types) if cls]), types, lookups
