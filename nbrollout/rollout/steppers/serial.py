"""Steps ordinary envs one after another in a worker."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbrollout.core.task import CallerError, UserCodeError
from nbrollout.envs import api_checks, recorders
from nbrollout.errors import TransferError
from nbrollout.rollout.buffer import write_leaves
from nbrollout.rollout.episodes.frames import FrameRecorder
from nbrollout.rollout.steppers.base import EpisodeStepper
from nbrollout.rollout.steppers.masks import MaskReader


class SerialEnvStepper(EpisodeStepper):
    """The stepper for envs that have one column each."""

    def _set_up(self) -> None:
        self._rewards: list[float] = []
        self._totals = [episode.total for episode in self.episodes]
        self._steps = [episode.env.step for episode in self.episodes]
        leaf = self._flat_space.leaves[0]
        is_single = self._flat_space.is_single
        self._shape = leaf.shape
        self._dtype = leaf.dtype if is_single and not leaf.is_ragged else None
        if self.mask_reader:
            # The mask is read in a wrapper of each env's `step`, so that envs without masks pay nothing for it.
            self._steps = [self._reading_mask(self.mask_reader, column) for column in range(len(self.episodes))]

    def step(self, actions: list[np.ndarray], t: int) -> list[int] | None:
        reader = self.mask_reader
        if reader is not None:
            self._next_masks = reader.next_masks[t]
        flat_space = self._action_flat_space
        actions = self._clip(actions)
        each_action: Any = actions[0] if flat_space.is_single else map(flat_space.nest, zip(*actions))
        # This loop runs once per env and step, so all that it needs is looked up beforehand.
        stats = self._stats
        shape = self._shape
        dtype = self._dtype
        ndarray = np.ndarray
        row = self.buffer.observations[0][t + 1]
        keep_reward = self._rewards.append
        totals = self._totals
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
                    self._end(t, column, terminated, truncated, info)
                    restarted = [column] if restarted is None else [*restarted, column]
        except (UserCodeError, CallerError, TransferError):
            raise
        except (Exception, SystemExit) as error:
            raise UserCodeError(*self.locate(column, t)) from api_checks.explained(error)
        if reader is not None:
            reader.masks[t + 1] = self._next_masks
            if restarted:
                self._read_masks(t + 1, restarted)
            self._check_masks(t + 1)
        return restarted

    def finish(self, steps: int) -> np.ndarray:
        last = (steps - 1) * len(self.episodes)
        for column, (episode, total) in enumerate(zip(self.episodes, self._totals)):
            episode.length += steps
            episode.total = total
            if episode.length and not self.mask_reader:  # The next policy may be one that has a mask.
                episode.infos = [self.infos.get(last + column)]
        return np.array(self._rewards, np.float64).reshape(steps, len(self.episodes))

    def _end(self, t: int, column: int, terminated: Any, truncated: Any, info: Any) -> None:
        buffer = self.buffer
        episode = self.episodes[column]
        if episode.recorder is not None and not truncated and self._begin_next_life(t, column):
            return
        self._record_end(t, column, terminated, truncated, self._totals[column], episode.length + t + 1)
        if self._autoreset:
            self._stats.heartbeat += 1
            write_leaves(buffer.observations, (t + 1, column), episode.reset(self._flat_space)[0])
            # `length` counts from the buffer's first step, which came before the new episode's.
            self._totals[column] = 0.0
            episode.length = -(t + 1)
        else:
            last = self._flat_space.nest([array[t + 1, column] for array in buffer.observations])
            self._steps[column] = lambda action: (last, 0.0, False, False, None)
            if info and episode.recorder is None:
                episode.result = recorders.result_from(info, math.nan, episode.length + t + 1)
            self._finish({column: t + 1})

    def _begin_next_life(self, t: int, column: int) -> bool:
        """Resets an env whose episode has ended before its game, and returns whether that game goes on."""
        episode = self.episodes[column]
        assert episode.recorder is not None
        if episode.recorder.ended:
            return False
        self._stats.heartbeat += 1
        # An episode has one frame for each observation, so this reset must add none.
        env = episode.env.recorded if isinstance(episode.env, FrameRecorder) else episode.env
        observation, info = api_checks.reset(env)
        if episode.recorder.ended:
            return False
        parts = self._flat_space.fit(observation, "The observation from reset()")
        write_leaves(self.buffer.observations, (t + 1, column), parts)
        episode.infos = [info]
        return True

    def _reading_mask(self, reader: MaskReader, column: int) -> Callable[[Any], Any]:
        episode = self.episodes[column]
        step = episode.env.step
        read = reader.read

        def masked_step(action: Any) -> Any:
            result = step(action)
            observation, _, terminated, truncated, info = result
            self._next_masks[column] = read(episode.env, observation, info, has_ended=terminated or truncated)
            episode.infos[0] = info
            return result

        return masked_step
