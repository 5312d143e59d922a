"""Derives all seeds from the pool's seed, and manages a worker's global random generators.

A seed depends on its purpose and on the env or episode. Wherever possible it doesn't depend on the worker, so that
the data is the same for any number of workers.
"""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.core.task import Isolation
from nbrollout.serialization import RngRegistry

_ENV_SEEDS = 2**31
"""The seeds of envs are below this, because simulators written in C take a signed 32-bit seed."""
_NO_CHANGE = contextlib.nullcontext()

_GlobalState = tuple[Any, Any] | None
"""The states of NumPy's and `random`'s global generators. It is None in a thread, which leaves them alone."""


class SeedUse(IntEnum):
    """What a seed is for. Each use has a stream of its own. Changing these numbers would change seeded data."""

    RESET = 0
    NOISE = 1
    GLOBALS = 2
    CONSTRUCTOR = 3
    ENV_GENERATORS = 4
    POLICY_GENERATORS = 5
    EPISODES = 6
    UNSEEDED_CALL = 7
    TENSORFLOW = 8
    CALLS = 9
    OWN_GENERATORS = 10


def sequence(seed: int, use: SeedUse, *key: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(int(use), *key))


def first_seed(seed: int, use: SeedUse, *key: int) -> int:
    """The seed of env 0 or episode 0, from which `nth_seed` counts."""
    return int(sequence(seed, use, *key).generate_state(1)[0]) % _ENV_SEEDS


def nth_seed(first: int, index: int) -> int:
    """Counts up from the first seed, because hashing each index could give two envs or episodes the same seed."""
    return (first + index) % _ENV_SEEDS


def env_seed(seed: int, index: int, salt: int) -> int:
    return nth_seed(first_seed(seed, SeedUse.RESET, salt), index)


def seed_spaces(env: object, seed: int) -> None:
    """Seeds an env's spaces, in case it calls their `sample()`. A space would otherwise seed itself from the system."""
    inner = getattr(env, "unwrapped", env)
    for number, name in enumerate(("action_space", "observation_space"), 1):
        if (space := getattr(inner, name, None)) is not None:
            space.seed(seed + number * _ENV_SEEDS)


def seed_np_random(env: object, seed: int, last_seed: int | None) -> None:
    """Seeds `np_random`, in case the env's `reset` doesn't.

    An env whose last reset did seed it with `last_seed` is left alone, since making a generator takes time.
    """
    inner = getattr(env, "unwrapped", None)
    if isinstance(inner, gym.Env) and (last_seed is None or getattr(inner, "_np_random_seed", None) != last_seed):
        inner.np_random = np.random.default_rng(seed)


class GlobalRngs:
    """Seeds, saves and restores the global generators of NumPy, `random` and PyTorch for one worker.

    A worker process has them to itself. A thread shares them with the notebook, and leaves them alone. An inline
    worker swaps its own state in for each task, except for PyTorch's, which it seeds only in `restoring_with_torch`.
    """

    def __init__(self, isolation: Isolation) -> None:
        self._isolation = isolation
        self._worker_state: _GlobalState = None
        self._may_seed_torch = False

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """For an inline worker, swaps its own state in for the notebook's until the block ends."""
        return self._swapped() if self._isolation is Isolation.INLINE else _NO_CHANGE

    @contextlib.contextmanager
    def _swapped(self) -> Iterator[None]:
        with self.restoring():
            if self._worker_state is not None:
                self._restore(self._worker_state)
            try:
                yield
            finally:
                self._worker_state = self._save()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Puts NumPy's and `random`'s generators back as they were when the block ends."""
        saved = self._save()
        try:
            yield
        finally:
            self._restore(saved)

    @contextlib.contextmanager
    def restoring_with_torch(self) -> Iterator[None]:
        """Like `restoring`, and puts PyTorch's generator back too."""
        generator = self.torch_generator()
        could_seed_torch = self._may_seed_torch
        state = None if generator is None else generator.get_state()
        try:
            self._may_seed_torch = True
            with self.restoring():
                yield
        finally:
            self._may_seed_torch = could_seed_torch
            if generator is not None:
                generator.set_state(state)

    def torch_generator(self) -> Any:
        """PyTorch's global generator, or None in a thread or if nothing has imported PyTorch."""
        torch = None if self._isolation is Isolation.THREAD else sys.modules.get("torch")
        return getattr(torch, "default_generator", None)

    def seed(self, seed: np.random.SeedSequence) -> None:
        if self._isolation is not Isolation.THREAD:
            # Each library gets words of its own, so that they don't draw the same numbers.
            words = seed.generate_state(9)
            np.random.seed(words[:4])
            random.seed(words[4:8].tobytes())
            if self._isolation is Isolation.OWN_PROCESS and "torch" in sys.modules:
                sys.modules["torch"].manual_seed(int(words[8]))
            elif self._may_seed_torch:
                generator = self.torch_generator()
                if generator is not None:
                    generator.manual_seed(int(words[8]))

    def fingerprint(self, rngs: Sequence[RngRegistry] = ()) -> bytes:
        """Bytes that change whenever anything draws from the global generators or from `rngs`."""
        generator = self.torch_generator()
        torch_state = None if generator is None else generator.get_state().numpy().tobytes()
        return pickle.dumps([self._save(), torch_state, *[each.states() for each in rngs]])

    def _save(self) -> _GlobalState:
        return None if self._isolation is Isolation.THREAD else (np.random.get_state(legacy=False), random.getstate())

    def _restore(self, state: _GlobalState) -> None:
        if state is not None:
            np.random.set_state(state[0])
            random.setstate(state[1])
