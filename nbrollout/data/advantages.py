"""Generalised advantage estimation (GAE)."""

import sys

import numpy as np
from numpy.typing import ArrayLike

from nbrollout.core import validation


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: float = 0.99,
    lam: float = 0.95,
    *,
    first: ArrayLike | None = None,
) -> np.ndarray:
    """Computes generalised advantage estimates (Schulman et al., 2016). Every array is `[steps, num_envs]`.

    Args:
        rewards: `batch.rewards`.
        values: The critic's value of each observation, `batch.extras["values"]`.
        next_values: Its value of each successor, `batch.extras["next_values"]`.
        terminated: `batch.terminated`. Such a step has no future, so its `next_values` counts as zero.
        truncated: `batch.truncated`. Such a step uses its `next_values`, but not the steps that follow.
        gamma: The discount.
        lam: From 0, for one-step TD errors, to 1, for whole returns less `values`.
        first: `batch.first`. Pass it if episodes can be broken off without either flag, as a `Batched` env's can.

    Returns:
        The advantages, `[steps, num_envs]`. Adding `values` gives the critic's targets.

    Raises:
        TypeError: An argument is not an array of numbers.
        ValueError: The shapes differ, or `gamma` or `lam` is not between 0 and 1.

    Example:
        >>> zeros = [[0.0], [0.0]]
        >>> nbr.gae([[1.0], [1.0]], zeros, zeros, [[False], [True]], [[False], [False]], gamma=0.5, lam=1).tolist()
        [[1.5], [1.0]]
    """
    gamma = validation.number("gamma", gamma, least=0, most=1)
    lam = validation.number("lam", lam, least=0, most=1)
    given = {
        "rewards": rewards,
        "values": values,
        "next_values": next_values,
        "terminated": terminated,
        "truncated": truncated,
        "first": np.zeros(np.shape(rewards), bool) if first is None else first,
    }
    arrays = {name: np.asarray(each) for name, each in given.items()}
    shape = arrays["rewards"].shape
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise TypeError(f"{name} must be an array of numbers, [steps, num_envs]; not {given[name]!r:.80}.")
        if array.shape != shape:
            raise ValueError(
                f"{name} has shape {array.shape}, but rewards has shape {shape}. All must be [steps, num_envs]; "
                "a critic's own output has one more axis, which [..., 0] drops."
            )
    rewards, values, next_values, terminated, truncated, first = arrays.values()
    advantages = rewards + gamma * np.where(terminated, 0.0, next_values.astype(np.float64)) - values
    has_ended = terminated.astype(bool) | truncated.astype(bool)
    goes_on = ~has_ended[:-1] & ~first.astype(bool)[1:]
    # Each row holds the sum over `span` steps, and `goes_on` says whether its episode is longer. A pass doubles that.
    span = 1
    while span < len(advantages) and gamma * lam:
        factor = max((gamma * lam) ** span, sys.float_info.min)  # Zero would turn an infinite reward into NaN.
        advantages[:-span] += factor * np.where(goes_on, advantages[span:], 0.0)
        goes_on = goes_on[:-span] & goes_on[span:]
        span *= 2
    return advantages.astype(np.result_type(values.dtype, np.float32))
