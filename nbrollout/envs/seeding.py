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

import numpy as np

from nbrollout.serialization import RngRegistry
from nbrollout.task import Isolation

_ENV_SEEDS = 2**31  # Simulators written in C take a signed 32-bit seed.
_NO_CHANGE = contextlib.nullcontext()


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


def seed_spaces(env: Any, seed: int) -> None:
    """Seeds an env's spaces, in case it calls their `sample()`. A space would otherwise seed itself from the system."""
    inner = getattr(env, "unwrapped", env)
    for number, name in enumerate(("action_space", "observation_space"), 1):
        if (space := getattr(inner, name, None)) is not None:
            space.seed(seed + number * _ENV_SEEDS)


class GlobalRngs:
    """Seeds, saves and restores the global generators of NumPy, `random` and PyTorch for one worker.

    A worker process has them to itself. A thread shares them with the notebook, and leaves them alone. An inline
    worker swaps its own state in for each task, except for PyTorch's, which it seeds only in `restoring_with_torch`.
    """

    def __init__(self, isolation: Isolation) -> None:
        self._isolation = isolation
        self._worker_state: Any = None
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
        generator, could_seed_torch = self.torch_generator(), self._may_seed_torch
        state = generator and generator.get_state()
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
            words = seed.generate_state(9)
            np.random.seed(words[:4])
            random.seed(words[4:8].tobytes())
            if self._isolation is Isolation.OWN_PROCESS and "torch" in sys.modules:
                sys.modules["torch"].manual_seed(int(words[8]))
            elif self._may_seed_torch and (generator := self.torch_generator()) is not None:
                generator.manual_seed(int(words[8]))

    def fingerprint(self, rngs: Sequence[RngRegistry] = ()) -> bytes:
        """Bytes that change whenever anything draws from the global generators or from `rngs`."""
        generator = self.torch_generator()
        torch_state = generator and generator.get_state().numpy().tobytes()
        return pickle.dumps([self._save(), torch_state, *[each.states() for each in rngs]])

    def _save(self) -> Any:
        return None if self._isolation is Isolation.THREAD else (np.random.get_state(legacy=False), random.getstate())

    def _restore(self, state: Any) -> None:
        if state is not None:
            np.random.set_state(state[0])
            random.setstate(state[1])
