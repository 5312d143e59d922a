"""Names envs for the dashboard's title: in the notebook by their factories, and in a worker by what was built."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


def title(names: Sequence[str]) -> str:
    """Joins the first few different names. An empty name is that of an env which is not built yet."""
    known = list(dict.fromkeys(filter(None, names)))
    return ", ".join(known[:2]) + (", …" if len(known) > 2 else "") or "envs"


def given_name(source: Any) -> str:
    """The name of an id, a spec, an env, a class or a function.

    It is empty for a lambda, a partial, and a function made by another, whose name is typically `thunk` or `_init`.
    """
    if isinstance(source, str | EnvSpec):
        return source if isinstance(source, str) else source.id
    if isinstance(source, gym.Env):
        return name_of(source)
    if not isinstance(source, type) and "<" in str(getattr(source, "__qualname__", "")):
        return ""
    return str(getattr(source, "__name__", ""))


def name_of(env: Any) -> str:
    """The id of an env or a batched simulator that was built, or else the name of its innermost class."""
    inner = getattr(env, "unwrapped", None)
    if inner is None:
        inner = getattr(env, "env", env)  # A batched simulator holds its vector env here.
        inner = getattr(inner, "unwrapped", inner)
    env_id = getattr(getattr(inner, "spec", None), "id", None)
    return env_id if isinstance(env_id, str) else type(inner).__name__
