"""The random numbers with which a worker chooses one env's actions."""

from collections.abc import Callable
from typing import Any

import numpy as np

Draw = Callable[[np.random.Generator, int], np.ndarray]
"""Draws a given number of rows. Two short draws must give the same rows as one long one."""


class Noise:
    """One env's stream of action noise.

    Rows are drawn in blocks for speed. Unused ones are given back, so that step `t` gets the same row however the steps
    are divided among calls.
    """

    def __init__(self, seed: np.random.SeedSequence) -> None:
        self._seed = seed
        self._rng: np.random.Generator | None = None
        self._unused: np.ndarray | None = None
        self.space: Any = None
        """This env's own seeded copy of the action space, if a random policy has had to sample from it."""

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
        """Drops the unused rows, for when the policy changes to one that needs another kind of noise."""
        self._unused = None
