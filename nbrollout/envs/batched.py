"""Adapts a natively batched simulator: a Gymnasium vector env, or something like one, such as EnvPool."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.core.spaces import FlatSpace
from nbrollout.envs import api_checks, factories, foreign
from nbrollout.envs.vector_infos import unbatch


class BatchedSimulator:
    """Builds the user's vector env of `count` envs, checks it, and finds out how it is seeded and autoreset."""

    def __init__(self, source: factories.Batched, count: int, seed: int) -> None:
        self.source = source
        self.count = count
        self.takes_seed = factories.takes(source.make, "seed", by_name=True) or _passes_keywords_on(source.make)
        env = source.make(count, seed=seed) if self.takes_seed else source.make(count)
        self.env = env
        size = getattr(env, "num_envs", None)
        if not size and hasattr(env, "__len__"):
            size = len(env)
        space = getattr(env, "single_observation_space", getattr(env, "observation_space", None))
        if not isinstance(space, gym.Space):
            advice = foreign.describe(env)
            if advice:
                raise TypeError(advice)
        if not factories.is_env(env) or size != count:
            found = f"{size} envs" if size else f"{env!r:.80}"
            raise TypeError(f"Batched's make({count}) must return a vector env of {count} envs, but it gave {found}.")
        self.observation_space = getattr(env, "single_observation_space", env.observation_space)
        self.action_space = getattr(env, "single_action_space", env.action_space)
        mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode", gym.vector.AutoresetMode.NEXT_STEP)
        self.mode = gym.vector.AutoresetMode(mode)
        layers = [env]
        while isinstance(layers[-1], gym.vector.VectorWrapper):
            layers.append(layers[-1].env)
        self.ignores_seeds = is_envpool(layers[-1])
        """EnvPool takes its seed only when it is made."""
        if self.ignores_seeds and not self.takes_seed:
            # Without a seed of its own, every worker's simulator would start from the same states.
            seeded = _envpool_with_seed(layers[-1], seed)
            holder = layers[-2] if len(layers) > 1 else self
            holder.env = seeded
            self.takes_seed = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        return api_checks.reset_with_seed(self.env, None if self.ignores_seeds else seed, options)

    def close(self) -> None:
        self.env.close()


def is_envpool(env: object) -> bool:
    return any(cls.__module__.startswith("envpool.") for cls in type(env).__mro__)


def _envpool_with_seed(env: Any, seed: int) -> Any:
    """A new EnvPool with the settings of `env`, which is closed."""
    spec = type(env.spec)(env.spec.config._replace(seed=seed))
    seeded = type(env)(spec)
    vars(seeded).update({name: value for name, value in vars(env).items() if "render" in name})
    env.close()
    return seeded


def _passes_keywords_on(make: Callable[..., object]) -> bool:
    """Whether `make` takes the seed through `**kwargs`. `gym.make_vec` doesn't count: it would hand it to the env."""
    return factories.takes(make, "seed") and getattr(make, "func", make) is not gym.make_vec


class SingleEnvAdapter:
    """Makes a simulator of one env look like an ordinary env. It is never stepped past the end of an episode."""

    def __init__(self, simulator: BatchedSimulator) -> None:
        self.simulator = simulator
        self.render_mode = getattr(simulator.env, "render_mode", None)
        self.metadata = getattr(simulator.env, "metadata", {})
        self.observation_space = simulator.observation_space
        self.action_space = simulator.action_space
        self._observations = FlatSpace(simulator.observation_space)
        self._actions = FlatSpace(simulator.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observations, info = self.simulator.reset(seed=seed, options=options)
        return self._first(observations), unbatch(info, 0, 1)

    def step(self, action: Any) -> tuple[Any, ...]:
        parts = self._actions.fit(action, "The action")
        actions = self._actions.nest([np.asarray(part)[None] for part in parts])
        observations, rewards, terminated, truncated, info = self.simulator.env.step(actions)
        observation = info["final_obs"][0] if "final_obs" in info else self._first(observations)
        return observation, rewards[0], terminated[0], truncated[0], unbatch(info or {}, 0, 1)

    def render(self) -> Any:
        return self.simulator.env.render()[0]

    def close(self) -> None:
        self.simulator.close()

    def _first(self, observations: Any) -> Any:
        return self._observations.nest([part[0] for part in self._observations.fit(observations, "Observations", (1,))])


def sub_envs(env: Any) -> list[Any]:
    """For each env that `env` stands for, the object that has its attributes. A native simulator's envs share one."""
    simulator = env.simulator if isinstance(env, SingleEnvAdapter) else env
    if not isinstance(simulator, BatchedSimulator):
        return [env]
    inner = getattr(simulator.env, "unwrapped", None)
    return list(inner.envs) if isinstance(inner, gym.vector.SyncVectorEnv) else [simulator.env] * simulator.count
