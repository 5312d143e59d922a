"""Observation statistics. They are updated only in the notebook, so that every worker scales alike."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout import validation
from nbrollout.spaces import FlatSpace, map_nested

_MAX_DEVIATIONS_IN_FLOAT32 = 2048
"""With a mean this many standard deviations from zero, float32 rounds a value by about 1e-4 of one."""

listeners: "weakref.WeakKeyDictionary[RunningNorm, dict[Any, Any]]" = weakref.WeakKeyDictionary()
"""Functions to call when a `RunningNorm` changes. They update the variables that traced functions read it from."""


class RunningNorm:
    """Scales observations to zero mean and unit variance. Give it to a head as `normalize=`.

    The statistics `mean`, `var` and `count` move only in `update`, which the learners call for you. Until the first
    update, observations pass unchanged. Integer parts other than uint8 are taken for indices, and never scaled.

    Args:
        clip: Scaled values are clipped to plus or minus this. None leaves them unclipped.
        epsilon: Added to the variance, so that a constant input isn't divided by zero.

    Raises:
        ValueError: `clip` or `epsilon` is negative.

    Example:
        >>> norm = nbr.RunningNorm()
        >>> norm.update([[10.0], [30.0]])
        >>> norm([[10.0], [20.0], [40.0]]).ravel().tolist()
        [-1.0, 0.0, 2.0]
    """

    def __init__(self, *, clip: float | None = 10.0, epsilon: float = 1e-8) -> None:
        self.clip = None if clip is None else validation.number("clip", clip, least=0)
        self.epsilon = validation.number("epsilon", epsilon, least=0)
        self.count = 0
        self.mean: Any = None
        self.var: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for listener in listeners.get(self, {}).values():
            listener(self)

    def update(self, batch: Any) -> None:
        """Adds observations to the statistics. Do so after training on a batch, which was sampled under the old ones.

        Args:
            batch: A `Batch`, or observations with one leading axis.

        Raises:
            ValueError: The observations hold NaN or infinity, or differ in shape from earlier ones.
        """
        is_batch = hasattr(batch, "observations")
        lead = np.ndim(batch.rewards) if is_batch else 1
        rows = map_nested(lambda part: _rows(part, lead), _arrays(batch.observations if is_batch else batch))
        if is_batch and not np.all(alive := getattr(batch, "alive", True)):
            rows = map_nested(lambda part: part[np.ravel(alive)], rows)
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
        """Scales observations as a worker does before the network sees them.

        Args:
            observations: Raw observations with any leading axes, nested like their space.

        Returns:
            The same structure, with the scaled parts as float32.
        """
        if self.mean is None:
            return _arrays(observations)
        return map_nested(lambda m, v, part: self._scaling(m, v)(part), self.mean, self.var, _arrays(observations))

    def _scaling(self, mean: Any, var: Any) -> "Scaling":
        if mean is None:
            return Scaling(None, None, None)
        factor = 1 / np.sqrt(np.asarray(var, np.float64) + self.epsilon)
        offset = np.where(np.abs(mean) * factor > _MAX_DEVIATIONS_IN_FLOAT32, mean, 0.0)
        rest, factor = np.array(mean - offset, np.float32), np.array(factor, np.float32)
        return Scaling(rest, factor, self.clip, offset if offset.any() else None)

    def __repr__(self) -> str:
        return f"RunningNorm(count={self.count})"


@dataclass(frozen=True)
class Scaling:
    """The statistics for one leaf of the observation, in the form that a worker applies."""

    mean: np.ndarray | None
    factor: np.ndarray | None
    clip: float | None
    offset: np.ndarray | None = None
    """Means that are too far from zero for float32. They are subtracted first, in float64, and are 0 in `mean`."""

    def __call__(self, part: np.ndarray) -> np.ndarray:
        if self.mean is None:
            return part
        part = part if self.offset is None else part - self.offset
        scaled = (np.asarray(part, np.float32) - self.mean) * self.factor
        return scaled if self.clip is None else np.minimum(np.maximum(scaled, -self.clip), self.clip)


def scalings(norm: RunningNorm | None, flat_space: FlatSpace) -> Sequence[Scaling] | None:
    """A `Scaling` for each leaf of the observation space, or None if there are no statistics yet."""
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
