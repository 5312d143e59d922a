"""`collect`'s envs where each is an object of its own: ordinary envs, multi-agent games and compiled envs."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nbrollout.data.fragment import NO_EPISODES, NO_INFOS, EndedEpisodes, Fragment, SerialInfos
from nbrollout.envs import infos, seeding
from nbrollout.rollout import wiring
from nbrollout.rollout.buffer import FinishRun, PlayedRun, RolloutBuffer, write_leaves
from nbrollout.rollout.plan import CompileResult, Plan, tries_to_compile
from nbrollout.rollout.scorekeeper import Scorekeeper
from nbrollout.rollout.steppers.base import EnvEpisode, EpisodeStepper, Stepper
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.serialization import Payload

if TYPE_CHECKING:
    from nbrollout.rollout.held_records import HeldRecords


class SeparateEnvs:
    """Keeps each env's episode from one `collect` to the next. It has the same methods as `SimulatorEnvs`."""

    def __init__(self, worker: PoolWorkerState) -> None:
        self._worker = worker
        self._episodes: list[EnvEpisode] = []
        self._records: HeldRecords | None = None
        self._scorekeeper = Scorekeeper({})

    def prepare_for(self, seeds: Sequence[int]) -> None:
        """These envs take their seeds as they are reset, so there is nothing to do before."""

    def reset(self, seeds: Sequence[int] | None, options: Payload | None) -> list[np.ndarray]:
        """Resets every env, and returns the observations."""
        worker = self._worker
        flat_space = worker.flat_spaces[0]
        self._episodes = [wiring.new_episode(worker, entry.env, index) for index, entry in worker.entries.items()]
        observations = flat_space.empty(len(self._episodes) * worker.columns_per_env)
        for position, episode in enumerate(self._episodes):
            worker.stats.heartbeat += 1
            seed = None if seeds is None else seeds[position]
            if seed is not None:
                seeding.seed_spaces(episode.env, seed)
            rows = episode.reset(flat_space, seed, worker.unpack_options(options))
            for column, parts in enumerate(rows, position * worker.columns_per_env):
                write_leaves(observations, column, parts)
        recorders = [entry.scores.recorders.get(0) for entry in worker.entries.values()]
        self._scorekeeper = Scorekeeper({column: each for column, each in enumerate(recorders) if each})
        return observations

    def update(self) -> None:
        """Writes compiled envs' state back into the env objects."""
        records = self._records
        self._records = None
        if records is not None:
            records.store()

    def compile(self) -> CompileResult | None:
        """Loads compiled envs into records, unless they are there from the last `collect`."""
        if not tries_to_compile(self._worker):
            return None
        if self._records is None or not self._records.are_all_valid:
            from nbrollout.rollout.held_records import HeldRecords

            self.update()
            self._records = HeldRecords(self._worker, self._episodes)
        return self._records.result

    def begin(self, plan: Plan, steps: int, group: range, current: list[np.ndarray]) -> tuple[Stepper, FinishRun]:
        """Begins a run of the envs at these positions, whose `current` observations are given."""
        worker = self._worker
        parts = wiring.stepper_parts(worker)
        if plan.stepper == "compiled" and self._records is not None:
            return self._records.begin(parts, steps, current)
        self.update()
        buffer = RolloutBuffer(parts.observations, steps, current)
        episodes = self._episodes[group.start : group.stop]
        stepper = wiring.python_stepper(plan)(parts, episodes, buffer, infos.copied, autoreset=True)
        columns = range(group.start * worker.columns_per_env, group.stop * worker.columns_per_env)
        return stepper, partial(self._fragment, stepper, columns)

    def _fragment(self, stepper: EpisodeStepper, columns: range, run: PlayedRun) -> Fragment:
        run.mark_first(stepper.buffer.flags, stepper.alive)
        alive = stepper.complete(run.actions, run.extras)
        ended = NO_EPISODES
        if stepper.ended:
            _, _, returns, lengths = zip(*stepper.ended)
            ended = EndedEpisodes.of(steps=run.finals.steps, envs=run.finals.envs, returns=returns, lengths=lengths)
        rewards = stepper.finish(run.steps)
        packed = SerialInfos(stepper.infos) if stepper.infos else None
        games = None
        if self._scorekeeper.has_news(packed):
            games = self._scorekeeper.games(columns, ended, stepper.last_step)
        return Fragment(
            observations=stepper.buffer.observations,
            finals=run.finals,
            actions=run.actions,
            rewards=rewards,
            flags=stepper.buffer.flags,
            extras=run.extras,
            infos=packed or NO_INFOS,
            ended_episodes=ended,
            alive=alive,
            games=games,
        )
