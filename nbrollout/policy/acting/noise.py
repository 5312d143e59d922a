"""The random numbers with which actions are chosen."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from nbrollout.core import shortcuts

Draw = Callable[..., np.ndarray]
"""A method of `np.random.Generator` that takes `out=`. Two short draws must give the same numbers as one long one."""
Shape = Callable[[np.ndarray], np.ndarray]
"""Turns drawn numbers into noise, each row by itself, as `Sampler.shaped` does."""

_STEPS_AHEAD = 1024
_NUMBERS_AHEAD = 1 << 19
"""`NoiseAhead` draws for up to so many steps, if that takes no more numbers than these."""


class Noise:
    """One env's stream of action noise.

    Rows are drawn in blocks for speed. Unused ones are given back, so that step `t` gets the same row however the steps
    are divided among calls.
    """

    def __init__(self, seed: np.random.SeedSequence) -> None:
        self._seed = seed
        self._rng: np.random.Generator | None = None
        self._unused: np.ndarray | None = None
        self.latest: np.ndarray | None = None
        """If the policy's noise persists, that of this episode's latest step. None or NaN before its first."""
        self.space: spaces.Space[Any] | None = None
        """This env's own seeded copy of the action space, if a random policy has had to sample from it."""

    @property
    def rng(self) -> np.random.Generator:
        if self._rng is None:
            self._rng = np.random.default_rng(self._seed)
        return self._rng

    @property
    def place(self) -> tuple[Any, np.ndarray | None]:
        """How far the stream has come. Setting it goes back there."""
        return self.rng.bit_generator.state, self._unused

    @place.setter
    def place(self, place: tuple[Any, np.ndarray | None]) -> None:
        self.rng.bit_generator.state, self._unused = place

    def fill(self, draw: Draw, rows: np.ndarray) -> None:
        unused = self._unused
        if unused is not None:
            count = min(len(unused), len(rows))
            rows[:count] = unused[:count]
            self._unused = unused[count:] if len(unused) > count else None
            rows = rows[count:]
        draw(self._rng or self.rng, out=rows)

    def give_back(self, rows: np.ndarray) -> None:
        self._unused = rows if self._unused is None else np.concatenate([rows, self._unused])

    def forget(self) -> None:
        """Drops what has been drawn, for when the policy changes to one that needs another kind of noise."""
        self._unused = None
        self.latest = None


class NoiseSource(Protocol):
    """Where an actor gets the random numbers for its envs. Its length is the number of those."""

    def __len__(self) -> int: ...

    def block(self, draw: Draw, steps: int, width: int, shaped: Shape) -> np.ndarray:
        """The next noise, as an array of shape `[steps, envs, width]`."""

    def give_back(self, steps: int) -> None:
        """Takes back so many steps from the end of the latest block, which weren't used."""

    def latest(self, width: int) -> np.ndarray:
        """A new array with the noise of each env's latest step, and NaN for an episode that has had none."""

    def keep_latest(self, rows: np.ndarray) -> None:
        """Keeps what `latest` is to give next time."""


class EnvNoises(list[Noise]):
    """A worker's `NoiseSource`. Each env has a stream of its own, so the data doesn't depend on who steps it."""

    def block(self, draw: Draw, steps: int, width: int, shaped: Shape) -> np.ndarray:
        by_env = np.empty((len(self), steps, width))
        for noise, rows in zip(self, by_env):
            noise.fill(draw, rows)
        self._by_env = by_env
        # With each row as one item, the transposition is several times as fast.
        return shaped(by_env.view(f"V{8 * width}").transpose(1, 0, 2).copy().view(np.float64))

    def give_back(self, steps: int) -> None:
        for noise, rows in zip(self, self._by_env):
            noise.give_back(rows[-steps:])

    def latest(self, width: int) -> np.ndarray:
        return np.array([np.full(width, np.nan) if noise.latest is None else noise.latest for noise in self])

    def keep_latest(self, rows: np.ndarray) -> None:
        for noise, row in zip(self, rows):
            noise.latest = row


class NoiseAhead(EnvNoises):
    """Draws for many runs of one kind of sampler at once. Call `rewind` before any other use of the envs' noises.

    This is a shortcut, since a draw costs some microseconds for each env however few numbers it gives. It makes
    `collect(8)` on 1,024 compiled CartPoles 1.4 times as fast (`python -m benchmarks shortcuts`).
    """

    def __init__(self, noises: Sequence[Noise]) -> None:
        super().__init__(noises)
        self._ahead = np.empty((0, 0, 0))
        self._used = 0
        self._places: list[Any] = []
        """Where each env's stream was before `_ahead` was drawn."""

    def block(self, draw: Draw, steps: int, width: int, shaped: Shape) -> np.ndarray:
        if self._used + steps > len(self._ahead):
            self.rewind()
            runs = min(_STEPS_AHEAD, _NUMBERS_AHEAD // (len(self) * width)) // steps
            if runs < 2:
                return super().block(draw, steps, width, shaped)
            self._draw = draw
            self._places = [noise.place for noise in self]
            self._ahead = super().block(draw, runs * steps, width, shaped)
        shortcuts.NOISE_AHEAD.uses += 1
        self._used += steps
        return self._ahead[self._used - steps : self._used]

    def give_back(self, steps: int) -> None:
        raise NotImplementedError("Noise is drawn ahead only for runs that take all of their steps.")

    def rewind(self) -> None:
        """Leaves each env's stream as if only the noise that was used had been drawn."""
        if self._used < len(self._ahead):
            for noise, place in zip(self, self._places):
                noise.place = place
                noise.fill(self._draw, np.empty((self._used, self._ahead.shape[2])))
        self._ahead = np.empty((0, 0, 0))
        self._used = 0


class SharedNoise:
    """The `NoiseSource` of `policy(observation)`. All rows draw from one generator, or from the module `np.random`."""

    def __init__(self, rng: Any, rows: int) -> None:
        self._rng = rng
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def block(self, draw: Draw, steps: int, width: int, shaped: Shape) -> np.ndarray:
        # It is looked up by name, because a `Generator`'s method crashes Python if `rng` is no `Generator`.
        return shaped(getattr(self._rng, draw.__name__)((steps, self._rows, width)))

    def give_back(self, steps: int) -> None:
        """A call takes one step, so it never has any left."""

    def latest(self, width: int) -> np.ndarray:
        """A call doesn't know which episode an observation is from, so each is like an episode's first step."""
        return np.full((self._rows, width), np.nan)

    def keep_latest(self, rows: np.ndarray) -> None:
        """The next call starts afresh."""


def persisted(latest: np.ndarray, fresh: np.ndarray, persistence: float) -> np.ndarray:
    """The next standard normal noise, whose correlation with `latest` is `persistence`. Where that is NaN, `fresh`."""
    return np.where(np.isnan(latest), fresh, persistence * latest + math.sqrt(1 - persistence**2) * fresh)
