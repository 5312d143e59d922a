"""`compiled`: Gymnasium's classic envs as `CompiledEnv`s."""

import dataclasses
from typing import Any

import gymnasium as gym

from nbrollout.core import validation
from nbrollout.envs.compiled import classic_control, tabular
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.compiled.twin import GymnasiumTwin
from nbrollout.envs.factories import find_spec

_CLASSES: dict[str, type[GymnasiumTwin]] = {
    "classic_control.cartpole:CartPoleEnv": classic_control.CompiledCartPole,
    "classic_control.pendulum:PendulumEnv": classic_control.CompiledPendulum,
    "classic_control.acrobot:AcrobotEnv": classic_control.CompiledAcrobot,
    "classic_control.mountain_car:MountainCarEnv": classic_control.CompiledMountainCar,
    "classic_control.continuous_mountain_car:Continuous_MountainCarEnv": classic_control.CompiledContinuousMountainCar,
    "toy_text.frozen_lake:FrozenLakeEnv": tabular.CompiledTable,
    "toy_text.cliffwalking:CliffWalkingEnv": tabular.CompiledTable,
    "toy_text.taxi:TaxiEnv": tabular.CompiledTaxi,
}


def compiled(id: str, **kwargs: Any) -> CompiledEnv:
    """Makes a version of one of Gymnasium's envs that a pool compiles, and that gives the same data.

    Args:
        id: That of CartPole, Pendulum, Acrobot, either MountainCar, FrozenLake, CliffWalking or Taxi.
        **kwargs: As for `gym.make`, such as `max_episode_steps`, `render_mode` or `is_slippery`.

    Returns:
        A `CompiledEnv`, to use as a pool's `env` or as any Gymnasium env.

    Raises:
        TypeError: `id` is not text, or the env has no such argument.
        ValueError: There is no compiled version of that env.

    Example:
        >>> with nbr.RolloutPool(nbr.compiled("CartPole-v1"), num_envs=256, num_workers=1) as pool:
        ...     pool.collect(1000).rewards.size
        256000
    """
    if not isinstance(id, str):
        raise TypeError(f'compiled takes an id such as "CartPole-v1", not {id!r:.80}.')
    spec = find_spec(id)
    cls = _CLASSES.get(str(spec.entry_point).removeprefix("gymnasium.envs."))
    if cls is None:
        known = [name for name, each in gym.registry.items() if str(each.entry_point).endswith(tuple(_CLASSES))]
        raise ValueError(
            f"There is no compiled version of {id}, only of {', '.join(known)}. Give the pool the id itself, or write "
            "a subclass of nbr.CompiledEnv."
        )
    limit = kwargs.pop("max_episode_steps", None)
    render_mode = kwargs.pop("render_mode", None)
    if limit is None:
        limit = spec.max_episode_steps
    elif limit == -1:  # As in `gym.make`, this means that there is no limit.
        limit = None
    else:
        limit = validation.count("max_episode_steps", limit)
    kwargs.pop("disable_env_checker", None)
    return cls(dataclasses.replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=limit), render_mode)
