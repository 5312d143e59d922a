"""Compiled envs' state while it is in records, where machine code steps it, and not in the env objects."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nbrollout.data.fragment import Fragment
from nbrollout.envs.compiled.layout import NotCompilable
from nbrollout.envs.compiled.programs import EnvsDiffer
from nbrollout.envs.compiled.records import EnvRecords
from nbrollout.rollout.buffer import FinishRun, PlayedRun, RolloutBuffer
from nbrollout.rollout.plan import CompileResult
from nbrollout.rollout.steppers.base import EnvEpisode, InfoCopy, StepperParts
from nbrollout.rollout.steppers.compiled import CompiledEnvStepper, store_records
from nbrollout.rollout.worker_state import PoolWorkerState


class HeldRecords:
    """Loads some envs into records, if they compile. `result` says whether they did."""

    def __init__(self, worker: PoolWorkerState, episodes: Sequence[EnvEpisode]) -> None:
        self._episodes = episodes
        self._records: EnvRecords | None = None
        self._masks: np.ndarray | None = None
        """Each env's latest legal actions. It is None until `collect` has stepped the records."""
        self._finished: CompiledEnvStepper | None = None
        """The stepper of the latest run, unless that was cut short."""
        self._has_seeds = True
        """Whether some env may still be in the episode that was seeded, which an error would name."""
        programs = worker.programs
        assert programs is not None
        envs = [episode.env for episode in episodes]
        try:
            self._records = EnvRecords(programs.find(envs), envs, programs.redos)
        except NotCompilable as error:
            self.result = CompileResult(str(error))
            # Episodes may mix several workers' envs, or be played on an `eval_env`. That says nothing of `collect`'s.
            own_class = type(next(iter(worker.entries.values())).env)
            if type(envs[0]) is own_class and not isinstance(error, EnvsDiffer):
                programs.redos.fallback = str(error)
        else:
            self.result = CompileResult("", self._records.layout.mask_width > 0)
            self._records.returns[:] = [episode.total for episode in episodes]

    @property
    def are_all_valid(self) -> bool:
        """Whether the records can go on as they are. If not, store them and load the envs again."""
        return self._records is not None and self._records.are_all_valid

    def store(self) -> None:
        """Writes what `collect` has changed back into the envs. The records must not be used afterwards."""
        if self._records is not None and self._masks is not None:
            store_records(self._records, self._episodes, self._masks)

    def episode_stepper(
        self, parts: StepperParts, buffer: RolloutBuffer, copy_info: InfoCopy | None
    ) -> CompiledEnvStepper:
        """For one block of whole episodes. Its `finish` writes the state back into the envs."""
        assert self._records is not None
        return CompiledEnvStepper(parts, self._episodes, buffer, copy_info, autoreset=False, records=self._records)

    def begin(self, parts: StepperParts, steps: int, current: list[np.ndarray]) -> tuple[CompiledEnvStepper, FinishRun]:
        """Begins a run of `collect`, which leaves the state in the records for the next one.

        The last run's data has been sent by now, so a run of the same kind writes over it.
        """
        assert self._records is not None
        stepper = self._finished
        self._finished = None
        if stepper is not None and stepper.fits(parts, steps):
            stepper.begin_again()
        else:
            buffer = RolloutBuffer(parts.observations, steps, current)
            stepper = CompiledEnvStepper(
                parts, self._episodes, buffer, None, autoreset=True, records=self._records, masks=self._masks
            )
        self._masks = stepper.arrays.masks[0]
        return stepper, partial(self._fragment, stepper)

    def _fragment(self, stepper: CompiledEnvStepper, run: PlayedRun) -> Fragment:
        run.mark_first(stepper.buffer.flags)
        ended = stepper.ended_episodes()
        if self._has_seeds and len(ended.table):
            for column in set(ended.envs.tolist()):
                self._episodes[column].seed = None
            self._has_seeds = any(episode.seed is not None for episode in self._episodes)
        self._masks = stepper.arrays.masks[run.steps]
        self._finished = stepper
        return Fragment(
            observations=stepper.buffer.observations,
            finals=run.finals,
            actions=run.actions,
            rewards=stepper.arrays.rewards,
            flags=stepper.buffer.flags,
            extras=run.extras,
            infos=stepper.array_infos(run.steps),
            ended_episodes=ended,
        )
