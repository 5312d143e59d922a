"""Steps ordinary envs one after another in a worker."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbrollout.envs import api_checks
from nbrollout.rollout.buffer import write_leaves
from nbrollout.rollout.stepper import EpisodeStepper
from nbrollout.task import CallerError, UserCodeError


class SerialEnvStepper(EpisodeStepper):
    """The stepper for envs that have one column each."""

    def start(self) -> None:
        self._rewards: list[float] = []
        self._totals = [episode.total for episode in self.episodes]
        self._steps = [episode.env.step for episode in self.episodes]
        leaf = self._flat_space.leaves[0]
        is_single = self._flat_space.is_single
        self._shape, self._dtype = leaf.shape, leaf.dtype if is_single and not leaf.is_ragged else None
        super().start()

    def step(self, actions: list[np.ndarray], t: int) -> list[int] | None:
        flat_space, actions = self._action_flat_space, self._clip(actions)
        each_action: Any = actions[0] if flat_space.is_single else map(flat_space.nest, zip(*actions))
        # This loop runs once per env and step, so all that it needs is looked up beforehand.
        stats, shape, dtype, ndarray = self._stats, self._shape, self._dtype, np.ndarray
        row, keep_reward, totals = self.buffer.observations[0][t + 1], self._rewards.append, self._totals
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
                if info and self._copy_info:
                    self.infos[len(self._rewards) - 1] = self._copy_info(info)
                if terminated or truncated:
                    self._end(t, column, terminated, truncated)
                    restarted = [column] if restarted is None else [*restarted, column]
        except (UserCodeError, CallerError):
            raise
        except (Exception, SystemExit) as error:
            raise UserCodeError(*self.locate(column, t)) from api_checks.explained(error)
        return restarted

    def finish(self, steps: int) -> np.ndarray:
        last = (steps - 1) * len(self.episodes)
        for column, (episode, total) in enumerate(zip(self.episodes, self._totals)):
            episode.length, episode.total = episode.length + steps, total
            if episode.length and not self.mask_reader:  # The next policy may be one that has a mask.
                episode.infos = [self.infos.get(last + column)]
        return np.array(self._rewards, np.float64).reshape(steps, len(self.episodes))

    def _end(self, t: int, column: int, terminated: Any, truncated: Any) -> None:
        buffer, episode = self.buffer, self.episodes[column]
        self._record_end(t, column, terminated, truncated, self._totals[column], episode.length + t + 1)
        if self._autoreset:
            self._stats.heartbeat += 1
            write_leaves(buffer.observations, (t + 1, column), episode.reset(self._flat_space)[0])
            # `length` counts from the buffer's first step, which came before the new episode's.
            self._totals[column], episode.length = 0.0, -(t + 1)
        else:
            last = self._flat_space.nest([array[t + 1, column] for array in buffer.observations])
            self._steps[column] = lambda action: (last, 0.0, False, False, None)
            self._finish({column: t + 1})


class MaskedEnvStepper(SerialEnvStepper):
    """Also reads a mask after each step. It is a class of its own so that envs without masks pay nothing for it."""

    def start(self) -> None:
        super().start()
        self._steps = [self._reading_mask(column, step) for column, step in enumerate(self._steps)]

    def step(self, actions: list[np.ndarray], t: int) -> list[int] | None:
        reader = self.mask_reader
        assert reader is not None
        self._next_masks = reader.next_masks[t]
        restarted = super().step(actions, t)
        reader.masks[t + 1] = self._next_masks
        if restarted and self._autoreset:
            self._read_masks(t + 1, restarted)
        self._check_masks(t + 1)
        return restarted

    def _reading_mask(self, column: int, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        assert self.mask_reader is not None
        read, episode = self.mask_reader.read, self.episodes[column]

        def masked_step(action: Any) -> Any:
            observation, _, terminated, truncated, info = result = step(action)
            self._next_masks[column] = read(episode.env, observation, info, has_ended=terminated or truncated)
            episode.infos[0] = info
            return result

        return masked_step
