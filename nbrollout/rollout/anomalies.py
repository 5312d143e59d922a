"""Finds rewards and observations that can't be right, in whole arrays, in the notebook or in a worker."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.spaces import FlatSpace, all_finite


def in_rewards(rewards: np.ndarray, envs: Sequence[int]) -> dict[str, str]:
    """A warning, keyed by its topic, if any of the `[steps, envs]` rewards is not finite. `envs` names the columns."""
    if all_finite(rewards):
        return {}
    at = tuple(np.argwhere(~np.isfinite(rewards))[0])
    value = "NaN" if np.isnan(rewards[at]) else rewards[at]
    return {
        "rewards": f"env {envs[at[1]]} gave the reward {value}, which spoils every return and loss that includes it. "
        "Make its step() return a finite number."
    }


def in_observations(flat_space: FlatSpace, parts: Sequence[np.ndarray], envs: Any) -> dict[str, str]:
    """A warning if a discrete observation is outside its space. Boxes aren't checked, since real envs exceed them."""
    for leaf, part in zip(flat_space.leaves, parts):
        if leaf.is_discrete and (outside := leaf.outside(part)).any():
            at = tuple(np.argwhere(outside)[0])
            return {
                "observations": f"env {envs[at[1]]} gave {part[at]} in {leaf.name('its observation')}, which is "
                f"outside {leaf.space}. A network can't tell such a value apart, or fails on it. Change the value, or "
                "widen observation_space."
            }
    return {}


def in_actions(observations: Any, actions: Any, flat_space: FlatSpace, alive: np.ndarray) -> dict[str, str]:
    """A warning if the observations have an "action_mask" that forbade one of these `[steps, envs]` actions."""
    if not (isinstance(observations, dict) and isinstance(space := flat_space.space, spaces.Discrete)):
        return {}
    masks: Any = observations.get("action_mask")
    if not isinstance(masks, np.ndarray) or masks.shape[2:] != (space.n,):
        return {}
    if np.take_along_axis(masks, (actions - space.start)[..., None], 2)[alive].all():
        return {}
    return {
        "actions": "The policy took an action that the observation's action_mask forbids. To keep to legal actions, "
        'give the head mask="action_mask", or use nbr.Random(mask="action_mask").'
    }
