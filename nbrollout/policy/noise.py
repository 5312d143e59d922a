"""The random numbers with which a worker chooses one env's actions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbrollout.policy.samplers import Sampler

_STEPS_AHEAD, _NUMBERS_AHEAD = 256, 1 << 17

Draw = Callable[..., np.ndarray]
"""A method of `np.random.Generator` that takes `out=`. Two short draws must give the same numbers as one long one."""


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

    def fill(self, draw: Draw, rows: np.ndarray) -> None:
        if (unused := self._unused) is not None:
            count = min(len(unused), len(rows))
            rows[:count], self._unused = unused[:count], unused[count:] if len(unused) > count else None
            rows = rows[count:]
        draw(self._rng or self.rng, out=rows)

    def give_back(self, rows: np.ndarray) -> None:
        self._unused = rows if self._unused is None else np.concatenate([rows, self._unused])

    def forget(self) -> None:
        """Drops the unused rows, for when the policy changes to one that needs another kind of noise."""
        self._unused = None


def draw_block(noises: Sequence[Noise], draw: Draw, steps: int, width: int) -> np.ndarray:
    """The next rows of each env's stream, as an array of shape `[steps, envs, width]`."""
    by_env = np.empty((len(noises), steps, width))
    for noise, rows in zip(noises, by_env):
        noise.fill(draw, rows)
    # With each row as one item, the transposition is several times as fast.
    return by_env.view(f"V{8 * width}").transpose(1, 0, 2).copy().view(np.float64)


class NoiseAhead:
    """A sampler's noise for some envs, drawn for many short runs at once. `rewind` before any other use of `noises`."""

    def __init__(self, noises: Sequence[Noise], sampler: Sampler) -> None:
        self._noises, self._sampler = noises, sampler
        self._most = min(_STEPS_AHEAD, _NUMBERS_AHEAD // (len(noises) * sampler.noise_width))
        self._block, self._used = np.empty((0, 0, 0)), 0
        self._states: list[Any] = []

    def is_worth_it(self, steps: int) -> bool:
        return 8 * steps <= self._most

    def take(self, steps: int) -> np.ndarray:
        """The next `steps` rows, as `Sampler.choose` takes them."""
        if self._used + steps > len(self._block):
            self.rewind()
            sampler, self._states = self._sampler, [noise.rng.bit_generator.state for noise in self._noises]
            drawn = draw_block(self._noises, sampler.draw, self._most - self._most % steps, sampler.noise_width)
            self._block = sampler.shaped(drawn)
        self._used += steps
        return self._block[self._used - steps : self._used]

    def rewind(self) -> None:
        """Leaves each env's generator as if only the rows that were taken had been drawn."""
        if self._used < len(self._block):
            for noise, state in zip(self._noises, self._states):
                noise.rng.bit_generator.state = state
            draw_block(self._noises, self._sampler.draw, self._used, self._sampler.noise_width)
        self._block, self._used = self._block[:0], 0
