"""Finds rewards and observations that can't be right. It looks at whole arrays, so that no step pays for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace, all_finite

UNKNOWN_STATE = "discrete observations"
"""The topic of a value outside a Discrete space, which has no row in a table and no one-hot form."""


def in_rewards(rewards: np.ndarray, envs: Sequence[int] | np.ndarray) -> dict[str, str]:
    """A warning, keyed by its topic, if any of the `[steps, envs]` rewards is not finite. `envs` names the columns."""
    if all_finite(rewards):
        return {}
    at = tuple(np.argwhere(~np.isfinite(rewards))[0])
    value = "NaN" if np.isnan(rewards[at]) else rewards[at]
    return {
        "rewards": f"env {envs[at[1]]} gave the reward {value}, which spoils every return and loss that includes it. "
        "Make its step() return a finite number."
    }


def in_observations(
    flat_space: FlatSpace, parts: Sequence[np.ndarray], envs: Sequence[int] | np.ndarray
) -> dict[str, str]:
    """A warning if a discrete observation is outside its space. Boxes aren't checked, since real envs exceed them."""
    for leaf, part in zip(flat_space.leaves, parts):
        if not leaf.is_discrete:
            continue
        outside = leaf.outside(part)
        if outside.any():
            at = tuple(np.argwhere(outside)[0])
            topic = UNKNOWN_STATE if isinstance(leaf.space, spaces.Discrete) else "observations"
            return {
                topic: f"env {envs[at[1]]} gave {part[at]} in {leaf.name('its observation')}, which is outside "
                f"{leaf.space}. Change the value, or widen observation_space."
            }
    return {}


def in_actions(observations: Any, actions: Any, flat_space: FlatSpace, alive: np.ndarray) -> dict[str, str]:
    """A warning if the observations have an "action_mask" that forbade one of these `[steps, envs]` actions."""
    space = flat_space.space
    if not (isinstance(observations, dict) and isinstance(space, spaces.Discrete)):
        return {}
    masks = observations.get("action_mask")
    if not isinstance(masks, np.ndarray) or masks.shape[2:] != (space.n,):
        return {}
    if np.take_along_axis(masks, (actions - space.start)[..., None], 2)[alive].all():
        return {}
    return {
        "actions": "The policy took an action that the observation's action_mask forbids. To keep to legal actions, "
        'give the head mask="action_mask", or use nbr.Random(mask="action_mask").'
    }
