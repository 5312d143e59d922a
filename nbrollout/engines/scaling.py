"""How observations are scaled before a network sees them, in the form that workers and losses both apply."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nbrollout.core.spaces import FlatSpace


@dataclass(frozen=True)
class Scaling:
    """The statistics for one leaf of the observation. Without a `mean`, the leaf passes unchanged."""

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

    def as_table(self, entries: int) -> np.ndarray:
        """For machine code: the offset, mean, factor and limit of each entry of an observation, as four rows."""
        table = np.zeros((4, entries))
        table[2] = 1
        table[3] = np.inf
        for row, values in zip(table, (self.offset, self.mean, self.factor, self.clip)):
            if values is not None and self.mean is not None:
                row[:] = np.ravel(values)
        return table


class ScalingSource(Protocol):
    """What an engine sees of a `RunningNorm`. The method has an underscore because that class is public."""

    def _scalings(self, space: FlatSpace) -> Sequence[Scaling] | None:
        """One for each leaf of the space, or None if there are no statistics yet."""


listeners: "weakref.WeakKeyDictionary[ScalingSource, dict[Hashable, Callable[[ScalingSource], None]]]"
listeners = weakref.WeakKeyDictionary()
"""Functions that a source calls when it changes. They update the variables that traced functions read it from."""
