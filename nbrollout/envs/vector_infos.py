"""Converts between one info dict per env and Gymnasium's batched form of a vector env's infos."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nbrollout.envs.infos import InfoTable, PackedInfos


def batch(infos: PackedInfos, count: int) -> dict[Any, Any]:
    """The infos in Gymnasium's batched form: an array for each key, and under "_key" a mask of the envs that have it.

    Each array gets a dtype that holds every env's value.
    """
    if not isinstance(infos, InfoTable):
        return _batch(dict(enumerate(infos)), count) if infos else {}
    batched = {}
    everyone = np.ones(count, bool)
    for key, cls, values in infos.columns():
        # Gymnasium keeps NumPy's bools as objects, and we do the same.
        is_ready = cls is not None and cls is not np.bool_
        batched[key] = values.copy() if is_ready else _column(key, dict(enumerate(values)), count)
        batched[f"_{key}"] = everyone.copy()
    return batched


def _batch(infos: dict[int, dict[Any, Any]], count: int) -> dict[Any, Any]:
    columns: dict[Any, dict[int, Any]] = {}
    for index, info in infos.items():
        for key, value in info.items():
            columns.setdefault(key, {})[index] = value
    batched = {}
    for key, column in columns.items():
        batched[key] = _column(key, column, count)
        mask = np.zeros(count, bool)
        for index in column:
            mask[index] = True
        batched[f"_{key}"] = mask
    return batched


def _column(key: object, column: dict[int, Any], count: int) -> Any:
    """One key's values as an array of numbers if that loses nothing, and as an array of objects otherwise."""
    values = list(column.values())
    first = values[0]
    if key == "final_obs":
        return _objects(column, count)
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


def _form(value: object) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and the dtype that the value would have as an array."""
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return value.shape, value.dtype
    for cls in (bool, int, float):  # A bool is also an int, so it comes first.
        if isinstance(value, cls):
            return (), np.dtype(cls)
    array = np.asarray(value)
    return array.shape, array.dtype


def _is_kept(stored: object, value: object) -> bool:
    """Whether storing `value` in an array has left it exactly as it was. A NaN counts as kept.

    They are compared as Python's numbers, since NumPy would round a large int to a float and then find them equal.
    """
    ours = np.asarray(stored).astype(object)
    theirs = np.asarray(value).astype(object)
    return bool(np.all((ours == theirs) | (theirs != theirs)))


def _objects(column: dict[int, Any], count: int) -> np.ndarray:
    array = np.full(count, None, object)
    for index, value in column.items():
        array[index] = value
    return array


def unbatch(info: Mapping[str, Any], env: int, envs: int) -> dict[str, Any]:
    """The info of one env's step, taken from the batched info of `envs` envs."""
    own = dict(_entries(info, env, envs))
    if "final_obs" in own:  # The other keys then come from the reset that followed in the same step.
        return dict(own.get("final_info", {}))
    return own


def _entries(info: Mapping[str, Any], env: int, envs: int) -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        mask = info.get(f"_{key}")
        is_mask = str(key).startswith("_") and key[1:] in info
        if is_mask or (mask is not None and not mask[env]):
            continue
        if isinstance(value, Mapping):
            yield key, dict(_entries(value, env, envs))
        elif isinstance(value, np.ndarray) and value.shape[:1] == (envs,):
            yield key, value[env]
        else:
            yield key, value
