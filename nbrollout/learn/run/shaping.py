"""A learner's `rewards=`: the function that says what is learnt from, in place of the env's rewards."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbrollout.data.batch import Batch
from nbrollout.learn.parts.hindsight_buffer import HindsightBuffer
from nbrollout.learn.parts.replay_buffer import ReplayBuffer


def replace_rewards(function: Callable[[Batch], Any], batch: Batch) -> None:
    """The returns that a run reports were summed in the workers, so they stay the env's."""
    own = batch.rewards.copy()
    try:
        given = function(batch)
    except Exception as error:
        error.add_note("This happened in the function given as rewards=.")
        raise
    try:
        rewards = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        rewards = None
    if rewards is None or rewards.shape != own.shape:
        found = f"shape {rewards.shape}" if rewards is not None and rewards.ndim else f"{given!r:.80}"
        raise ValueError(
            f"The function given as rewards= must return an array like batch.rewards, of shape [steps, num_envs] = "
            f"{own.shape}; but it gave {found}."
        )
    rewards = np.where(batch.alive, rewards, own)
    if not np.isfinite(rewards).all():
        raise FloatingPointError(
            "The function given as rewards= gave NaN or infinity, so nothing was trained on this batch."
        )
    batch.rewards = rewards
    batch.extras["env_rewards"] = own


def check_buffer(function: Callable[[Batch], Any] | None, buffer: ReplayBuffer) -> None:
    if function is not None and isinstance(buffer, HindsightBuffer):
        raise ValueError(
            "rewards= can't be used with a HindsightBuffer, whose relabelled transitions would lack those rewards. "
            "Put the shaping in the env and in compute_reward."
        )
