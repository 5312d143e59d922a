"""Observation statistics that live in the notebook, so that every worker scales alike."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout import validation
from nbrollout.spaces import FlatSpace, map_nested

_MOST_DEVIATIONS_IN_FLOAT32 = 2048
"""With a mean this many standard deviations from zero, float32 rounds a value by about 1e-4 of one."""

followers: "weakref.WeakKeyDictionary[RunningNorm, dict[Any, Any]]" = weakref.WeakKeyDictionary()
"""Called when a `RunningNorm` changes, to keep the copies that traced functions read up to date."""


class RunningNorm:
    """Scales observations to zero mean and unit variance, then clips them to ±`clip`.

    The statistics move only in `update`, and until the first one observations pass unchanged. In Dict and Tuple
    observations, integer parts other than uint8 are never scaled: they are indices.

        norm = nbr.RunningNorm()
        policy = nbr.Gaussian(actor, normalize=norm)
        ...
        loss = train(norm(batch.observations))
        norm.update(batch)
    """

    def __init__(self, *, clip: float | None = 10.0, epsilon: float = 1e-8) -> None:
        self.clip = None if clip is None else validation.number("clip", clip, least=0)
        self.epsilon = validation.number("epsilon", epsilon, least=0)
        self.count = 0
        self.mean: Any = None
        self.var: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for follow in followers.get(self, {}).values():
            follow(self)

    def update(self, batch: Any) -> None:
        """Takes in a `Batch`, or observations with one leading axis."""
        is_batch = hasattr(batch, "observations")
        lead = np.ndim(batch.rewards) if is_batch else 1
        rows = map_nested(lambda part: _rows(part, lead), _arrays(batch.observations if is_batch else batch))
        counts: list[int] = []
        map_nested(lambda part: counts.append(len(part)), rows)
        if not (added := counts[0]):
            return
        mean = map_nested(lambda part: part.mean(0, np.float64) if _is_scaled(part) else None, rows)
        var = map_nested(lambda part: part.var(0, np.float64) if _is_scaled(part) else None, rows)
        if self.count:
            share = added / (self.count + added)

            def merged_var(old_mean: Any, old: Any, new_mean: Any, new: Any) -> Any:
                if old is None:
                    return None
                if np.shape(old) != np.shape(new):
                    raise ValueError(f"These statistics are for shape {np.shape(old)}, not {np.shape(new)}.")
                return old + share * (new - old) + share * (1 - share) * (new_mean - old_mean) ** 2

            var = map_nested(merged_var, self.mean, self.var, mean, var)
            mean = map_nested(lambda old, new: None if old is None else old + share * (new - old), self.mean, mean)
        self.mean, self.var, self.count = mean, var, self.count + added

    def __call__(self, observations: Any) -> Any:
        """Observations with any leading axes, as the network sees them in a worker."""
        if self.mean is None:
            return _arrays(observations)
        return map_nested(lambda m, v, part: self._scaling(m, v)(part), self.mean, self.var, _arrays(observations))

    def _scaling(self, mean: Any, var: Any) -> "Scaling":
        if mean is None:
            return Scaling(None, None, None)
        factor = 1 / np.sqrt(np.asarray(var, np.float64) + self.epsilon)
        offset = np.where(np.abs(mean) * factor > _MOST_DEVIATIONS_IN_FLOAT32, mean, 0.0)
        rest, factor = np.array(mean - offset, np.float32), np.array(factor, np.float32)
        return Scaling(rest, factor, self.clip, offset if offset.any() else None)

    def __repr__(self) -> str:
        return f"RunningNorm(count={self.count})"


@dataclass(frozen=True)
class Scaling:
    mean: np.ndarray | None
    factor: np.ndarray | None
    clip: float | None
    offset: np.ndarray | None = None
    """The means that are too far from zero for float32. They are taken off first, and are 0 in `mean`."""

    def __call__(self, part: np.ndarray) -> np.ndarray:
        if self.mean is None:
            return part
        part = part if self.offset is None else part - self.offset
        scaled = (np.asarray(part, np.float32) - self.mean) * self.factor
        return scaled if self.clip is None else np.minimum(np.maximum(scaled, -self.clip), self.clip)


def scalings(norm: RunningNorm | None, flat_space: FlatSpace) -> Sequence[Scaling] | None:
    """One for each leaf of the observation space."""
    if norm is None or norm.mean is None:
        return None
    found = []
    for leaf in flat_space.leaves:
        mean, var = norm.mean, norm.var
        try:
            for key in leaf.path:
                mean, var = mean[key], var[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"normalize= has no statistics for {leaf.name('observations')}.") from None
        if mean is not None and np.shape(mean) != leaf.shape:
            raise ValueError(
                f"normalize= has statistics of shape {np.shape(mean)}, but {leaf.name('an observation')} has shape "
                f"{leaf.shape}. Give `update` a Batch from this pool, or observations with one leading axis."
            )
        found.append(norm._scaling(mean, var))
    return found


def _arrays(observations: Any) -> Any:
    if isinstance(observations, Mapping):
        return {key: _arrays(part) for key, part in observations.items()}
    return tuple(map(_arrays, observations)) if isinstance(observations, tuple) else np.asarray(observations)


def _rows(part: np.ndarray, lead: int) -> np.ndarray:
    if part.dtype.kind == "f" and not np.isfinite(part).all():
        raise ValueError("These observations hold NaN or infinity, which would spoil the statistics for good.")
    return part.reshape(-1, *part.shape[lead:]) if lead > 1 else part


def _is_scaled(part: np.ndarray) -> bool:
    return part.dtype.kind == "f" or part.dtype == np.uint8
