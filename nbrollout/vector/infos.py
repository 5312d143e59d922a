"""Infos on their way: one dict per env in a worker, a table in between if they fit one, and batched at the end."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_SCALARS: tuple[type, ...] = (
    *(bool, int, float, np.float32, np.float64),
    *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
)
_STRUCT_CODES = "?qdfdbhiqBHIQ"
_NUMBERS = {kind: number for number, kind in enumerate(_SCALARS)}


class InfoTable(NamedTuple):
    """Infos that are all the same few numbers, as most simulators' are. Pickling NumPy scalars one by one is slow."""

    keys: tuple[Any, ...]
    kinds: tuple[int, ...]
    data: bytes


StepInfos = InfoTable | list[dict[Any, Any]] | None
"""The infos of some envs. None if all are empty."""


def pack(infos: list[dict[Any, Any]]) -> StepInfos:
    if not any(infos):
        return None
    keys, types = tuple(infos[0]), tuple(map(type, infos[0].values()))
    if (kinds := _kinds(types)) is None or "final_obs" in keys:
        return infos
    for info in infos:
        if tuple(info) != keys or tuple(map(type, info.values())) != types:
            return infos
    row = _row(kinds).pack
    try:
        return InfoTable(keys, kinds, b"".join([row(*info.values()) for info in infos]))
    except struct.error:  # An int of more than 64 bits.
        return infos


def join(parts: Sequence[StepInfos], counts: Sequence[int]) -> StepInfos:
    first = parts[0]
    if len(parts) == 1 or not any(parts):
        return first
    if isinstance(first, InfoTable) and all(isinstance(part, InfoTable) and part[:2] == first[:2] for part in parts):
        return InfoTable(first.keys, first.kinds, b"".join([part.data for part in parts]))  # type: ignore[union-attr]
    return [info for part, count in zip(parts, counts) for info in rows(part, count)]


def rows(infos: StepInfos, count: int) -> list[dict[Any, Any]]:
    """One dict per env."""
    if infos is None:
        return [{} for _ in range(count)]
    if not isinstance(infos, InfoTable):
        return infos
    fields = [(key, _SCALARS[kind]) for key, kind in zip(infos.keys, infos.kinds)]
    unpacked = _row(infos.kinds).iter_unpack(infos.data)
    return [{key: kind(value) for (key, kind), value in zip(fields, values)} for values in unpacked]


def batch(infos: StepInfos, count: int) -> dict[Any, Any]:
    """Gymnasium's form: an array per key, and a mask under "_key". The array's dtype holds every env's value."""
    if infos is None:
        return {}
    if not isinstance(infos, InfoTable):
        return _batch(dict(enumerate(infos)), count)
    table, everyone = np.frombuffer(infos.data, _record(infos.kinds)), np.ones(count, bool)
    batched = {}
    for key, field in zip(infos.keys, table.dtype.names or ()):
        batched[key], batched[f"_{key}"] = table[field].copy(), everyone.copy()
    return batched


def _batch(infos: dict[int, dict[Any, Any]], count: int) -> dict[Any, Any]:
    columns: dict[Any, dict[int, Any]] = {}
    for index, info in infos.items():
        for key, value in info.items():
            columns.setdefault(key, {})[index] = value
    batched = {}
    for key, column in columns.items():
        batched[key] = _objects(column, count) if key == "final_obs" else _column(column, count)
        batched[f"_{key}"] = mask = np.zeros(count, bool)
        for index in column:
            mask[index] = True
    return batched


def _column(column: dict[int, Any], count: int) -> Any:
    values = list(column.values())
    first = values[0]
    if all(isinstance(value, dict) for value in values):
        return _batch(column, count)
    if not (type(first) in (int, float, bool) or isinstance(first, np.number | np.ndarray)):
        return _objects(column, count)
    try:
        forms = {_form(value) for value in values}
        if len({shape for shape, _ in forms}) == 1:
            dtype = np.result_type(*[dtype for _, dtype in forms])
            array = np.zeros((count, *np.shape(first)), dtype)
            for index, value in column.items():
                array[index] = value
            if len(forms) == 1 or all(_is_kept(array[index], value) for index, value in column.items()):
                return array
    except (TypeError, ValueError, OverflowError):
        pass
    return _objects(column, count)


def _form(value: Any) -> tuple[tuple[int, ...], np.dtype]:
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return value.shape, value.dtype
    if isinstance(value, int | float):
        return (), np.dtype(bool if isinstance(value, bool) else int if isinstance(value, int) else float)
    array = np.asarray(value)
    return array.shape, array.dtype


def _is_kept(stored: Any, value: Any) -> bool:
    """Compared as Python's numbers, since NumPy would round a large int on both sides. NaN counts as kept."""
    ours, theirs = np.asarray(stored).astype(object), np.asarray(value).astype(object)
    return bool(np.all((ours == theirs) | (theirs != theirs)))


def _objects(column: dict[int, Any], count: int) -> np.ndarray:
    array = np.full(count, None, object)
    for index, value in column.items():
        array[index] = value
    return array


@functools.lru_cache(64)
def _kinds(types: tuple[type, ...]) -> tuple[int, ...] | None:
    return tuple(_NUMBERS[each] for each in types) if all(each in _NUMBERS for each in types) else None


@functools.lru_cache(64)
def _row(kinds: tuple[int, ...]) -> struct.Struct:
    return struct.Struct("=" + "".join(_STRUCT_CODES[kind] for kind in kinds))


@functools.lru_cache(64)
def _record(kinds: tuple[int, ...]) -> np.dtype:
    return np.dtype([("", _SCALARS[kind]) for kind in kinds])
