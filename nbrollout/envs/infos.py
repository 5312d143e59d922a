"""Steps' info dicts: copied as they come, sent as columns, and made into dicts again only if someone looks."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

_NUMPY_NUMBERS = frozenset(kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_))
_UNCHANGING = _NUMPY_NUMBERS | {bool, int, float, str, bytes, type(None)}


class Infos(Protocol):
    def rows(self, steps: int, envs: int) -> list[list[dict[str, Any]]]: ...


def copied(info: Mapping[str, Any]) -> dict[str, Any]:
    """An env may go on changing the dict that it returned, and what is in it."""
    if _UNCHANGING.issuperset(map(type, info.values())):
        return dict(info)
    return {
        key: value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else copy.deepcopy(value)
        for key, value in info.items()
    }


@dataclass(frozen=True)
class InfoColumns:
    """Pickling NumPy's scalars one by one would cost more than a MuJoCo step."""

    tables: Sequence[tuple[tuple[str, ...], Sequence[int], list[Any]]]
    """For each set of keys: the keys, the positions (step × envs + env) that have it, and a column per key."""

    @classmethod
    def of(cls, positions: Sequence[int], infos: Sequence[dict[str, Any]]) -> "InfoColumns":
        groups: dict[tuple[str, ...], list[int]] = {}
        for number, keys in enumerate(map(tuple, infos)):
            groups.setdefault(keys, []).append(number)
        tables = []
        for keys, numbers in groups.items():
            columns = zip(*[infos[number].values() for number in numbers])
            tables.append((keys, [positions[number] for number in numbers], [_compact(each) for each in columns]))
        return cls(tables)

    def rows(self, steps: int, envs: int) -> list[list[dict[str, Any]]]:
        flat: list[dict[str, Any]] = [{} for _ in range(steps * envs)]
        for keys, positions, columns in self.tables:
            for position, values in zip(positions, zip(*columns)):
                flat[position].update(zip(keys, values))
        return [flat[start : start + envs] for start in range(0, len(flat), envs)]


def _compact(column: tuple[Any, ...]) -> Any:
    kinds = set(map(type, column))
    return np.array(column) if len(kinds) == 1 and kinds <= _NUMPY_NUMBERS else column


@dataclass(frozen=True)
class VectorInfos:
    """A vector env's infos, one for each of its own steps."""

    infos: Mapping[int, dict[str, Any]]
    chosen: np.ndarray
    """Which of its steps each delivered row is."""

    def rows(self, steps: int, envs: int) -> list[list[dict[str, Any]]]:
        return [
            [of_one_env(self.infos.get(step, {}), env, envs) for env, step in enumerate(row)]
            for row in self.chosen.tolist()
        ]


def of_one_env(info: Mapping[str, Any], env: int, envs: int) -> dict[str, Any]:
    own = dict(_entries(info, env, envs))
    if "final_obs" in own:  # The rest is from the reset that came in the same step.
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
