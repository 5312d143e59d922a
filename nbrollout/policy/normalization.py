"""Observation statistics. They are updated only in the notebook, so that every worker scales alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core import validation
from nbrollout.core.spaces import FlatSpace, Leaf, map_nested
from nbrollout.engines.matching import Path
from nbrollout.engines.scaling import Scaling, listeners

_MAX_DEVIATIONS_IN_FLOAT32 = 2048
"""With a mean this many standard deviations from zero, float32 rounds a value by about 1e-4 of one."""


class RunningNorm:
    """Scales observations to zero mean and unit variance. Give it to a head as `normalize=`.

    The statistics `mean`, `var` and `count` move only in `update`, which the learners call for you. Until the first
    update, observations pass unchanged. A head leaves unscaled the parts that are no quantities: Discrete and the
    like, whole numbers from 0 to 1, its mask, and any Box that its networks look up or compare, as `Embedding` does.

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

    _unscaled: frozenset[Path] = frozenset()
    """The parts of the observation that a head needs as they are. They get no statistics."""
    _knows_indices = False
    """Whether a head or a file has told it which whole numbers may be scaled."""
    _is_settled = False
    """Whether the statistics came from a file. They then scale the parts that they did, as its weights need that."""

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
        alive = getattr(batch, "alive", True) if is_batch else True
        if not np.all(alive):
            rows = map_nested(lambda part: part[np.ravel(alive)], rows)
        counts: list[int] = []
        map_nested(lambda part: counts.append(len(part)), rows)
        added = counts[0]
        if not added:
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
        self._set_statistics(mean, var)
        self.count += added

    def _leave_unscaled(self, paths: frozenset[Path]) -> None:
        if not (self._is_settled or (self._knows_indices and paths <= self._unscaled)):
            self._knows_indices = True
            self._unscaled |= paths
            self._set_statistics(self.mean, self.var)

    def _set_statistics(self, mean: Any, var: Any) -> None:
        # Both are worked out before either is set, so that an error or an interrupt is unlikely to fall between them.
        mean = self._without_unscaled(mean)
        var = self._without_unscaled(var)
        self.mean = mean
        self.var = var

    def _refuse_mixed(self, network_name: str, leaf: Leaf) -> None:
        """Raises for a Box that holds both ids and quantities, unless a file has settled how it is scaled."""
        if not self._is_settled:
            raise ValueError(
                f"{network_name} looks up or compares some columns of {leaf.name('an observation')} and takes others "
                "as quantities, but normalize= scales a Box whole or not at all. Make them two keys of a Dict "
                "observation, as gymnasium.wrappers.TransformObservation can, and give each key an Input of its name. "
                "Or leave normalize= out, and scale the quantities in the network."
            )

    def _without_unscaled(self, statistics: Any, path: Path = ()) -> Any:
        if isinstance(statistics, Mapping):
            return {key: self._without_unscaled(part, (*path, key)) for key, part in statistics.items()}
        if isinstance(statistics, tuple):
            return tuple(self._without_unscaled(part, (*path, at)) for at, part in enumerate(statistics))
        return None if path in self._unscaled else statistics

    def __call__(self, observations: Any) -> Any:
        """Scales observations as a worker does before the network sees them.

        Args:
            observations: Raw observations with any leading axes, nested like their space.

        Returns:
            The same structure, with the scaled parts as float32. Until this is the `normalize=` of a head in a
            pool, it can't tell counts from indices, and leaves whole numbers other than uint8 as they are.
        """
        if self.mean is None:
            return _arrays(observations)

        def scaled(mean: Any, var: Any, part: np.ndarray) -> np.ndarray:
            may_be_index = not self._knows_indices and part.dtype.kind in "iu" and part.dtype != np.uint8
            return part if may_be_index else self._scaling(mean, var)(part)

        return map_nested(scaled, self.mean, self.var, _arrays(observations))

    def _scalings(self, space: FlatSpace) -> Sequence[Scaling] | None:
        return scalings(self, space)

    def _scaling(self, mean: Any, var: Any) -> Scaling:
        if mean is None:
            return Scaling(None, None, None)
        factor = 1 / np.sqrt(np.asarray(var, np.float64) + self.epsilon)
        offset = np.where(np.abs(mean) * factor > _MAX_DEVIATIONS_IN_FLOAT32, mean, 0.0)
        rest = np.array(mean - offset, np.float32)
        factor = np.array(factor, np.float32)
        return Scaling(rest, factor, self.clip, offset if offset.any() else None)

    def __repr__(self) -> str:
        return f"RunningNorm(count={self.count})"


def is_quantity(leaf: Leaf) -> bool:
    """Whether a part of an observation may be scaled. Flags may not, because a network may apply them as a mask."""
    if not isinstance(leaf.space, spaces.Box):
        return False
    return leaf.dtype.kind == "f" or bool((leaf.space.low < 0).any() or (leaf.space.high > 1).any())


def scalings(norm: RunningNorm | None, flat_space: FlatSpace) -> Sequence[Scaling] | None:
    """A `Scaling` for each leaf of the observation space, or None if there are no statistics yet."""
    if norm is None or norm.mean is None:
        return None
    found = []
    for leaf in flat_space.leaves:
        mean = norm.mean
        var = norm.var
        try:
            for key in leaf.path:
                mean = mean[key]
                var = var[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"normalize= has no statistics for {leaf.name('observations')}.") from None
        if mean is not None and np.shape(mean) != leaf.shape:
            raise ValueError(
                f"normalize= has statistics of shape {np.shape(mean)}, but {leaf.name('an observation')} has shape "
                f"{leaf.shape}. Give `update` a Batch from this pool, or observations with one leading axis."
            )
        found.append(norm._scaling(mean, var))
    return found


def refuse_env_normalizer(wrapper: str | None) -> None:
    """Raises if a policy that is to leave the notebook was trained behind a wrapper with running statistics."""
    if wrapper is not None:
        raise ValueError(
            f"This policy sees observations that the env's {wrapper} has scaled by running statistics, which a saved "
            "or exported policy wouldn't have, so it would act wrongly. Leave that wrapper out, and train a head with "
            "normalize=nbr.RunningNorm(), whose statistics are saved. A learner's checkpoint= does keep the wrapper's."
        )


def _arrays(observations: Any) -> Any:
    if isinstance(observations, Mapping):
        return {key: _arrays(part) for key, part in observations.items()}
    return tuple(map(_arrays, observations)) if isinstance(observations, tuple) else np.asarray(observations)


def _rows(part: np.ndarray, lead: int) -> np.ndarray:
    if part.dtype.kind == "f" and not np.isfinite(part).all():
        raise ValueError("These observations hold NaN or infinity, which would spoil the statistics for good.")
    return part.reshape(-1, *part.shape[lead:]) if lead > 1 else part


def _is_scaled(part: np.ndarray) -> bool:
    return part.dtype.kind in "fiu"
