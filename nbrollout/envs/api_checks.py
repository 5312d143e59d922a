"""Checks that envs keep to Gymnasium's interface, and explains what to change if they don't."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.envs import foreign

_OLD_STEP = (
    "step() returned four values, as in the old Gym interface. Gymnasium's has five: "
    "return observation, reward, terminated, truncated, info."
)
_OLD_RESET = (
    "reset() follows the old Gym interface. Gymnasium's is `def reset(self, *, seed=None, options=None)`: "
    "call super().reset(seed=seed) in it, and return observation, info, where info is a dict such as {}."
)


def spaces_of(env: Any) -> tuple[gym.Space, gym.Space]:
    """The env's observation space and action space."""
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if not isinstance(space, gym.Space):
            raise TypeError(
                foreign.describe(env)
                or f"{type(env).__name__}.{name} is {space!r:.80}. Set it to one of `gymnasium.spaces`, in __init__."
            )
    return env.observation_space, env.action_space


def first_different(spaces: Sequence[gym.Space]) -> int | None:
    """The index of the first space that differs from the first, or None if all are equal."""
    return next((index for index, space in enumerate(spaces) if not _are_equal(spaces[0], space)), None)


def _are_equal(one: gym.Space, other: gym.Space) -> bool:
    # A custom space without `__eq__` differs even from its own copy, so it gets the benefit of the doubt.
    if type(one).__eq__ is object.__eq__:
        return True
    # `Box.__eq__` compares within a tolerance, which takes milliseconds for an image. Exact equality is much quicker.
    if type(one) is gym.spaces.Box and type(other) is gym.spaces.Box:
        has_same_dtype = one.dtype == other.dtype
        if has_same_dtype and np.array_equal(one.low, other.low) and np.array_equal(one.high, other.high):
            return True
    return one == other


def reset(env: Any, **options: Any) -> tuple[Any, Any]:
    """Calls `env.reset`, and explains the failure if the env follows the old Gym interface."""
    try:
        result = env.reset(**options)
    except (TypeError, ValueError) as error:
        text = str(error)
        if "reset() got an unexpected keyword" in text or ("(expected 2" in text and _is_from_wrapper(error)):
            raise TypeError(_OLD_RESET) from error
        raise
    if not (isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[1], (dict, Mapping))):
        raise TypeError(_OLD_RESET)
    return result[0], result[1]


def reset_with_seed(env: Any, seed: int | None, options: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
    """Passes `seed` and `options` only if they are given, since not every env's `reset` takes them."""
    if options is not None:
        return reset(env, seed=seed, options=options)
    return reset(env) if seed is None else reset(env, seed=seed)


def explained(error: BaseException) -> BaseException:
    """Replaces an error from calling `step` or unpacking its result by a clearer one, if its cause is a known one."""
    if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
        plainer = TypeError(_OLD_STEP)
    elif isinstance(error, TypeError) and "unpack non-iterable NoneType" in str(error) and _is_from_wrapper(error):
        plainer = TypeError(
            "step() returned None. End it with: return observation, reward, terminated, truncated, info"
        )
    else:
        return error
    return plainer.with_traceback(error.__traceback__)


def _is_from_wrapper(error: BaseException) -> bool:
    """Whether the error was raised in Gymnasium's code or ours, and so not by a line of the user's."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace is not None and trace.tb_frame.f_globals.get("__name__", "").startswith(("gymnasium.", "nbrollout."))


def as_reward(value: object) -> float:
    if isinstance(value, (float, np.number, int)):
        return float(value)
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TypeError(f"step() gave the reward {value!r:.80}. It must be one number.")
    return float(array.item())
