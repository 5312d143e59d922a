"""Checks the vector envs' arguments and spaces, and raises the same types as Gymnasium does."""

import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from nbrollout.core import validation
from nbrollout.envs.api_checks import first_different
from nbrollout.envs.group import EnvDescription

# A larger number of envs is taken for a mistake, and is refused before anything is built.
MAX_ENVS = 100_000


def env_list(env_fns: object) -> list[Any]:
    if isinstance(env_fns, str) or not isinstance(env_fns, Iterable):
        raise TypeError(
            f"env_fns must be a list with one function per env, such as [make] * 8, not {env_fns!r:.80}. "
            "For an id, use nbr.make_vec(id, num_envs)."
        )
    envs = list(env_fns)
    validation.count("len(env_fns)", len(envs), most=MAX_ENVS)
    return envs


def check_start_method(name: str, value: object) -> None:
    if value is not None:
        validation.choice(name, value, ("fork", "forkserver", "spawn"))


def concurrency(value: object) -> int | None:
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= 1):
        raise ValueError(f"`max_concurrency` must be a positive integer or None, not {value!r}.")
    return None if value is None else int(value)


def check_observation_mode(mode: object) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(each, gym.Space) for each in mode):
            raise TypeError(f"As a pair, observation_mode must be the batch's space and one env's, not {mode!r:.80}.")
    elif not isinstance(mode, str) or mode not in ("same", "different"):
        raise ValueError(f"Invalid `observation_mode`: pass 'same', 'different' or a pair of spaces, not {mode!r:.80}.")


def observation_spaces(
    envs: Sequence[EnvDescription], mode: str | tuple[gym.Space, gym.Space]
) -> tuple[gym.Space, gym.Space]:
    """The observation space of the batch and that of one env, according to `observation_mode`."""
    spaces = [env.observation_space for env in envs]
    if mode == "same":
        index = first_different(spaces)
        if index is not None:
            raise RuntimeError(
                f"With observation_mode='same' all observation spaces must be equal, but env 0 has {spaces[0]} and "
                f"env {index} has {spaces[index]}. If this is intentional, use `observation_mode='different'` instead."
            )
        return batch_space(spaces[0], len(envs)), spaces[0]
    if isinstance(mode, tuple):
        check_same_shapes(envs, mode[1])
        return mode
    check_same_shapes(envs, spaces[0])
    return batch_differing_spaces(spaces), spaces[0]


def check_same_shapes(envs: Sequence[EnvDescription], single: gym.Space) -> None:
    for index, env in enumerate(envs):
        own = env.observation_space
        try:
            fits = own is single or is_space_dtype_shape_equiv(single, own)
        except NotImplementedError:  # Gymnasium can't compare spaces of a class that the user wrote.
            fits = type(own) is type(single)
        if not fits:
            raise RuntimeError(
                f"The observation spaces do not share a common shape and dtype: env {index} has {own}, not {single}."
            )


def action_space(envs: Sequence[EnvDescription]) -> gym.Space:
    spaces = [env.action_space for env in envs]
    index = first_different(spaces)
    if index is not None:
        raise RuntimeError(f"All action spaces must be equal. Env 0 has {spaces[0]}; env {index} has {spaces[index]}.")
    return spaces[0]


def one_seed(seed: object) -> int | None:
    return None if seed is None else validation.count("seed", seed, least=0)


def seeds(seed: object, count: int) -> list[int | None]:
    """A seed for each env, from None, from one number to count up from, or from a sequence."""
    if isinstance(seed, np.ndarray):
        seed = seed.tolist()
    if isinstance(seed, str) or not isinstance(seed, Iterable):
        first = one_seed(seed)
        return [None if first is None else first + index for index in range(count)]
    each = [one_seed(own) for own in seed]
    if len(each) != count:
        raise ValueError(f"If seeds are passed as a list the length must match num_envs={count}, not {len(each)}.")
    return each


def masked(mask: object, count: int) -> list[int]:
    """The indices of the envs that a `reset_mask` selects."""
    name = "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (count,):
        raise ValueError(f"{name} must have shape `({count},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise ValueError(f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}")
    return np.flatnonzero(mask).tolist()


def indices(asked: int | Iterable[int] | None, count: int) -> list[int]:
    """Stable-Baselines3's `indices` argument as a list of indices that are not negative."""
    if asked is None:
        return list(range(count))
    each = [operator.index(index) for index in (asked if isinstance(asked, Iterable) else [asked])]
    for index in each:
        if not -count <= index < count:
            raise IndexError(f"There is no env {index}: the indices run from 0 to {count - 1}.")
    return [index % count for index in each]
