"""A natively batched simulator: a Gymnasium vector env, or something that acts like one, such as EnvPool."""

from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.envs import api_checks, factories, foreign, infos
from nbrollout.rollout import loop
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.spaces import FlatSpace
from nbrollout.task import UserCodeError, WorkerStats


class BatchedSimulator:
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
        self.ignores_seeds = any(kind.__module__.startswith("envpool.") for kind in type(env).__mro__)
        """EnvPool takes its seed only when it is made."""

    def reset(self, *, seed: int | None = None) -> tuple[Any, Any]:
        return (
            api_checks.reset(self.env) if seed is None or self.ignores_seeds else api_checks.reset(self.env, seed=seed)
        )

    def close(self) -> None:
        self.env.close()


def _passes_keywords_on(make: Any) -> bool:
    """`**kwargs` in the user's own function asks for the seed. In `gym.make_vec`, it would go to the wrong place."""
    return factories.takes(make, "seed") and getattr(make, "func", make) is not gym.make_vec


class SingleEnvAdapter:
    """A simulator of one env, as an ordinary env. It is never stepped past the end of an episode."""

    def __init__(self, simulator: BatchedSimulator) -> None:
        self.simulator = simulator
        self._observations, self._actions = FlatSpace(simulator.observation_space), FlatSpace(simulator.action_space)

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        return self._first(self.simulator.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple[Any, ...]:
        parts = self._actions.fit(action, "The action")
        actions = self._actions.nest([np.asarray(part)[None] for part in parts])
        observations, rewards, terminated, truncated, info = self.simulator.env.step(actions)
        observation = info["final_obs"][0] if "final_obs" in info else self._first(observations)
        return observation, rewards[0], terminated[0], truncated[0], {}

    def render(self) -> Any:
        return self.simulator.env.render()[0]

    @property
    def render_mode(self) -> Any:
        return getattr(self.simulator.env, "render_mode", None)

    @property
    def metadata(self) -> Any:
        return getattr(self.simulator.env, "metadata", {})

    def close(self) -> None:
        self.simulator.close()

    def _first(self, observations: Any) -> Any:
        return self._observations.nest([part[0] for part in self._observations.fit(observations, "Observations", (1,))])


class BatchedEnvStepper:
    """Steps until every env has `wanted` real transitions. `resetting` marks the envs whose next step is no such."""

    def __init__(
        self,
        simulator: BatchedSimulator,
        buffer: RolloutBuffer,
        flat_spaces: tuple[FlatSpace, FlatSpace],
        stats: WorkerStats,
        *,
        indices: range,
        wanted: int,
        resetting: np.ndarray,
    ) -> None:
        self.buffer, self.running, self.has_enough = buffer, simulator.count, False
        self.rewards = np.empty(buffer.flags.shape[1:])
        self.infos: dict[int, dict[str, Any]] = {}
        self._simulator, self._stats, self._indices, self._wanted = simulator, stats, indices, wanted
        self._flat_space, self._action_flat_space = flat_spaces
        self._for_the_env = loop.for_the_env(self._action_flat_space)
        self._spends_a_step = simulator.mode is gym.vector.AutoresetMode.NEXT_STEP
        self._at_start, self.resetting = resetting, resetting
        self._spent = np.zeros(simulator.count, np.intp)

    def step(self, actions: list[np.ndarray], t: int) -> Any:
        buffer, stats = self.buffer, self._stats
        stats.heartbeat += 1
        if stats.check_in_requested:
            stats.check_in()
        try:
            result = self._simulator.env.step(self._action_flat_space.nest(self._for_the_env(actions)))
            observations, self.rewards[t], buffer.flags[0, t], buffer.flags[1, t], info = result
            self._write(observations, t + 1, slice(None))
            if info:
                self.infos[t] = infos.copied(info)
            ended = buffer.flags[0, t] | buffer.flags[1, t]
            if not self._spends_a_step:
                self.has_enough = t + 1 == self._wanted
                return self._start_again(ended, info, t) if ended.any() else None
        except (Exception, SystemExit) as error:
            who = f"the simulator of envs {self._indices[0]} to {self._indices[-1]}"
            raise UserCodeError(who, f"at step {t}") from api_checks.explained(error)
        restarted, self.resetting = self.resetting, ended
        if t + 1 >= self._wanted:
            self._spent = self.is_reset(t + 1).sum(0) if t + 1 == self._wanted else self._spent + restarted
            self.has_enough = t + 1 - self._spent.max() >= self._wanted
        return restarted

    def idle(self) -> list[int]:
        return list(np.flatnonzero(self.resetting))

    def is_reset(self, steps: int) -> np.ndarray:
        """Which rows are no transitions."""
        ended = self.buffer.flags[0, : steps - 1] | self.buffer.flags[1, : steps - 1]
        return np.concatenate([self._at_start[None], ended]) & self._spends_a_step

    def _write(self, observations: Any, t: int, envs: Any) -> None:
        parts = self._flat_space.fit(observations, "The simulator's observations", (self.running,))
        for record, part in zip(self.buffer.observations, parts):
            record[t, envs] = part[envs]

    def _start_again(self, ended: np.ndarray, info: Any, t: int) -> np.ndarray:
        buffer = self.buffer
        if self._simulator.mode is gym.vector.AutoresetMode.DISABLED:
            for env in np.flatnonzero(ended).tolist():
                buffer.keep_final(t, env)
            self._write(self._simulator.env.reset(options={"reset_mask": ended.copy()})[0], t + 1, ended)
            return ended
        following = buffer.row(t + 1)
        for env in np.flatnonzero(ended).tolist():
            for record, part in zip(buffer.observations, self._flat_space.fit(info["final_obs"][env], "final_obs")):
                record[t + 1, env] = part
            buffer.keep_final(t, env)
        for record, part in zip(buffer.observations, following):
            record[t + 1] = part
        return ended
