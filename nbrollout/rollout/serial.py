"""Steps ordinary envs one after another in a worker, and collects from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.data.fragment import EndedEpisodes, Fragment, SerialInfos
from nbrollout.envs import api_checks, infos, seeding
from nbrollout.envs.factories import split_evenly
from nbrollout.envs.group import user_code
from nbrollout.rollout import loop
from nbrollout.rollout.buffer import RolloutBuffer, write_leaves
from nbrollout.rollout.collector import Collector
from nbrollout.spaces import FlatSpace
from nbrollout.task import CallerError, UserCodeError, WorkerStats

_ENVS_IN_CACHE, _LEAST_STEPS_TO_SPLIT = 40, 16


@dataclass(eq=False)
class EnvEpisode:
    """An env and the episode that it is in."""

    env: Any
    index: int
    seed: int | None = None
    length: int = 0
    """The steps that the episode took before the first step of the current buffer."""
    total: float = 0.0

    def reset(self, flat_space: FlatSpace, seed: int | None = None) -> list[Any]:
        """Resets the env, and returns the observation's leaves."""
        self.seed, self.length, self.total = seed, 0, 0.0
        with user_code(self.index, "in reset" if seed is None else f"in reset with seed {seed}"):
            observation, _ = api_checks.reset_with_seed(self.env, seed)
            return flat_space.fit(observation, "The observation from reset()")


class SerialEnvStepper:
    """Steps each env in turn. When an episode ends, its env is reset if `autoreset` is set, and stays idle if not."""

    def __init__(
        self,
        episodes: Sequence[EnvEpisode],
        buffer: RolloutBuffer,
        flat_spaces: tuple[FlatSpace, FlatSpace],
        stats: WorkerStats,
        *,
        autoreset: bool,
    ) -> None:
        self.episodes, self.buffer = episodes, buffer
        self.running, self.is_finished = len(episodes), False
        self.rewards: list[float] = []
        self.ended: list[tuple[int, int, float, int]] = []
        """The step, column, return and length of each episode that ended."""
        self.infos: dict[int, dict[str, Any]] = {}
        """The infos that are not empty, by their position in `rewards`."""
        self.totals = [episode.total for episode in episodes]
        self._flat_space, self._action_flat_space = flat_spaces
        self._stats, self._autoreset = stats, autoreset
        self._steps = [episode.env.step for episode in episodes]
        self._convert_actions = loop.action_converter(self._action_flat_space)
        leaf = self._flat_space.leaves[0]
        is_array = self._flat_space.is_single and not leaf.is_ragged
        self._shape, self._dtype = leaf.shape, leaf.dtype if is_array else None

    def step(self, actions: list[np.ndarray], t: int) -> list[int] | None:
        flat_space, actions = self._action_flat_space, self._convert_actions(actions)
        each_action: Any = actions[0] if flat_space.is_single else map(flat_space.nest, zip(*actions))
        # This loop runs once per env and step, so all that it needs is looked up beforehand.
        stats, shape, dtype, ndarray = self._stats, self._shape, self._dtype, np.ndarray
        row, keep_reward, totals = self.buffer.observations[0][t + 1], self.rewards.append, self.totals
        restarted = None
        column = -1
        try:
            for step, action in zip(self._steps, each_action):
                column += 1
                stats.heartbeat += 1
                if stats.check_in_requested:
                    stats.check_in()
                observation, reward, terminated, truncated, info = step(action)
                if type(observation) is ndarray and observation.dtype is dtype and observation.shape == shape:
                    row[column] = observation
                else:
                    parts = self._flat_space.fit(observation, "The observation from step()")
                    write_leaves(self.buffer.observations, (t + 1, column), parts)
                if type(reward) is not float:
                    reward = api_checks.as_reward(reward)
                keep_reward(reward)
                totals[column] += reward
                if info and self._autoreset:
                    self.infos[len(self.rewards) - 1] = infos.copied(info)
                if terminated or truncated:
                    self._end(t, column, terminated, truncated)
                    restarted = [column] if restarted is None else [*restarted, column]
        except (UserCodeError, CallerError):
            raise
        except (Exception, SystemExit) as error:
            episode = self.episodes[column]
            which = "an episode" if episode.seed is None else f"the episode with seed {episode.seed}"
            when = f"at step {episode.length + t} of {which}"
            raise UserCodeError(f"env {episode.index}", when) from api_checks.explained(error)
        return restarted

    def idle(self) -> list[int]:
        return [] if self._autoreset else [column for _, column, _, _ in self.ended]

    def finish(self, steps: int) -> np.ndarray:
        """Updates each episode's length and return after the last step, and returns the rewards."""
        for episode, total in zip(self.episodes, self.totals):
            episode.length, episode.total = episode.length + steps, total
        return np.array(self.rewards, np.float64).reshape(steps, len(self.episodes))

    def _end(self, t: int, column: int, terminated: Any, truncated: Any) -> None:
        buffer, episode = self.buffer, self.episodes[column]
        buffer.flags[0, t, column], buffer.flags[1, t, column] = bool(terminated), bool(truncated)
        self.ended.append((t, column, self.totals[column], episode.length + t + 1))
        if self._autoreset:
            buffer.keep_final(t, column)
            self._stats.heartbeat += 1
            write_leaves(buffer.observations, (t + 1, column), episode.reset(self._flat_space))
            # `length` counts from the buffer's first step, which came before the new episode's.
            self.totals[column], episode.length = 0.0, -(t + 1)
        else:
            last = self._flat_space.nest([array[t + 1, column] for array in buffer.observations])
            self._steps[column] = lambda action: (last, 0.0, False, False, None)
            self.running -= 1
            # Once half the envs are idle, it pays to stop and give their columns to new episodes.
            self.is_finished = 2 * self.running <= len(self.episodes)


class SerialCollector(Collector):
    """Collects from ordinary envs."""

    def _reset_envs(self, seeds: list[Any]) -> None:
        self._episodes = [EnvEpisode(entry.env, index) for index, entry in self._worker.entries.items()]
        for column, (episode, seed) in enumerate(zip(self._episodes, seeds)):
            self._stats.heartbeat += 1
            if seed is not None:
                seeding.seed_spaces(episode.env, seed)
            write_leaves(self._observations, column, episode.reset(self._flat_space, seed))

    def collect(self, steps: int) -> list[Fragment]:
        """Hundreds of envs don't fit in the CPU's cache, so they take all their steps a few dozen at a time."""
        may_split = self._worker.policy.is_batch_invariant and steps >= _LEAST_STEPS_TO_SPLIT
        groups = split_evenly(self._count, -(-self._count // _ENVS_IN_CACHE) if may_split else 1)
        return [self._fragment(steps, slice(group.start, group.stop)) for group in groups]

    def _fragment(self, steps: int, columns: slice) -> Fragment:
        buffer = RolloutBuffer(self._flat_space, steps, [part[columns] for part in self._observations])
        stepper = SerialEnvStepper(
            self._episodes[columns], buffer, self._worker.flat_spaces, self._stats, autoreset=True
        )
        _, actor, finals, extras = self._run(stepper, steps, columns)
        self._mark_first(buffer.flags, columns)
        ended = np.array(stepper.ended, np.float64).reshape(-1, 4).T
        episodes = EndedEpisodes(finals.steps, finals.envs, ended[2], ended[3].astype(np.int64))
        rewards, infos = stepper.finish(steps), SerialInfos(stepper.infos)
        return Fragment(buffer.observations, finals, actor.actions, rewards, buffer.flags, extras, infos, episodes)
