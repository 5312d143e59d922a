"""Recognises the envs of PettingZoo and of the old Gym, and says how to use them."""

import contextlib
import difflib
import importlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, Literal, NoReturn

import gymnasium

from nbrollout.errors import how_to_install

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
_MAKE = "`make` is the game's id, or a function that returns the game."
_KINDS: dict[str, Literal["aec", "parallel"]] = {"TurnBased": "aec", "MultiAgent": "parallel"}
"""What `pettingzoo.make` calls the kind of game that each wrapper takes."""
_EXAMPLES = {"TurnBased": "classic/tictactoe_v3", "MultiAgent": "mpe/simple_spread_v4"}


def describe(env: Any) -> str | None:
    """Says what an unusable env is and what to do about it, or returns None if we don't know its library."""
    if isinstance(env, ModuleType):
        text = "is a PettingZoo module. Use nbr.TurnBased(module.env), or nbr.MultiAgent(module.parallel_env)."
        return f"{env.__name__} {text}" if hasattr(env, "raw_env") or "pettingzoo." in env.__name__ else None
    name = type(env).__name__
    if wrapper := _wrapper_for(env):
        return f"{name} is {_HOW_TO_USE[wrapper]}; {_MAKE}"
    if "EnvSpec" in _bases_from("pettingzoo", env):
        return "This is the spec of a PettingZoo game. Use nbr.TurnBased(spec), or nbr.MultiAgent(spec)."
    bases = _bases_from("gym", env)
    if "EnvSpec" in bases:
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
    """Like `describe`, for an id that only PettingZoo or the old Gym has registered."""
    wrappers = [wrapper for wrapper in _KINDS if _game_spec(env_id, wrapper)]
    if wrappers:
        ways = " or ".join(f"nbr.{wrapper}({env_id!r})" for wrapper in wrappers)
        return f"{env_id!r} is a PettingZoo game. Use {ways}."
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", ())
    if env_id not in getattr(registry, "env_specs", registry):  # Before gym 0.24 the registry was not a dict.
        return None
    advice = _SHIMMY.format(repr(env_id))
    return f"{env_id!r} is registered with the old `gym` package, not with Gymnasium. {advice}"


def game_factory(make: Any, wrapper: str) -> Callable[..., Any]:
    """The function that makes the game, for the argument of `TurnBased` or `MultiAgent`. It doesn't call it."""
    if isinstance(make, str):
        make = _game_spec(make, wrapper) or _refuse_id(make, wrapper)
    if "EnvSpec" in _bases_from("pettingzoo", make):
        # The spec goes along in place of the id, because a worker's registry may lack that.
        return partial(sys.modules["pettingzoo"].make, _KINDS[wrapper], make)
    if hasattr(type(make), "step"):
        check_game(make, wrapper)
    if not callable(make):
        raise TypeError(
            f"{wrapper} takes an id such as {_EXAMPLES[wrapper]!r}, or a function that returns the game; "
            f"not {make!r:.80}."
        )
    return make


def _game_spec(game_id: str, wrapper: str) -> Any:
    """The spec that `pettingzoo.make` would use, or None. For the ids of mpe2, it imports that package itself."""
    try:
        import pettingzoo
        from pettingzoo.env_registry.exceptions import PettingZooRegistryError

        if game_id.startswith("mpe/"):
            importlib.import_module("mpe2")
    except ImportError:
        return None
    with contextlib.suppress(PettingZooRegistryError):
        return pettingzoo.spec(_KINDS[wrapper], game_id)
    return None


def _refuse_id(game_id: str, wrapper: str) -> NoReturn:
    if game_id in gymnasium.registry:
        raise TypeError(f"{wrapper} takes a PettingZoo game. {game_id!r} is an env, which goes to the pool as it is.")
    if advice := describe_id(game_id):
        raise TypeError(f"{wrapper} can't take this kind of game. {advice}")
    registry = getattr(sys.modules.get("pettingzoo"), f"{_KINDS[wrapper]}_registry", None)
    if registry is None or (game_id.startswith("mpe/") and "mpe2" not in sys.modules):
        raise ValueError(f"The id {game_id!r} needs packages that are missing or too old. {how_to_install('games')}")
    near = [repr(each) for each in difflib.get_close_matches(game_id, registry)]
    advice = f"Did you mean {' or '.join(near)}?" if near else "Import the package that registers it first."
    raise ValueError(f"No PettingZoo game is registered as {game_id!r}. {advice}")


def ready_game(env: Any, wrapper: str) -> Any:
    """Checks a game that was just made, and resets it if it can't tell its agents and spaces before that."""
    if _wrapper_for(env) == wrapper:
        try:
            for agent in env.possible_agents:
                env.observation_space(agent)
                env.action_space(agent)
        except Exception:  # If a reset doesn't help, the same error comes again when the spaces are next read.
            env.reset(seed=0)
    return check_game(env, wrapper)


def check_game(env: Any, wrapper: str) -> Any:
    """Returns `env` if it is the kind of game that `TurnBased` or `MultiAgent` takes."""
    right = _wrapper_for(env)
    if right == wrapper:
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


def game_name(make: object) -> str:
    """A short name, such as "tictactoe" or "classic/tictactoe-v3", or "" if only the game itself can tell it."""
    function = getattr(make, "func", make)
    name = getattr(function, "__name__", "")
    module = str(getattr(function, "__module__", ""))
    if name == "make" and module.startswith("pettingzoo."):
        # This is `partial(pettingzoo.make, kind, id)`, in which the id may be a spec, or be given by keyword.
        arguments: Sequence[object] = getattr(make, "args", ())
        given = arguments[1] if len(arguments) > 1 else getattr(make, "keywords", {}).get("id", "")
        return str(getattr(given, "id", given))
    if name in ("env", "raw_env") and module != "__main__":  # Each of PettingZoo's games has a module with these.
        return module.rpartition(".")[2]
    return name if isinstance(function, type) else ""


def own_name(game: object) -> str:
    """The name in a game's metadata, or else that of its class."""
    return str(getattr(game, "metadata", {}).get("name") or type(getattr(game, "unwrapped", game)).__name__)


def common_spaces(game: Any, agents: Sequence[Any], purpose: str) -> tuple[gymnasium.Space, gymnasium.Space]:
    """The observation space and action space that these agents all have."""
    for kind in ("observation", "action"):
        first, *others = map(getattr(game, f"{kind}_space"), agents)
        for agent, space in zip(agents[1:], others):
            if space != first:
                padding = "pad_observations_v0" if kind == "observation" else "pad_action_space_v0"
                seat = (
                    "; or fix the learner's seat="
                    if _wrapper_for(game) == "TurnBased"
                    else "; or name one team in agents="
                )
                raise ValueError(
                    f"Agents that {purpose} need the same {kind} space, but {agents[0]!r} has {first} and {agent!r} "
                    f"has {space}. Pad them with SuperSuit: lambda: supersuit.{padding}(make()){seat}."
                )
    return game.observation_space(agents[0]), game.action_space(agents[0])


def inner_game(env: object) -> Any:
    """The game that a PettingZoo wrapper wraps, or None."""
    fields = getattr(env, "__dict__", {})
    return next((fields[name] for name in ("env", "aec_env") if _wrapper_for(fields.get(name))), None)


def _wrapper_for(env: object) -> str | None:
    """The name of our class that takes this kind of PettingZoo game, or None if it isn't such a game."""
    bases = _bases_from("pettingzoo", env)
    if "ParallelEnv" in bases:
        return "MultiAgent"
    if "AECEnv" in bases:
        return "TurnBased"
    return None


def _bases_from(package: str, value: object) -> set[str]:
    """The names of those of the value's classes that come from this package, which need not be installed."""
    return {
        each.__name__ for each in type(value).__mro__ if str(vars(each).get("__module__")).startswith(package + ".")
    }
