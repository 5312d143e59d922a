"""`Actor`, which the step loop asks for actions, and the actor that plays at random."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace
from nbrollout.engines.base import InPlaceCall
from nbrollout.policy.acting.noise import Draw, EnvNoises, NoiseSource, Shape
from nbrollout.policy.heads.samplers import Choices, pick_allowed

_NOISE_BLOCK = 512
_NOTHING = np.empty((0, 0, 0))

EnvPositions = list[int] | np.ndarray
"""Some of an actor's envs, as an index into its rows."""


class Finals(Protocol):
    """The last observations of the episodes that were followed by a reset, with the step and the env of each."""

    @property
    def steps(self) -> np.ndarray: ...

    @property
    def envs(self) -> np.ndarray: ...

    @property
    def observations(self) -> list[np.ndarray]: ...

    def patched(self, successors: np.ndarray, leaf: int) -> np.ndarray: ...


class Actor:
    """Chooses the actions of some envs for one run of the step loop, and records them with their extras.

    `state` is a recurrent policy's state before the next step, with a row per env.
    """

    def __init__(self, flat_space: FlatSpace, noises: NoiseSource, capacity: int) -> None:
        self.actions = flat_space.empty(capacity, len(noises))
        self.state: list[np.ndarray] = []
        self.idle_envs: Callable[[], Sequence[int]] = list
        """Gives the envs whose episode is over and whose next action won't be used."""
        self.masks: np.ndarray | None = None
        """If the policy has a mask, `masks[t]` holds the legal actions of each env by the time of step `t`."""
        self.in_place: InPlaceCall | None = None
        """How a head's network is run without copies, if it can be."""
        self._flat_space = flat_space
        self._noises = noises
        self._capacity = capacity
        self.noise = _NOTHING
        self._drawn = 0

    def act(self, observations: list[np.ndarray], t: int) -> list[np.ndarray]:
        """Records step `t`'s actions, and returns their leaves as arrays that the env is free to keep or change."""
        raise NotImplementedError

    def restart(self, envs: EnvPositions) -> None:
        """Resets the recurrent state and the persistent noise of these envs, which have begun new episodes."""

    def extras(self, steps: int) -> dict[str, Any]:
        """Ends the record after `steps` steps, gives back the unused noise, and returns the batch's `extras`."""
        if self._drawn > steps:
            self._noises.give_back(self._drawn - steps)
        return {}

    def values(self, observations: list[np.ndarray], finals: Finals, steps: int) -> dict[str, np.ndarray]:
        """The critic's `values` and `next_values`, if there is a critic.

        `observations` has `steps + 1` rows. Where an episode ended, the next row holds the new episode's first
        observation, and the true successor is in `finals`.
        """
        return {}

    def _draw(self, draw: Draw, width: int, shaped: Shape = np.asarray) -> None:
        start = self._drawn
        stop = min(self._drawn + _NOISE_BLOCK, self._capacity)
        block = self._noises.block(draw, stop - start, width, shaped)
        self._drawn = stop
        if stop - start == self._capacity:
            self.noise = block
            return
        if not start:
            self.noise = np.empty((self._capacity, len(self._noises), width))
        self.noise[start:stop] = block


class RandomActor(Actor):
    """Samples the action space, or its legal actions, uniformly. `Random` and a pool without a policy run it."""

    _noises: EnvNoises

    def act(self, observations: list[np.ndarray], t: int) -> list[np.ndarray]:
        space = self._flat_space.space
        if self.masks is not None:
            return [self._legal_actions(self.masks[t], t)]
        if type(space) is spaces.Discrete or (type(space) is spaces.Box and _has_finite_width(space)):
            if t == self._drawn:
                self._fill_block(space)
            return [self.actions[0][t].copy()]
        for env, noise in enumerate(self._noises):
            if noise.space is None:
                noise.space = copy.deepcopy(space)
                noise.space.seed(int(noise.rng.integers(2**31)))
            for record, part in zip(self.actions, self._flat_space.fit(noise.space.sample(), "a sampled action")):
                record[t, env] = part
        return [copy.deepcopy(record[t]) for record in self.actions]

    def _legal_actions(self, masks: np.ndarray, t: int) -> np.ndarray:
        choices = self._choices
        spans = self._spans
        if t == self._drawn:
            self._draw(np.random.Generator.random, len(spans))
        picks = [pick_allowed(masks[:, span], self.noise[t, :, at : at + 1]) for at, span in enumerate(spans)]
        self.actions[0][t] = choices.actions(np.stack(picks, 1) if choices.shape else picks[0])
        return self.actions[0][t].copy()

    @cached_property
    def _choices(self) -> Choices:
        choices = Choices.of(self._flat_space.space)
        assert choices is not None
        return choices

    @cached_property
    def _spans(self) -> list[slice]:
        return self._choices.spans

    def _fill_block(self, space: spaces.Discrete | spaces.Box) -> None:
        start = self._drawn
        shape = self._flat_space.leaves[0].shape
        self._draw(np.random.Generator.random, math.prod(shape))
        uniform = self.noise[start : self._drawn].reshape(-1, len(self._noises), *shape)
        if isinstance(space, spaces.Discrete):
            self.actions[0][start : self._drawn] = np.floor(uniform * space.n) + space.start
        else:
            self.actions[0][start : self._drawn] = uniform * (space.high.astype(np.float64) - space.low) + space.low


def _has_finite_width(space: spaces.Box) -> bool:
    return space.dtype.kind == "f" and space.dtype.itemsize < 8 and space.is_bounded()
