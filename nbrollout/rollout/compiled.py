"""Steps compiled envs in a worker, all with one call, and collects from them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.data.fragment import NO_INFOS, ArrayInfos, EndedEpisodes, FinalObservations, Fragment
from nbrollout.envs.compiled.layout import Layout, NotCompilable
from nbrollout.envs.compiled.records import EnvRecords
from nbrollout.envs.group import user_code
from nbrollout.policy.actors import Actor, HeadActor
from nbrollout.rollout import compiled_loop, loop
from nbrollout.rollout.buffer import RolloutBuffer
from nbrollout.rollout.serial_collector import SerialCollector
from nbrollout.rollout.stepper import EnvEpisode, EpisodeStepper
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.task import UserCodeError


def load_records(worker: PoolWorkerState, episodes: Sequence[EnvEpisode]) -> EnvRecords | None:
    """The envs as records, or None if they must run in Python."""
    if worker.programs is None:
        return None
    try:
        program = worker.programs.find(envs := [episode.env for episode in episodes])
    except NotCompilable:
        return None
    records = EnvRecords(program, envs)
    records.records["_return"] = [episode.total for episode in episodes]
    return records


def gives_mask(layout: Layout, worker: PoolWorkerState) -> bool:
    """Whether the policy needs no mask, or the one that compiled code gives. Any other takes a call into Python."""
    return worker.policy.mask is None or (worker.policy.mask.name == "action_mask" and layout.mask_width > 0)


def store_records(records: EnvRecords, episodes: Sequence[EnvEpisode]) -> None:
    records.store()
    for episode, record in zip(episodes, records.records):
        episode.length, episode.total = int(record["_steps"]), float(record["_return"])
        with user_code(episode.index, "in legal"):
            episode.infos = [episode.env._info()]


class CompiledEnvStepper(EpisodeStepper):
    """The stepper for `EnvRecords`. `masks` has each env's legal actions at the start, if the envs give them."""

    def __init__(
        self,
        worker: PoolWorkerState,
        episodes: Sequence[EnvEpisode],
        buffer: RolloutBuffer,
        copy_info: Callable[[Any], dict[str, Any]] | None,
        *,
        autoreset: bool,
        records: EnvRecords,
        masks: Any = None,
    ) -> None:
        self._records, self._ends, config = records, 0, worker.policy.config
        self._has_bounds = isinstance(worker.flat_spaces[1].space, spaces.Box)
        self._reports_ends = not autoreset or (config is not None and config.state is not None)
        """Whether anything needs to know at once which envs' episodes have ended."""
        self.arrays = records.begin(buffer.observations[0], buffer.flags, autoreset=autoreset)
        if records.layout.mask_width:
            self.arrays.masks[0] = [each.infos[0]["action_mask"] for each in episodes] if masks is None else masks
        super().__init__(worker, episodes, buffer, copy_info, autoreset=autoreset)

    def start(self) -> None:
        if self.mask_reader:
            self.mask_reader.masks, self.mask_reader.next_masks = self.arrays.masks, self.arrays.next_masks
            self._check_masks(0)

    def step(self, actions: list[np.ndarray], t: int) -> Any:
        own = self._clip(actions)[0] if self._has_bounds else actions[0]
        return self._note_ends(self._advance(own[None], t, None), t + 1)

    def sample_and_step(self, actions: np.ndarray, t: int, sampling: Any) -> int:
        """Takes steps from `t`, as `EnvRecords.step` does with `sampling`, and returns how many it took."""
        ends = self._advance(actions, t, sampling)
        self._note_ends(ends, t + (taken := int(self.arrays.counts[2])))
        return taken

    def _note_ends(self, ends: int, row: int) -> Any:
        """Follows the steps that led to this row of the buffer, and returns the envs that were reset, if it matters."""
        restarted = None
        if ends > self._ends and self._reports_ends:
            steps, restarted = self.arrays.ends[self._ends : ends, :2].T.astype(np.intp)
            if not self._autoreset:
                self._finish(dict(zip(restarted.tolist(), (steps + 1).tolist())))
        self._ends = ends
        if self.mask_reader:
            self._check_masks(row)
        return restarted

    def _advance(self, actions: np.ndarray, t: int, sampling: Any) -> int:
        if self._stats.check_in_requested:
            self._stats.check_in()
        try:
            return self._records.step(actions, t, sampling)
        except Exception as error:
            column, step, cause = self._records.explained(error)
            raise UserCodeError(*self._at_step(column, step)) from cause

    def locate(self, column: int, t: int) -> tuple[str, str]:
        return self._at_step(column, self._records.records[column]["_steps"])

    def _at_step(self, column: int, step: int) -> tuple[str, str]:
        episode = self.episodes[column]
        return EnvEpisode(None, episode.index, None if self._autoreset else episode.seed).locate(step)

    def finish(self, steps: int) -> np.ndarray:
        """For whole episodes. `collect` leaves the state in the records."""
        lengths = [episode.length + steps for episode in self.episodes]
        store_records(self._records, self.episodes)
        for episode, length in zip(self.episodes, lengths):
            episode.length = length
        if self._copy_info and (infos := self.array_infos(steps)).arrays:
            rows = infos.rows(steps, len(self.episodes))
            for column in range(len(self.episodes)):
                for t in range(self.finished.get(column, steps)):
                    self.infos[t * len(self.episodes) + column] = self._copy_info(rows[t][column])
        return self.arrays.rewards[:steps]

    def array_infos(self, steps: int) -> ArrayInfos:
        layout, arrays = self._records.layout, self.arrays
        found = {layout.cls._number_in_info: arrays.numbers[:steps]} if layout.cls._number_in_info else {}
        found |= {"action_mask": arrays.next_masks[:steps]} if layout.mask_width else {}
        return ArrayInfos(found) if found else NO_INFOS

    def ended_episodes(self) -> EndedEpisodes:
        steps, envs, returns, lengths = self.arrays.ends[: self._ends].T
        return EndedEpisodes(steps.astype(np.intp), envs.astype(np.intp), returns.copy(), lengths.astype(np.int64))

    def finals(self) -> FinalObservations:
        count = self._ends * self._autoreset
        steps, envs = self.arrays.ends[:count, :2].T.astype(np.intp)
        return FinalObservations(
            steps, envs, [self.arrays.finals[:count].reshape(-1, *self._flat_space.leaves[0].shape)]
        )


class CompiledCollector(SerialCollector):
    """Keeps the envs' state in records from one `collect` to the next. Envs that don't compile run in Python."""

    _records: EnvRecords | None = None
    _masks: np.ndarray | None = None

    def update_envs(self) -> None:
        records, self._records, self._masks = self._records, None, None
        if records is not None:
            for episode in self._episodes:
                episode.seed = None  # It may be in a later episode by now.
            store_records(records, self._episodes)

    def _loop(self, envs: loop.EnvStepper, actor: Actor, max_steps: int) -> int:
        is_compiled = isinstance(envs, CompiledEnvStepper) and compiled_loop.can_run(self._worker, max_steps)
        if is_compiled and isinstance(actor, HeadActor):
            return compiled_loop.run(self._worker, envs, actor, max_steps)
        return super()._loop(envs, actor, max_steps)

    def collect(self, steps: int) -> list[Fragment]:
        worker = self._worker
        records = self._records = self._records or load_records(worker, self._episodes)
        if records is None or not gives_mask(records.layout, worker):
            self.update_envs()
            return super().collect(steps)
        buffer = RolloutBuffer(self._flat_space, steps, self._observations)
        envs = CompiledEnvStepper(
            worker, self._episodes, buffer, None, autoreset=True, records=records, masks=self._masks
        )
        _, actor, finals, extras = self._run(envs, steps, slice(None))
        self._mark_first(buffer.flags, slice(None))
        self._masks, rewards, infos = envs.arrays.masks[steps].copy(), envs.arrays.rewards, envs.array_infos(steps)
        return [
            Fragment(
                buffer.observations, finals, actor.actions, rewards, buffer.flags, extras, infos, envs.ended_episodes()
            )
        ]
