"""Seeds TensorFlow's random operations in a worker that has a process to itself.

`tf.random.set_seed` would not do. Under it, every function that is traced counts its seeds from zero, so all envs
would draw the same numbers, and draw them again after each update. And each eager call would leave a kernel in a cache.
"""

import itertools
import sys
from typing import Any

import numpy as np

_EAGER_SEEDS = 251
_original: Any = None
_rng: Any = None
_base = 0
_calls = itertools.count()


def seed(sequence: np.random.SeedSequence) -> None:
    """Seeds whatever is traced or run eagerly from now on, even if TensorFlow is imported only later."""
    global _rng, _base, _calls
    _rng, _calls = np.random.default_rng(sequence), itertools.count()
    _base = int(_rng.integers(1, 2**31 - 1))
    install()


def install() -> None:
    """Replaces TensorFlow's `get_seed` with ours. Call it whenever TensorFlow may just have been imported."""
    global _original
    module: Any = sys.modules.get("tensorflow.python.framework.random_seed")
    if module and _original is None and _rng is not None and hasattr(module, "get_seed"):
        _original, module.get_seed = module.get_seed, _get_seed


def _get_seed(op_seed: int | None) -> tuple[Any, Any]:
    import tensorflow as tf

    if _original(None) != (None, None):  # The user's own code has set a seed in this worker.
        return _original(op_seed)
    if tf.executing_eagerly():
        # TensorFlow caches a kernel per seed, which continues its stream. So reusing a few seeds repeats no number.
        return _base, next(_calls) % _EAGER_SEEDS + 1 if op_seed is None else int(op_seed) % (2**31 - 1)
    return tuple(_rng.integers(1, 2**31 - 1, 2).tolist())
