"""Recognises the envs of PettingZoo and the old Gym, in the notebook or in a worker, and says how to use them."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import gymnasium

_SHIMMY = (
    "Install shimmy, and pass a factory that converts it: "
    "lambda: shimmy.GymV26CompatibilityV0(env=gym.make({}, disable_env_checker=True)). "
    "Use GymV21CompatibilityV0 if its step() returns four values."
)
_OWN_CLASS = "If the class is your own, `import gymnasium as gym` in place of `import gym`."
_HOW_TO_USE = {
    "TurnBased": "a PettingZoo turn-based (AEC) game. Use nbr.TurnBased(make), in which the learner has one seat",
    "MultiAgent": "a PettingZoo parallel env. Give a RolloutPool nbr.MultiAgent(make), whose agents share the policy",
}
_MAKE = "`make` is the function that returns the game."


def describe(env: Any) -> str | None:
    """Says what an unusable env is and what to do about it, or returns None if we don't know its library."""
    if isinstance(env, ModuleType):
        text = "is a PettingZoo module. Use nbr.TurnBased(module.env), or nbr.MultiAgent(module.parallel_env)."
        return f"{env.__name__} {text}" if hasattr(env, "raw_env") or "pettingzoo." in env.__name__ else None
    name = type(env).__name__
    if wrapper := _wrapper_for(env):
        return f"{name} is {_HOW_TO_USE[wrapper]}; {_MAKE}"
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


def game_factory(make: Any, wrapper: str) -> Any:
    """Checks the argument of `TurnBased` or `MultiAgent`, as far as can be done without calling it."""
    example = "tictactoe_v3.env" if wrapper == "TurnBased" else "simple_spread_v4.parallel_env"
    if hasattr(type(make), "step"):
        check_game(make, wrapper)
    if not callable(make):
        advice = " An ordinary env goes to the pool as it is." * isinstance(make, str)
        raise TypeError(
            f"{wrapper} takes a function that returns the game, such as {example}; not {make!r:.80}.{advice}"
        )
    return make


def check_game(env: Any, wrapper: str) -> Any:
    """Returns `env` if it is the kind of game that `TurnBased` or `MultiAgent` takes."""
    if (right := _wrapper_for(env)) == wrapper:
        if not getattr(env, "possible_agents", None):
            raise TypeError(f"{wrapper} needs a game that lists all of its agents in `possible_agents`.")
        return env
    name = type(env).__name__
    if right:
        raise TypeError(f"{wrapper} can't take {name}, which is {_HOW_TO_USE[right]}.")
    if isinstance(env, gymnasium.Env):
        raise TypeError(
            f"{wrapper} takes a PettingZoo game, and {name} is a Gymnasium env. Give that to the RolloutPool itself."
        )
    raise TypeError(f"{wrapper} takes a function that returns a PettingZoo game, and this one gave {env!r:.80}.")


def game_name(make: Any) -> str:
    """A short name, such as "tictactoe". The functions of PettingZoo's games are all called `env` or `parallel_env`."""
    function = getattr(make, "func", make)
    name = getattr(function, "__name__", "game").strip("<>")
    return str(function.__module__).rpartition(".")[2] if name in ("env", "raw_env") else name


def common_spaces(game: Any, agents: Sequence[Any], purpose: str) -> tuple[Any, Any]:
    """The observation space and action space that these agents all have."""
    for kind in ("observation", "action"):
        first, *others = map(getattr(game, f"{kind}_space"), agents)
        for agent, space in zip(agents[1:], others):
            if space != first:
                padding = "pad_observations_v0" if kind == "observation" else "pad_action_space_v0"
                seat = "; or fix the learner's seat=" * (_wrapper_for(game) == "TurnBased")
                raise ValueError(
                    f"Agents that {purpose} need the same {kind} space, but {agents[0]!r} has {first} and {agent!r} "
                    f"has {space}. Pad them with SuperSuit: lambda: supersuit.{padding}(make()){seat}."
                )
    return game.observation_space(agents[0]), game.action_space(agents[0])


def inner_game(env: Any) -> Any:
    """The game that a PettingZoo wrapper wraps, or None."""
    fields = getattr(env, "__dict__", {})
    return next((fields[name] for name in ("env", "aec_env") if _wrapper_for(fields.get(name))), None)


def _wrapper_for(env: Any) -> str | None:
    bases = _bases_from("pettingzoo", env)
    return "MultiAgent" if "ParallelEnv" in bases else "TurnBased" if "AECEnv" in bases else None


def _bases_from(package: str, value: Any) -> set[str]:
    return {
        each.__name__ for each in type(value).__mro__ if str(vars(each).get("__module__")).startswith(package + ".")
    }
