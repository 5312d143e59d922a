"""Reads and assigns weights, whether they are NumPy arrays or the variables of any engine's library."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbrollout.engines.base import split_flat
from nbrollout.engines.registry import engine_of_variable


def is_variable(candidate: Any) -> bool:
    """Whether it is a library's variable, which is assigned to in place. A NumPy array doesn't count."""
    return engine_of_variable(candidate) is not None


def is_trainable(setting: Any) -> bool:
    """False for a variable that the user holds fixed. A plain value counts as trainable, as a learner replaces it."""
    return bool(getattr(setting, "trainable", getattr(setting, "requires_grad", True)))


def value_of(weight: Any) -> np.ndarray:
    """A copy of the numbers in a variable, an array or a plain value."""
    engine = engine_of_variable(weight)
    value = np.array(weight) if engine is None else engine.read(weight)
    # NumPy's files have no bfloat16, so that is widened.
    return value.astype(np.float32) if value.dtype.kind == "V" else value


def assign(weight: Any, value: np.ndarray) -> None:
    """Overwrites an array or a variable, which keeps its own type of number."""
    if (engine := engine_of_variable(weight)) is None:
        weight[...] = value
    else:
        engine.write(weight, value)


def flat_size(weights: Sequence[Any]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def read_flat(weights: Sequence[Any]) -> np.ndarray:
    if not weights:
        return np.zeros(0, np.float32)
    return np.concatenate([value_of(weight).ravel() for weight in weights])


def assign_flat(weights: Sequence[Any], vector: np.ndarray) -> None:
    """Cuts a flat vector up, and writes the parts into these arrays or variables."""
    for weight, part in zip(weights, split_flat(vector, [each.shape for each in weights])):
        assign(weight, part)
