"""Packs envs' info dicts in a worker, and unpacks them in the notebook.

Most simulators return the same few numbers in every info. Pickling NumPy scalars one by one would cost more than a
MuJoCo step, so infos that have the same keys travel as a table, in which a column of numbers is one string of bytes.
"""

import copy
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_PYTHON_SCALARS = (bool, int, float)
SCALAR_TYPES: tuple[type, ...] = (
    *(*_PYTHON_SCALARS, np.bool_, np.float16, np.float32, np.float64),
    *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
)
_TYPE_IDS = {cls: number for number, cls in enumerate(SCALAR_TYPES)}
_IMMUTABLE = frozenset([*SCALAR_TYPES, str, bytes, type(None)])


class InfoTable(NamedTuple):
    """Infos that all have the same keys, with a column for each key."""

    keys: tuple[Any, ...]
    type_ids: tuple[int | None, ...]
    """For a column of bytes, the index of its values' type in `SCALAR_TYPES`. For a tuple of objects, None."""
    columns: Sequence[Any]


PackedInfos = InfoTable | list[dict[Any, Any]] | None
"""A list of infos, in the form in which it travels. None means that all of them are empty."""


def copied(info: Mapping[str, Any]) -> dict[str, Any]:
    """Copies an info, because an env may go on changing the dict that it returned, and what is in it."""
    if _IMMUTABLE.issuperset(map(type, info.values())):
        return dict(info)
    return {
        key: value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else copy.deepcopy(value)
        for key, value in info.items()
    }


def pack(infos: list[dict[Any, Any]]) -> PackedInfos:
    if not any(infos):
        return None
    return tabulate(infos) if len(set(map(tuple, infos))) == 1 else infos


def tabulate(infos: Sequence[dict[Any, Any]]) -> InfoTable:
    """Packs infos that are known to have the same keys, in the same order."""
    type_ids, columns = zip(*map(_packed_column, zip(*map(dict.values, infos))))
    return InfoTable(tuple(infos[0]), type_ids, columns)


def _packed_column(values: tuple[Any, ...]) -> tuple[int | None, Any]:
    cls = type(values[0])
    if cls not in _TYPE_IDS or len(set(map(type, values))) > 1:
        return None, values
    try:
        return _TYPE_IDS[cls], np.array(values, cls).tobytes()
    except OverflowError:  # A Python int may need more than 64 bits.
        return None, values


def join(parts: Sequence[PackedInfos], counts: Sequence[int]) -> PackedInfos:
    """Concatenates the packed infos of several workers, which have `counts` envs."""
    first = parts[0]
    if len(parts) == 1 or not any(parts):
        return first
    if isinstance(first, InfoTable) and all(isinstance(part, InfoTable) and part[:2] == first[:2] for part in parts):
        columns = zip(*[part.columns for part in parts])  # type: ignore[union-attr]
        return InfoTable(first.keys, first.type_ids, [functools.reduce(operator.add, each) for each in columns])
    return [info for part, count in zip(parts, counts) for info in unpack(part, count)]


def unpack(infos: PackedInfos, count: int) -> list[dict[Any, Any]]:
    """The `count` dicts that were packed, with each value in its original type."""
    if not isinstance(infos, InfoTable):
        return infos or [{} for _ in range(count)]
    return [dict(zip(infos.keys, row)) for row in zip(*map(column_values, infos.type_ids, infos.columns))]


def column_values(type_id: int | None, column: Any) -> Any:
    if type_id is None:
        return column
    array: np.ndarray = np.frombuffer(column, SCALAR_TYPES[type_id])
    return array.tolist() if type_id < len(_PYTHON_SCALARS) else array
