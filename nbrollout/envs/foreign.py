"""Recognises the envs of PettingZoo and the old Gym, in the notebook or in a worker, and says how to use them."""

import sys
from types import ModuleType
from typing import Any

_SHIMMY = (
    "Install shimmy, and pass a factory that converts it: "
    "lambda: shimmy.GymV26CompatibilityV0(env=gym.make({}, disable_env_checker=True)). "
    "Use GymV21CompatibilityV0 if its step() returns four values."
)
_OWN_CLASS = "If the class is your own, `import gymnasium as gym` in place of `import gym`."
_PETTINGZOO = (
    "and envs here have one agent. Wrap it in a gymnasium.Env that plays one agent and moves the others itself (the "
    'manual has one under "From PettingZoo"); or play whole games in parallel with nbr.Executor.'
)


def describe(env: Any) -> str | None:
    """Says what an unusable env is and what to do about it, or returns None if we don't know its library."""
    if isinstance(env, ModuleType):
        return f"{env.__name__} is a PettingZoo module, {_PETTINGZOO}" if "pettingzoo." in env.__name__ else None
    name = type(env).__name__
    if bases := _bases_from("pettingzoo", env):
        style = "parallel" if "ParallelEnv" in bases else "turn-based (AEC)"
        return f"{name} is a PettingZoo {style} env for several agents, {_PETTINGZOO}"
    if "EnvSpec" in (bases := _bases_from("gym", env)):
        return describe_id(env.id)
    if "VectorEnv" in bases:
        advice = _SHIMMY.format("...")
        return f"{name} is a vector env of the old `gym` package, not of Gymnasium. Give single envs. {advice}"
    if bases:
        advice = _SHIMMY.format("...")
        return f"{name} is an env of the old `gym` package, not of Gymnasium. {advice} {_OWN_CLASS}"
    if any(_bases_from("gym", getattr(env, each, None)) for each in ("observation_space", "action_space")):
        return f"{name} has spaces of the old `gym` package. Take them from `gymnasium.spaces`."
    return None


def describe_id(env_id: str) -> str | None:
    """Like `describe`, for an id that only the old Gym has registered."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", ())
    if env_id not in getattr(registry, "env_specs", registry):  # Before gym 0.24 the registry was no dict.
        return None
    advice = _SHIMMY.format(repr(env_id))
    return f"{env_id!r} is registered with the old `gym` package, not with Gymnasium. {advice}"


def _bases_from(package: str, value: Any) -> set[str]:
    return {
        each.__name__ for each in type(value).__mro__ if str(vars(each).get("__module__")).startswith(package + ".")
    }
