"""Finds, in a worker, wrappers that keep running statistics, which would differ between the copies of an env."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym

_GYMNASIUM_WRAPPERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


def find_wrappers(envs: Iterable[Any]) -> set[tuple[str, bool]]:
    """The class name of each such wrapper anywhere inside `envs`, with whether it scales rewards."""
    found: set[tuple[str, bool]] = set()
    waiting, seen = list(envs), set[int]()
    while waiting:
        if id(env := waiting.pop()) in seen:
            continue
        seen.add(id(env))
        with contextlib.suppress(Exception):  # Reading any attribute of the user's objects may raise.
            fields = dict(_fields(env))
            for value in fields.values():
                parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
                waiting += _leading_envs(parts)
            for name, value in fields.items():
                if name in _GYMNASIUM_WRAPPERS or any(cls.__name__ == "RunningMeanStd" for cls in type(value).__mro__):
                    is_for_rewards = "ret" in name or "rew" in name or isinstance(env, gym.RewardWrapper)
                    found.add((type(env).__name__, is_for_rewards))
            if isinstance(env, gym.vector.AsyncVectorEnv):  # Its envs are in processes of their own.
                names = [name for name in _GYMNASIUM_WRAPPERS if any(env.call("has_wrapper_attr", name))]
                found |= {(_GYMNASIUM_WRAPPERS[name], name == "return_rms") for name in names}
    return found


def _fields(env: Any) -> Iterator[tuple[str, Any]]:
    yield from getattr(env, "__dict__", {}).items()
    for name in getattr(type(env), "__slots__", ()):
        yield name, getattr(env, name, None)


def _leading_envs(values: Iterable[Any]) -> Iterator[Any]:
    """Yields values until one is not an env, so that a long list of data costs nothing."""
    for value in values:
        cls = type(value)
        if not (hasattr(cls, "step") or hasattr(cls, "reset") or hasattr(cls, "__getattr__")):
            return
        yield value
