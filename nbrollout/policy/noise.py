"""One env's random numbers for choosing actions."""

from collections.abc import Callable
from typing import Any

import numpy as np

Draw = Callable[[np.random.Generator, int], np.ndarray]
"""Gives that many rows. Two draws must give what one longer draw would."""


class Noise:
    """Drawn in blocks, for speed, and yet step `t` gets the same row however the steps are cut into blocks."""

    def __init__(self, seed: np.random.SeedSequence) -> None:
        self._seed = seed
        self._rng: np.random.Generator | None = None
        self._unused: np.ndarray | None = None
        self.kept: Any = None
        """Whatever else an actor needs for this env alone."""

    @property
    def rng(self) -> np.random.Generator:
        if self._rng is None:
            self._rng = np.random.default_rng(self._seed)
        return self._rng

    def take(self, draw: Draw, count: int) -> np.ndarray:
        unused, self._unused = self._unused, None
        if unused is None:
            return draw(self.rng, count)
        if len(unused) > count:
            self._unused = unused[count:]
            return unused[:count]
        return np.concatenate([unused, draw(self.rng, count - len(unused))])

    def give_back(self, rows: np.ndarray) -> None:
        self._unused = rows if self._unused is None else np.concatenate([rows, self._unused])

    def forget(self) -> None:
        """Drops the rows that were drawn for another kind of policy."""
        self._unused = None
