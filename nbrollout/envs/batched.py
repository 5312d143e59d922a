"""Adapts a natively batched simulator in a worker: a Gymnasium vector env, or something like one, such as EnvPool."""

from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.envs import api_checks, factories, foreign
from nbrollout.envs.vector_infos import unbatch
from nbrollout.spaces import FlatSpace


class BatchedSimulator:
    """Builds the user's vector env of `count` envs, checks it, and finds out how it is seeded and autoreset."""

    def __init__(self, source: factories.Batched, count: int, seed: int) -> None:
        self.source, self.count = source, count
        self.takes_seed = factories.takes(source.make, "seed", by_name=True) or _passes_keywords_on(source.make)
        self.env = env = source.make(count, seed=seed) if self.takes_seed else source.make(count)
        size = getattr(env, "num_envs", None) or (len(env) if hasattr(env, "__len__") else None)
        space = getattr(env, "single_observation_space", getattr(env, "observation_space", None))
        if not isinstance(space, gym.Space) and (advice := foreign.describe(env)):
            raise TypeError(advice)
        if not factories.is_env(env) or size != count:
            found = f"{size} envs" if size else f"{env!r:.80}"
            raise TypeError(f"Batched's make({count}) must return a vector env of {count} envs, but it gave {found}.")
        self.observation_space = getattr(env, "single_observation_space", env.observation_space)
        self.action_space = getattr(env, "single_action_space", env.action_space)
        mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode", gym.vector.AutoresetMode.NEXT_STEP)
        self.mode = gym.vector.AutoresetMode(mode)
        self.ignores_seeds = any(cls.__module__.startswith("envpool.") for cls in type(env).__mro__)
        """EnvPool takes its seed only when it is made."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return api_checks.reset_with_seed(self.env, None if self.ignores_seeds else seed, options)

    def close(self) -> None:
        self.env.close()


def _passes_keywords_on(make: Any) -> bool:
    """Whether `make` takes the seed through `**kwargs`. `gym.make_vec` doesn't count: it would hand it to the env."""
    return factories.takes(make, "seed") and getattr(make, "func", make) is not gym.make_vec


class SingleEnvAdapter:
    """Makes a simulator of one env look like an ordinary env. It is never stepped past the end of an episode."""

    def __init__(self, simulator: BatchedSimulator) -> None:
        self.simulator = simulator
        self.render_mode = getattr(simulator.env, "render_mode", None)
        self.metadata = getattr(simulator.env, "metadata", {})
        self._observations, self._actions = FlatSpace(simulator.observation_space), FlatSpace(simulator.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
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
