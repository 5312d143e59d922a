"""Reads, writes and freezes the running statistics of wrappers such as `NormalizeObservation`.

They travel as plain records, which the notebook keeps and merges: dicts with the `env`'s index, the `kind`, which is
"observations" or "rewards", a `number` that tells several of one kind apart, and `mean`, `var` and `count`.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

Record = dict[str, Any]
Slot = tuple[str, int]
"""A record's `kind` and `number`."""

OBSERVATIONS = "observations"
REWARDS = "rewards"
_GYMNASIUM_WRAPPERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
"""The attribute in which each of Gymnasium's normalising wrappers keeps its statistics."""
_MOMENTS = ("mean", "var", "count")


class RunningStatistic:
    """One running mean and variance: the wrapper `layer`'s field `name`, or the entry `key` if that is a dict."""

    def __init__(self, layer: Any, name: str, key: Any = None) -> None:
        self._layer = layer
        self._name = name
        self._key = key
        self.wrapper = type(layer).__name__
        is_for_rewards = "ret" in name or "rew" in name or isinstance(layer, gym.RewardWrapper)
        self.kind = REWARDS if is_for_rewards else OBSERVATIONS
        self.number = 0
        self.position = 0
        """The position of its env within a batched simulator. It is 0 for an ordinary env."""

    @property
    def slot(self) -> Slot:
        return self.kind, self.number

    def read(self) -> Record:
        return _moments_of(self._moments())

    def write(self, record: Record) -> None:
        """Sets the statistics. A record of another shape is ignored, since it must be from another kind of env."""
        _set_moments(self._moments(), record)

    def freeze(self) -> None:
        if hasattr(self._layer, "update_running_mean"):
            self._layer.update_running_mean = False
        else:
            self._moments().update = _ignore

    def _moments(self) -> Any:
        found = getattr(self._layer, self._name)
        return found if self._key is None else found[self._key]


class _RemoteStatistic(RunningStatistic):
    """The statistics of all the envs of an `AsyncVectorEnv`, which live in processes of their own, taken as one."""

    def __init__(self, layer: gym.vector.AsyncVectorEnv, name: str) -> None:
        super().__init__(layer, name)
        self.wrapper = _GYMNASIUM_WRAPPERS[name]

    def read(self) -> Record:
        return _pooled([_moments_of(each) for each in self._layer.get_attr(self._name)])

    def write(self, record: Record) -> None:
        values = self._layer.get_attr(self._name)
        for each in values:
            _set_moments(each, record)
        self._layer.set_attr(self._name, values)

    def freeze(self) -> None:
        self._layer.set_attr("update_running_mean", False)


def _ignore(*args: object, **kwargs: object) -> None:
    """Takes the place of a frozen statistic's `update`."""


def _moments_of(moments: Any) -> Record:
    return {"mean": np.array(moments.mean), "var": np.array(moments.var), "count": float(moments.count)}


def _set_moments(moments: Any, record: Record) -> None:
    if np.shape(record["mean"]) == np.shape(moments.mean):
        moments.mean = np.array(record["mean"])
        moments.var = np.array(record["var"])
        moments.count = record["count"]


def slot_of(record: Record) -> Slot:
    return record["kind"], record["number"]


def merged(records: Iterable[Record]) -> dict[Slot, Record]:
    """For each slot, the statistics of all that its envs have seen between them."""
    by_slot: dict[Slot, list[Record]] = {}
    for record in records:
        by_slot.setdefault(slot_of(record), []).append(record)
    return {slot: _pooled(each) for slot, each in by_slot.items()}


def _pooled(records: Sequence[Record]) -> Record:
    """The mean and variance of all the samples behind the records. Those not shaped like the first are left out."""
    first = records[0]
    records = [each for each in records if np.shape(each["mean"]) == np.shape(first["mean"])]
    counts = [each["count"] for each in records]
    if len(records) == 1 or not sum(counts):
        return first
    means = np.array([each["mean"] for each in records], np.float64)
    variances = np.array([each["var"] for each in records], np.float64)
    mean = np.average(means, 0, counts)
    variance = np.average(variances + (means - mean) ** 2, 0, counts)
    dtype = np.asarray(first["mean"]).dtype
    return {"mean": np.asarray(mean, dtype), "var": np.asarray(variance, dtype), "count": float(sum(counts))}


def restore(statistics: Mapping[int, Sequence[RunningStatistic]], records: Sequence[Record]) -> None:
    """Gives the statistics of each env, by its index, its own record; or, if it has none, those of all envs merged."""
    own = {(record["env"], slot_of(record)): record for record in records}
    overall = merged(records)
    for index, found in statistics.items():
        for each in found:
            record = own.get((index + each.position, each.slot)) or overall.get(each.slot)
            if record:
                each.write(record)


def scales_rewards(layer: object) -> bool:
    return any(each.kind == REWARDS for each in _held_by(layer))


def find(env: object) -> list[RunningStatistic]:
    """The running statistics anywhere inside an env, outermost first."""
    found: list[RunningStatistic] = []
    waiting = [(env, 0)]
    seen: set[int] = set()
    while waiting:
        layer, position = waiting.pop()
        if id(layer) in seen:
            continue
        seen.add(id(layer))
        with contextlib.suppress(Exception):  # Reading any attribute of the user's objects may raise.
            for each in _held_by(layer):
                each.position = position
                each.number = len([other for other in found if other.kind == each.kind and other.position == position])
                found.append(each)
            if isinstance(layer, gym.vector.SyncVectorEnv):
                waiting += reversed([(inner, at) for at, inner in enumerate(layer.envs)])
                continue
            for value in fields_of(layer).values():
                waiting += [(inner, position) for inner in _leading_envs(_entries_of(value))]
    return found


def _entries_of(value: Any) -> Iterable[object]:
    """What a dict, a list or a tuple holds. Any other value counts as its own only entry."""
    if type(value) is dict:
        return value.values()
    if type(value) in (list, tuple):
        return value
    return [value]


def _held_by(layer: object) -> Iterator[RunningStatistic]:
    """The running statistics that one wrapper holds itself."""
    if isinstance(layer, gym.vector.AsyncVectorEnv):
        for name in _GYMNASIUM_WRAPPERS:
            if all(layer.call("has_wrapper_attr", name)):
                yield _RemoteStatistic(layer, name)
        return
    for name, value in fields_of(layer).items():
        if has_moments(value):
            yield RunningStatistic(layer, name)
        elif type(value) is dict and has_moments(next(iter(value.values()), None)):
            yield from [RunningStatistic(layer, name, key) for key in value if has_moments(value[key])]


def has_moments(value: object) -> bool:
    """Whether it is like the `RunningMeanStd` of Gymnasium, Stable-Baselines3 and most code that is copied around."""
    if not hasattr(type(value), "update"):
        return False
    fields = getattr(value, "__dict__", {})
    return all(isinstance(fields.get(name), np.ndarray | np.number | float | int) for name in _MOMENTS)


def fields_of(value: object) -> dict[str, Any]:
    """An object's own attributes, also those in slots."""
    fields = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        slots = vars(cls).get("__slots__", ())
        if isinstance(slots, str):
            slots = [slots]
        for name in slots:
            if not name.startswith("__"):
                fields[name] = getattr(value, name, None)
    return fields


def _leading_envs(values: Iterable[object]) -> Iterator[object]:
    """Yields values until one is not an env, so that a long list of data costs nothing."""
    for value in values:
        cls = type(value)
        if not (hasattr(cls, "step") or hasattr(cls, "reset") or hasattr(cls, "__getattr__")):
            return
        yield value
