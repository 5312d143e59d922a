"""Walks an env's layers, which are its wrappers and the envs inside those, and says which forget at a reset."""

import functools
from collections.abc import Iterator
from typing import Any

_SELF_RESETTING = (
    "gymnasium.envs.",
    "gymnasium.wrappers.",
    "gymnasium.vector.sync_vector_env.",
    "ale_py.",
    "pettingzoo.",
    "mpe2.",
    "stable_baselines3.common.monitor.",
    "nbrollout.envs.",
)
"""The modules of envs and wrappers whose play after a seeded reset is known not to depend on earlier episodes."""
_EXCEPTIONS = ("MaxAndSkipObservation", "TurnBased", "Team")
"""The classes in those modules that may remember all the same.

`MaxAndSkipObservation` can show a frame of an earlier episode, if a later one ends in the middle of a skip.
`TurnBased` and `Team` have opponents, which may be the user's own and remember earlier games.
"""
_INNER_FIELDS = ("env", "envs", "aec_env", "simulator", "team")
"""The attributes in which wrappers and vector envs hold the envs inside them."""
GYMNASIUMS_OWN = ("_np_random", "_np_random_seed", "_cached_spec")
"""Fields that a seeded reset sets, or that are filled when they are first read."""


def resets_itself(env: object) -> bool:
    """Whether the env and all its wrappers are known to forget everything at a seeded reset."""
    return is_known(env) and all(map(resets_itself, inner_layers(env)))


def is_known(layer: object) -> bool:
    """Whether this one layer, apart from those inside it, is known to forget everything at a seeded reset."""
    cls: type = type(layer)
    if not _is_known_class(cls):
        return False
    function = getattr(layer, "__dict__", {}).get("func")  # A wrapper such as TransformReward runs the user's code.
    return function is None or str(getattr(function, "__module__", "")).startswith("gymnasium.")


@functools.lru_cache(1024)
def _is_known_class(cls: type) -> bool:
    is_layer = hasattr(cls, "step") or hasattr(cls, "close")
    return is_layer and is_from(cls, _SELF_RESETTING) and cls.__name__ not in _EXCEPTIONS


def is_from(cls: type, modules: tuple[str, ...]) -> bool:
    return f"{cls.__module__}.".startswith(modules)


def inner_layers(layer: object) -> Iterator[Any]:
    fields = getattr(layer, "__dict__", {})
    for name in _INNER_FIELDS:
        inner = fields.get(name)
        if isinstance(inner, list):
            yield from inner
        elif inner is not None:
            yield inner


def unknown_layers(env: object) -> list[dict[str, Any]]:
    """The attributes of each of the env's layers that may remember earlier episodes."""
    layers = [env]
    for layer in layers:
        layers += [inner for inner in inner_layers(layer) if not any(inner is each for each in layers)]
    return [vars(layer) for layer in layers if hasattr(layer, "__dict__") and not is_known(layer)]
