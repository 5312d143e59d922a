"""Finds what an env's Discrete actions mean, for a display to label them with."""

import enum
from typing import Any

import gymnasium as gym

from nbrollout.envs.group import wrapper_chain

# Gymnasium's own envs name their actions only in their documentation.
_GYMNASIUM = {
    "Acrobot": ("torque -1", "no torque", "torque +1"),
    "Blackjack": ("stick", "hit"),
    "CarRacing": ("do nothing", "steer right", "steer left", "gas", "brake"),
    "CartPole": ("push left", "push right"),
    "CliffWalking": ("up", "right", "down", "left"),
    "FrozenLake": ("left", "down", "right", "up"),
    "FrozenLake8x8": ("left", "down", "right", "up"),
    "LunarLander": ("do nothing", "left engine", "main engine", "right engine"),
    "MountainCar": ("push left", "do nothing", "push right"),
    "Taxi": ("south", "north", "east", "west", "pick up", "drop off"),
}


def action_names(env: Any) -> list[str] | None:
    """Returns a name for each action, or None if the env has none, or a wrapper may have changed their meanings."""
    space = env.action_space
    if not isinstance(space, gym.spaces.Discrete):
        return None
    for layer in wrapper_chain(env):
        names = _own_names(layer)
        if names is not None:
            return names if len(names) == space.n else None
        if isinstance(layer, gym.ActionWrapper) and not isinstance(layer, gym.wrappers.StickyAction):
            return None
    return None


def _own_names(layer: Any) -> list[str] | None:
    if hasattr(type(layer), "get_action_meanings"):
        return list(map(str, layer.get_action_meanings()))
    if isinstance(layer, gym.Wrapper):
        return None
    members = getattr(layer, "actions", None)
    if isinstance(members, enum.EnumType) and issubclass(members, enum.IntEnum):  # MiniGrid names them like this.
        return [member.name for member in sorted(members)]
    spec = getattr(layer, "spec", None)
    is_gymnasiums = str(getattr(spec, "entry_point", "")).startswith("gymnasium.envs.")
    if spec is not None and is_gymnasiums and spec.name in _GYMNASIUM:
        return list(_GYMNASIUM[spec.name])
    return None
