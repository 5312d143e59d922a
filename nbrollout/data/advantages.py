"""Generalised advantage estimation."""

from typing import Any

import numpy as np

from nbrollout import validation


def gae(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    gamma: float = 0.99,
    lam: float = 0.95,
    *,
    first: Any = None,
) -> np.ndarray:
    """Advantages, shaped `[steps, num_envs]` like every argument. Adding `values` gives the critic's targets.

    A step bootstraps from `next_values` unless it is `terminated`, and the trace is cut at either flag. Pass
    `first=batch.first` to cut it also at gaps, such as a `Batched` simulator may leave.

        nbr.gae(batch.rewards, batch.extras["values"], batch.extras["next_values"], batch.terminated, batch.truncated)
    """
    gamma, lam = validation.number("gamma", gamma, least=0, most=1), validation.number("lam", lam, least=0, most=1)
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
    goes_on = ~(terminated.astype(bool) | truncated.astype(bool))[:-1] & ~first.astype(bool)[1:]
    for t in reversed(range(len(goes_on))):
        advantages[t] += gamma * lam * np.where(goes_on[t], advantages[t + 1], 0.0)
    return advantages.astype(np.result_type(values.dtype, np.float32))


gae.__module__ = "nbrollout"
