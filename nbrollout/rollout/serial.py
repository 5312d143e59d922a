"""Ordinary envs, stepped one after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.envs import api_checks, infos
from nbrollout.envs.group import user_code
from nbrollout.rollout import loop
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.spaces import FlatSpace
from nbrollout.task import CallerError, UserCodeError, WorkerStats


@dataclass(eq=False)
class EnvEpisode:
    """An env and the episode that it is in."""

    env: Any
    index: int
    seed: int | None = None
    length: int = 0
    """The episode's steps before the tape's first."""
    total: float = 0.0

    def begin(self, flat_space: FlatSpace, seed: int | None = None) -> list[Any]:
        """Resets the env, and gives the observation's leaves."""
        self.seed, self.length, self.total = seed, 0, 0.0
        with user_code(self.index, "in reset" if seed is None else f"in reset with seed {seed}"):
            observation, _ = api_checks.reset(self.env) if seed is None else api_checks.reset(self.env, seed=seed)
            return flat_space.fit(observation, "The observation from reset()")


class SerialEnvStepper:
    """With `autoreset`, an env whose episode ends starts another. Without, it stands still from then on."""

    def __init__(
        self,
        lanes: Sequence[EnvEpisode],
        buffer: RolloutBuffer,
        flat_spaces: tuple[FlatSpace, FlatSpace],
        stats: WorkerStats,
        *,
        autoreset: bool,
    ) -> None:
        self.lanes, self.buffer = lanes, buffer
        self.running, self.has_enough = len(lanes), False
        self.rewards: list[float] = []
        self.outcomes: list[tuple[int, int, float, int]] = []
        self.info_positions: list[int] = []
        self.infos: list[dict[str, Any]] = []
        self.totals = [lane.total for lane in lanes]
        self._flat_space, self._action_flat_space = flat_spaces
        self._stats, self._autoreset = stats, autoreset
        self._steps = [lane.env.step for lane in lanes]
        self._for_the_env = loop.for_the_env(self._action_flat_space)
        leaf = self._flat_space.leaves[0]
        is_array = self._flat_space.is_single and not leaf.is_ragged
        self._shape, self._dtype = leaf.shape, leaf.dtype if is_array else None

    def step(self, actions: list[np.ndarray], t: int) -> list[int] | None:
        flat_space, actions = self._action_flat_space, self._for_the_env(actions)
        each_action: Any = actions[0] if flat_space.is_single else map(flat_space.nest, zip(*actions))
        stats, shape, dtype, ndarray = self._stats, self._shape, self._dtype, np.ndarray
        row, keep_reward, totals = self.buffer.observations[0][t + 1], self.rewards.append, self.totals
        ended = None
        at = -1
        try:
            for step, action in zip(self._steps, each_action):
                at += 1
                stats.heartbeat += 1
                if stats.check_in_requested:
                    stats.check_in()
                observation, reward, terminated, truncated, info = step(action)
                if type(observation) is ndarray and observation.dtype is dtype and observation.shape == shape:
                    row[at] = observation
                else:
                    self._write(self._flat_space.fit(observation, "The observation from step()"), t + 1, at)
                if type(reward) is not float:
                    reward = api_checks.as_reward(reward)
                keep_reward(reward)
                totals[at] += reward
                if info and self._autoreset:
                    self.info_positions.append(len(self.rewards) - 1)
                    self.infos.append(infos.copied(info))
                if terminated or truncated:
                    self._end(t, at, terminated, truncated)
                    ended = [at] if ended is None else [*ended, at]
        except (UserCodeError, CallerError):
            raise
        except (Exception, SystemExit) as error:
            lane = self.lanes[at]
            episode = "an episode" if lane.seed is None else f"the episode with seed {lane.seed}"
            raise UserCodeError(
                f"env {lane.index}", f"at step {lane.length + t} of {episode}"
            ) from api_checks.explained(error)
        return ended

    def idle(self) -> list[int]:
        return [] if self._autoreset else [at for _, at, _, _ in self.outcomes]

    def finish(self, steps: int) -> np.ndarray:
        """Brings the lanes up to date after the last step, and gives the rewards."""
        for lane, total in zip(self.lanes, self.totals):
            lane.length, lane.total = lane.length + steps, total
        return np.array(self.rewards, np.float64).reshape(steps, len(self.lanes))

    def _write(self, parts: list[Any], t: int, at: int) -> None:
        for record, part in zip(self.buffer.observations, parts):
            record[t, at] = part

    def _end(self, t: int, at: int, terminated: Any, truncated: Any) -> None:
        buffer, lane = self.buffer, self.lanes[at]
        buffer.flags[0, t, at], buffer.flags[1, t, at] = bool(terminated), bool(truncated)
        self.outcomes.append((t, at, self.totals[at], lane.length + t + 1))
        if self._autoreset:
            buffer.keep_final(t, at)
            self._stats.heartbeat += 1
            self._write(lane.begin(self._flat_space), t + 1, at)
            self.totals[at], lane.length = 0.0, -(t + 1)
        else:
            last = self._flat_space.nest([record[t + 1, at] for record in buffer.observations])
            self._steps[at] = lambda action: (last, 0.0, False, False, None)
            self.running -= 1
            self.has_enough = 2 * self.running <= len(self.lanes)
