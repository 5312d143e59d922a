"""Steps a natively batched simulator."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout.core.task import UserCodeError
from nbrollout.envs import api_checks, infos
from nbrollout.envs.batched import BatchedSimulator
from nbrollout.envs.group import user_code
from nbrollout.envs.recorders import ScoreSources
from nbrollout.envs.vector_infos import unbatch
from nbrollout.rollout.buffer import RolloutBuffer, write_leaves
from nbrollout.rollout.steppers.base import Stepper, StepperParts
from nbrollout.rollout.steppers.batched_masks import merged_infos, read_all_masks


@dataclass(eq=False)
class SimulatorState:
    """A simulator, and where its latest step or reset has left it."""

    simulator: BatchedSimulator
    indices: range
    """The numbers of its envs in the pool."""
    scores: ScoreSources
    resetting: np.ndarray
    """Marks the envs whose next step is only a reset."""
    info: Any


class BatchedEnvStepper(Stepper):
    """Steps a simulator until every env has `wanted` real transitions, and keeps `state` up to date.

    With `AutoresetMode.NEXT_STEP`, the step after an episode's end only resets that env, and is not a transition.
    """

    def __init__(self, parts: StepperParts, state: SimulatorState, buffer: RolloutBuffer, *, wanted: int) -> None:
        super().__init__(parts, buffer, state.simulator.count)
        self.wanted = wanted
        self.rewards = np.empty((buffer.max_steps, buffer.envs))
        self._tap = state.scores.tap
        self.points = None if self._tap is None else np.empty(self.rewards.shape)
        """The rewards that count toward the score, if a wrapper may have made `rewards` differ from them."""
        self.lost_lives = np.zeros(self.rewards.shape, bool)
        self.infos: dict[int, dict[str, Any]] = {}
        self._state = state
        self._simulator = state.simulator
        self._resets_take_a_step = state.simulator.mode is gym.vector.AutoresetMode.NEXT_STEP
        self._resetting_at_start = state.resetting
        self._reset_steps = np.zeros(buffer.envs, np.intp)
        if self.mask_reader:
            with user_code(self._who, "before its first step"):
                self.mask_reader.masks[0] = self._read_masks(0, state.info, ~state.resetting)
            self._check_masks(0)

    @property
    def _who(self) -> str:
        return f"the simulator of envs {self._state.indices[0]} to {self._state.indices[-1]}"

    def step(self, actions: list[np.ndarray], t: int) -> np.ndarray | None:
        self._stats.heartbeat += 1
        if self._stats.check_in_requested:
            self._stats.check_in()
        try:
            ended = self._step_simulator(actions, t)
        except (Exception, SystemExit) as error:
            raise UserCodeError(self._who, f"at step {t}") from api_checks.explained(error)
        taken = t + 1
        if not self._resets_take_a_step:
            self._check_masks(taken)
            self.is_finished = taken == self.wanted
            return ended if ended.any() else None
        restarted = self._state.resetting
        self._state.resetting = ended
        self._check_masks(taken)
        if taken >= self.wanted:
            self._reset_steps = self.is_reset(taken).sum(0) if taken == self.wanted else self._reset_steps + restarted
            self.is_finished = taken - self._reset_steps.max() >= self.wanted
        return restarted

    def _step_simulator(self, actions: list[np.ndarray], t: int) -> np.ndarray:
        """Writes the results of step `t`, and marks the envs whose episode it has ended."""
        flags = self.buffer.flags
        result = self._simulator.env.step(self._action_flat_space.nest(self._clip(actions)))
        observations, self.rewards[t], flags[0, t], flags[1, t], info = result
        self._write(observations, t + 1, slice(None))
        if self._tap and self.points is not None:
            self.points[t] = self._tap.latest
            if self._tap.lost_lives is not None:
                self.lost_lives[t] = self._tap.lost_lives
        if info:
            self.infos[t] = infos.copied(info)
        ended = flags[0, t] | flags[1, t]
        self._state.info = info
        if not self._resets_take_a_step and ended.any():
            self._handle_resets(ended, info, t)
        elif self.mask_reader:
            self.mask_reader.masks[t + 1] = self.mask_reader.next_masks[t] = self._read_masks(t + 1, info, ~ended)
        return ended

    def idle(self) -> list[int]:
        return list(np.flatnonzero(self._state.resetting))

    def locate(self, column: int, t: int) -> tuple[str, str]:
        return f"env {self._state.indices[column]}", f"at step {t}"

    def is_reset(self, steps: int) -> np.ndarray:
        """For each of the first `steps` steps and each env, whether it was a reset and not a transition."""
        ended = self.buffer.flags[0, : steps - 1] | self.buffer.flags[1, : steps - 1]
        return np.concatenate([self._resetting_at_start[None], ended]) & self._resets_take_a_step

    def _write(self, observations: Any, t: int, envs: slice | np.ndarray) -> None:
        parts = self._flat_space.fit(observations, "The simulator's observations", (self.running,))
        for array, part in zip(self.buffer.observations, parts):
            array[t, envs] = part[envs]

    def _handle_resets(self, ended: np.ndarray, info: Any, t: int) -> None:
        """For `SAME_STEP` and `DISABLED`: keeps the final observations, and leaves the new episodes' in the buffer."""
        buffer = self.buffer
        reader = self.mask_reader
        envs = np.flatnonzero(ended).tolist()
        if self._simulator.mode is gym.vector.AutoresetMode.DISABLED:
            for env in envs:
                buffer.keep_final(t, env)
            if reader:
                reader.next_masks[t] = self._read_masks(t + 1, info, ~ended)
            observations, reset_info = self._simulator.env.reset(options={"reset_mask": ended.copy()})
            self._write(observations, t + 1, ended)
            self._state.info = merged_infos(self.infos.get(t, {}), reset_info, ended)
            if reader:
                reader.masks[t + 1] = self._read_masks(t + 1, self._state.info, np.ones_like(ended))
            return
        if reader:
            reader.masks[t + 1] = reader.next_masks[t] = self._read_masks(t + 1, info, np.ones_like(ended))
        following = buffer.row(t + 1)
        for env in envs:
            write_leaves(buffer.observations, (t + 1, env), self._flat_space.fit(info["final_obs"][env], "final_obs"))
            buffer.keep_final(t, env)
            if reader:
                reader.next_masks[t, env] = reader.read(
                    None, info["final_obs"][env], unbatch(info, env, len(ended)), has_ended=True
                )
        write_leaves(buffer.observations, t + 1, following)

    def _read_masks(self, row: int, info: Any, needed: np.ndarray) -> np.ndarray:
        assert self.mask_reader is not None
        observations = self._flat_space.nest([array[row] for array in self.buffer.observations])
        return read_all_masks(self.mask_reader, self._simulator, observations, info or {}, needed)
