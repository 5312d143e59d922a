"""Converts, in the notebook, between one info dict per env and Gymnasium's batched form of a vector env's infos."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nbrollout.envs.infos import InfoTable, PackedInfos


def batch(infos: PackedInfos, count: int) -> dict[Any, Any]:
    """Gymnasium's form: an array per key, and a mask under "_key". The array's dtype holds every env's value."""
    if not isinstance(infos, InfoTable):
        return _batch(dict(enumerate(infos)), count) if infos else {}
    batched, everyone = {}, np.ones(count, bool)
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
        batched[f"_{key}"] = mask = np.zeros(count, bool)
        for index in column:
            mask[index] = True
    return batched


def _column(key: Any, column: dict[int, Any], count: int) -> Any:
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


def _form(value: Any) -> tuple[tuple[int, ...], np.dtype]:
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return value.shape, value.dtype
    if isinstance(value, int | float):
        return (), np.dtype(bool if isinstance(value, bool) else int if isinstance(value, int) else float)
    array = np.asarray(value)
    return array.shape, array.dtype


def _is_kept(stored: Any, value: Any) -> bool:
    """Compares as Python's numbers, since NumPy would round a large int on both sides. NaN counts as kept."""
    ours, theirs = np.asarray(stored).astype(object), np.asarray(value).astype(object)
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
        if (str(key).startswith("_") and key[1:] in info) or (mask is not None and not mask[env]):
            continue
        if isinstance(value, Mapping):
            yield key, dict(_entries(value, env, envs))
        else:
            yield key, value[env] if isinstance(value, np.ndarray) and value.shape[:1] == (envs,) else value
