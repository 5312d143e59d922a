"""Steps compiled envs, all with one call of their machine code."""

import math
import traceback
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from nbrollout.core import shortcuts
from nbrollout.core.task import UserCodeError
from nbrollout.data.fragment import NO_FINALS, NO_INFOS, ArrayInfos, EndedEpisodes, FinalObservations
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.compiled.interface import COLUMN, ENDS, ROW
from nbrollout.envs.compiled.records import EnvRecords
from nbrollout.envs.compiled.storage import STEPS
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.rollout.steppers.base import EnvEpisode, EpisodeStepper, InfoCopy, StepperParts


def store_records(records: EnvRecords, episodes: Sequence[EnvEpisode], masks: np.ndarray) -> None:
    """Brings the envs and their episodes up to date with the records.

    `masks` are the envs' latest. Calling `legal` again for them could change an env, or draw random numbers.
    """
    records.store()
    for episode, total, mask in zip(episodes, records.returns.tolist(), masks):
        episode.length = episode.env._steps
        episode.total = total
        episode.infos = [{"action_mask": mask.copy()} if len(mask) else {}]


def _came_from_reset(error: Exception) -> bool:
    """Whether it was raised as the next episode began, and not by the step that ended the last one."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return CompiledEnv.reset.__code__ in codes and CompiledEnv.step.__code__ not in codes


class CompiledEnvStepper(EpisodeStepper):
    """The stepper for `EnvRecords`. `masks` has each env's legal actions at the start, if the envs give them."""

    def __init__(
        self,
        parts: StepperParts,
        episodes: Sequence[EnvEpisode],
        buffer: RolloutBuffer,
        copy_info: InfoCopy | None,
        *,
        autoreset: bool,
        records: EnvRecords,
        masks: np.ndarray | None = None,
    ) -> None:
        self._records = records
        self._ends = 0
        shortcuts.COMPILED_STEPPER.uses += 1
        self._has_bounds = isinstance(parts.actions.space, spaces.Box)
        self.has_memory = parts.has_memory
        self._reports_ends = not autoreset or parts.has_memory
        """Whether anything needs to know at once which envs' episodes have ended."""
        self.arrays = records.begin(buffer.observations[0], buffer.flags, autoreset=autoreset)
        if records.layout.mask_width:
            self.arrays.masks[0] = [each.infos[0]["action_mask"] for each in episodes] if masks is None else masks
        super().__init__(parts, episodes, buffer, copy_info, autoreset=autoreset)

    def fits(self, parts: StepperParts, steps: int) -> bool:
        """Whether a run with these arguments would get a stepper like this one."""
        own_mask = self.mask_reader and self.mask_reader.spec.name
        has_same_mask = own_mask == (parts.mask and parts.mask.name)
        return has_same_mask and steps == self.buffer.max_steps and parts.has_memory == self.has_memory

    def begin_again(self) -> None:
        """With `autoreset`, and after a run of all steps: goes on from the last row of the arrays, into their first."""
        shortcuts.COMPILED_STEPPER.uses += 1
        self._ends = 0
        self.buffer.flags.fill(False)
        self._records.begin_again()

    def _read_first_masks(self) -> None:
        """Machine code writes all masks itself, so the reader is given its arrays."""
        if self.mask_reader:
            self.mask_reader.masks = self.arrays.masks
            self.mask_reader.next_masks = self.arrays.next_masks

    def step(self, actions: list[np.ndarray], t: int) -> np.ndarray | None:
        own = self._clip(actions)[0] if self._has_bounds else actions[0]
        return self._note_ends(self._advance(own[None], t), t + 1)

    def act_and_step(self, actions: np.ndarray, t: int, acting: tuple[int, int]) -> tuple[int, int]:
        """Has machine code choose these `actions` and take them, from step `t` on. It may stop early.

        `acting` is the kernel's `act` and `acting`. It returns how many steps it took, and how many all envs together.
        """
        # Without `autoreset`, it stops where `is_finished` becomes true.
        most_ends = len(self.arrays.ends) + 1 if self._autoreset else (len(self.episodes) + 1) // 2
        ends = self._advance(actions, t, (*acting, most_ends))
        taken = self.arrays.progress.item(ROW)
        env_steps = taken * self.running
        if not self._autoreset:
            env_steps -= int((t + taken - 1 - self.arrays.ends[self._ends : ends, 0]).sum())
        self._note_ends(ends, t + taken)
        return taken, env_steps

    @property
    def action_dtype(self) -> str:
        return self._records.layout.action[0]

    @property
    def action_bounds(self) -> np.ndarray:
        """The least and the most that the envs may get for each entry of an action, as two rows."""
        (leaf,) = self._action_flat_space.leaves
        if self._has_bounds:
            return np.array([leaf.space.low, leaf.space.high], float).reshape(2, -1)
        return np.repeat([[-np.inf], [np.inf]], math.prod(leaf.shape), 1)

    def _note_ends(self, ends: int, row: int) -> np.ndarray | None:
        """Follows the steps that led to this row of the buffer, and returns the envs that were reset, if it matters."""
        restarted = None
        if ends > self._ends and self._reports_ends:
            steps, restarted = self.arrays.ends[self._ends : ends, :2].T
            if not self._autoreset:
                self._finish(dict(zip(restarted.tolist(), (steps + 1).tolist())))
        self._ends = ends
        if self.mask_reader:
            self._check_masks(row)
        return restarted

    def _advance(self, actions: np.ndarray, t: int, acting: Sequence[int] | None = None) -> int:
        if self._stats.check_in_requested:
            self._stats.check_in()
        try:
            return self._records.step(actions, t, acting)
        except Exception as error:
            column = self.arrays.progress[COLUMN]
            who, where = self._at_step(column, self._records.steps_before_redo)
            raise UserCodeError(who, "in reset" if _came_from_reset(error) else where) from error

    def locate(self, column: int, t: int) -> tuple[str, str]:
        return self._at_step(column, self._records.records[column, STEPS])

    def _at_step(self, column: int, step: int) -> tuple[str, str]:
        episode = self.episodes[column]
        has_restarted = self._autoreset and column in self.arrays.ends[: self.arrays.progress[ENDS], 1]
        return EnvEpisode(None, episode.index, None if has_restarted else episode.seed).locate(step)

    def finish(self, steps: int) -> np.ndarray:
        """For whole episodes. `collect` leaves the state in the records."""
        lengths = [episode.length + steps for episode in self.episodes]
        store_records(self._records, self.episodes, self.arrays.next_masks[steps - 1])
        for episode, length in zip(self.episodes, lengths):
            episode.length = length
        infos = self.array_infos(steps)
        if self._copy_info and infos.arrays:
            rows = infos.rows(steps, len(self.episodes))
            for column in range(len(self.episodes)):
                for t in range(self.finished.get(column, steps)):
                    self.infos[t * len(self.episodes) + column] = self._copy_info(rows[t][column])
        return self.arrays.rewards[:steps]

    def array_infos(self, steps: int) -> ArrayInfos:
        layout = self._records.layout
        arrays = self.arrays
        found = {}
        if layout.cls._number_in_info:
            found[layout.cls._number_in_info] = arrays.numbers[:steps]
        if layout.mask_width:
            found["action_mask"] = arrays.next_masks[:steps]
        return ArrayInfos(found) if found else NO_INFOS

    def ended_episodes(self) -> EndedEpisodes:
        return EndedEpisodes(self.arrays.ends[: self._ends])

    def finals(self) -> FinalObservations:
        if not (self._ends and self._autoreset):
            return NO_FINALS
        ends = self.arrays.ends[: self._ends]
        observations = self.arrays.finals[: self._ends].reshape(-1, *self._flat_space.leaves[0].shape)
        return FinalObservations(ends[:, 0], ends[:, 1], [observations])
