"""Names envs for the dashboard's title, by their factories or by the envs that those have built."""

from collections.abc import Sequence

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from nbrollout.envs import foreign
from nbrollout.envs.multi_agent import MultiAgent, ParallelGame


def title(names: Sequence[str]) -> str:
    """Joins the first few different names. An empty name is that of an env which is not built yet."""
    known = list(dict.fromkeys(filter(None, names)))
    if not known:
        return "envs"
    if len(known) > 2:
        return ", ".join([*known[:2], "…"])
    return ", ".join(known)


def given_name(source: object) -> str:
    """The name of an id, a spec, an env, a class or a function.

    It is empty for a lambda, a partial, and a function made by another, whose name is typically `thunk` or `_init`.
    """
    if isinstance(source, str | EnvSpec):
        return source if isinstance(source, str) else source.id
    if isinstance(source, MultiAgent):
        return foreign.game_name(source.make)
    if isinstance(source, gym.Env):
        return name_of(source)
    if not isinstance(source, type) and "<" in str(getattr(source, "__qualname__", "")):
        return ""
    return str(getattr(source, "__name__", ""))


def name_of(env: object) -> str:
    """The id of an env or a batched simulator that was built, or else the name of its innermost class."""
    if isinstance(env, ParallelGame):
        return foreign.own_name(env.env)
    inner = getattr(env, "unwrapped", None)
    if inner is not None and hasattr(type(inner), "_render_to_arrays"):  # A `TurnBased` has its game's name.
        return str(inner.metadata["name"])
    if inner is None:
        inner = getattr(env, "env", env)  # A batched simulator holds its vector env here.
        inner = getattr(inner, "unwrapped", inner)
    env_id = getattr(getattr(inner, "spec", None), "id", None)
    return env_id if isinstance(env_id, str) else type(inner).__name__
