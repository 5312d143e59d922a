"""Reads and sets the numbers that an env of the user's carries from one episode to the next.

A count of episodes, or a level that the env raises by itself, is part of where a run has got to. These are the
attributes that the env's code writes as it runs, and that its `reset` doesn't always set anew.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.envs.group import EnvGroup, wrapper_chain
from nbrollout.envs.tasks import EnvTask
from nbrollout.serialization.describing.code import is_written_by_user
from nbrollout.serialization.describing.passing_state import STILL, Running, passing_state
from nbrollout.serialization.introspection import instance_variables

CarriedOver = dict[str, Any]
"""Values by path, such as "1.curriculum.level", where the number counts the env's wrappers from the outside."""

_LAST_SEED = "_np_random_seed"
"""Gymnasium notes each seed here, in every env. It is no progress of the env's own."""
_MAX_DEPTH = 3
_MAX_ITEMS = 100_000


class ReadCarriedOver(EnvTask):
    """Returns a `CarriedOver` for each of the worker's envs."""

    def run_on(self, worker: EnvGroup) -> list[CarriedOver]:
        return [
            {path: _copied(getattr(owner, name)) for path, owner, name in _attributes(env)}
            for env in worker.live_envs().values()
        ]


@dataclass(frozen=True)
class SetCarriedOver(EnvTask):
    """Takes what `ReadCarriedOver` gave for all envs of the pool."""

    values: Sequence[CarriedOver]

    def run_on(self, worker: EnvGroup) -> None:
        for index, env in worker.live_envs().items():
            for path, owner, name in _attributes(env):
                if path in self.values[index]:
                    _put(owner, name, self.values[index][path])


def _attributes(env: Any) -> Iterator[tuple[str, Any, str]]:
    layers = wrapper_chain(env)
    for number, layer in enumerate(layers):
        yield from _attributes_of(layer, str(number), STILL, set(map(id, layers)))


def _attributes_of(owner: Any, path: str, outer: Running, seen: set[int]) -> Iterator[tuple[str, Any, str]]:
    cls: type = type(owner)
    if not is_written_by_user(cls) or path.count(".") >= _MAX_DEPTH:
        return
    state = passing_state(cls, outer)
    for name in sorted(state.written - state.renewed - {_LAST_SEED}):
        if not isinstance(getattr(cls, name, None), property) and _is_numbers(getattr(owner, name, None)):
            yield f"{path}.{name}", owner, name
    for name, part in instance_variables(owner).items():
        if id(part) not in seen and name not in state.renewed:
            seen.add(id(part))
            yield from _attributes_of(part, f"{path}.{name}", state.running, seen)


def _is_numbers(value: Any, *, is_item: bool = False) -> bool:
    """A flag by itself doesn't count. It often says that something has been opened, which a new env must do again."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in ("biuf" if is_item or value.ndim else "iuf") and value.size <= _MAX_ITEMS
    if isinstance(value, dict):
        return _is_numbers([*value.keys(), *value.values()])
    if type(value) in (list, tuple, collections.deque):
        return len(value) <= _MAX_ITEMS and all(_is_numbers(each, is_item=True) for each in value)
    return type(value) in ((int, float, bool, str) if is_item else (int, float))


def _copied(value: Any) -> Any:
    """A copy in which deques have become lists, since a checkpoint can hold only those."""
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()}
    if isinstance(value, list | collections.deque):
        return [_copied(each) for each in value]
    return value.copy() if isinstance(value, np.ndarray) else value


def _put(owner: Any, name: str, value: Any) -> None:
    """A container of the env's own is refilled, so that a deque keeps its length and a Counter its class."""
    present = getattr(owner, name)
    if isinstance(present, dict) and isinstance(value, Mapping):
        present.clear()
        for key, each in value.items():
            present[key] = _copied(each)
    elif isinstance(present, collections.deque) and isinstance(value, list):
        present.clear()
        present.extend(_copied(value))
    else:
        setattr(owner, name, _copied(value))
