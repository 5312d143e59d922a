"""Seeds TensorFlow's random operations in a worker that has a process to itself.

`tf.random.set_seed` would not do. Under it, every function that is traced counts its seeds from zero, so all envs
would draw the same numbers, and draw them again after each update. And each eager call would leave a kernel in a cache.
"""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_EAGER_SEEDS = 251
"""Eager operations take turns among this many seeds, which bounds the number of kernels that TensorFlow caches."""
_MAX_SEED = 2**31 - 1
"""TensorFlow takes seeds modulo this number."""
_Seeds = tuple[int | None, ...]
"""What `get_seed` returns: the global seed and the operation's own."""

_original: Callable[[int | None], _Seeds] | None = None
"""TensorFlow's own `get_seed`, once ours has replaced it."""
_rng: np.random.Generator | None = None
_base = 0
_calls = itertools.count()


def seed(sequence: np.random.SeedSequence) -> None:
    """Seeds whatever is traced or run eagerly from now on, even if TensorFlow is imported only later."""
    global _rng, _base, _calls
    _rng = np.random.default_rng(sequence)
    _calls = itertools.count()
    _base = int(_rng.integers(1, _MAX_SEED))
    install()


def install() -> None:
    """Replaces TensorFlow's `get_seed` with ours. Call it whenever TensorFlow may just have been imported."""
    global _original
    module: Any = sys.modules.get("tensorflow.python.framework.random_seed")
    if module and _original is None and _rng is not None and hasattr(module, "get_seed"):
        _original = module.get_seed
        module.get_seed = _get_seed


def _get_seed(op_seed: int | None) -> _Seeds:
    import tensorflow as tf

    assert _original is not None and _rng is not None  # `install` puts this function in place only after both are set.
    if _original(None) != (None, None):  # The user's own code has set a seed in this worker.
        return _original(op_seed)
    if tf.executing_eagerly():
        if op_seed is not None:
            return _base, int(op_seed) % _MAX_SEED
        # TensorFlow caches a kernel for each seed, and a kernel that is used again continues its stream of numbers.
        # So taking turns among a few seeds repeats no number.
        return _base, next(_calls) % _EAGER_SEEDS + 1
    return tuple(_rng.integers(1, _MAX_SEED, 2).tolist())
