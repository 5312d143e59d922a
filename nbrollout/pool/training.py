"""`TrainingAccess`: what a training run needs of a pool, beyond the calls that users make."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbrollout.data.scores import Scores
from nbrollout.display.observer import DisplayObserver
from nbrollout.envs.changes import EnvChange
from nbrollout.envs.factories import PackedEnvs
from nbrollout.envs.running_statistics import Record
from nbrollout.policy import turns
from nbrollout.pool.collect import CollectScheduler
from nbrollout.pool.core import PoolCore
from nbrollout.pool.evaluate import EpisodeScheduler
from nbrollout.pool.evaluation_task import EvaluationTask
from nbrollout.pool.sync import run_on_all
from nbrollout.rollout.carried_over import CarriedOver, ReadCarriedOver, SetCarriedOver


class TrainingAccess:
    """This is `pool.training`, the only way in which `learn` reaches beneath a pool.

    It doesn't refer to the pool, so that a pool which is dropped ends its workers without waiting for a collection.
    """

    def __init__(
        self, core: PoolCore, collector: CollectScheduler, episodes: EpisodeScheduler, observer: DisplayObserver
    ) -> None:
        self._core = core
        self._collector = collector
        self._episodes = episodes
        self._observer = observer
        self._runs: list[tuple[str, threading.Thread]] = []
        """The name and the thread of each run that is under way. A callback may start one inside another."""
        self.unfinished: Sequence[dict[str, float]] | None = None
        """The history of the latest run, if that was stopped or has failed."""

    @property
    def given_seed(self) -> int | None:
        """The seed that the user chose, if any. One that was drawn is no part of what a checkpoint belongs to."""
        return self._core.given_seed

    @property
    def columns(self) -> int:
        """How many transitions one step of the pool gives: one for each env, or for each agent of each game."""
        return self._core.columns

    @property
    def transition_bytes(self) -> int:
        """The size of one observation and one action."""
        return sum(space.nbytes for space in self._core.flat_spaces)

    @property
    def envs(self) -> PackedEnvs:
        return self._core.envs

    @property
    def changes(self) -> tuple[EnvChange, ...]:
        """What `set_attr` and calls have done to all of the envs, in order."""
        return self._core.sync.log.changes

    def refuse_second_learner(self, name: str) -> None:
        """Raises if another thread is training this pool, or its network in another pool."""
        what = f"A second learner, {name},"
        self._core.refuse_if_trained(what)
        turns.refuse_if_trained(self._core.policy, what)
        for other, thread in list(self._runs):
            if thread is not threading.current_thread():
                raise RuntimeError(f"{what} would spoil {other}, which another thread is running on this pool.")

    def policy_reader(self) -> Callable[[], object]:
        """A function that gives the pool's present policy, and doesn't keep the pool alive."""
        core = self._core
        return lambda: core.policy

    def claim_for_job(self, job: turns.Turns) -> None:
        """From now until `release_from_job`, other threads take turns with the job, and can't change the pool."""
        self.refuse_second_learner(job.name)
        if self._runs or self._core.turns is not None:
            raise RuntimeError(f"A second learner, {job.name}, can't start on this pool from inside the first.")
        self._core.call("learn.start", lambda: None)  # A pool that is closed or streaming raises here.
        job.begin()
        self._core.turns = job

    def release_from_job(self, job: turns.Turns) -> None:
        if self._core.turns is job:
            self._core.turns = None
        job.end()

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[None]:
        """Marks the block as a run on this pool."""
        self.refuse_second_learner(name)
        run = name, threading.current_thread()
        # The pool's own progress bar would flicker above the curve, or show up in spite of progress=False.
        shows_progress = self._observer.progress
        self._observer.progress = False
        self.unfinished = None
        try:
            self._runs.append(run)
            yield
        finally:
            self._runs = [each for each in self._runs if each is not run]
            self._observer.progress = shows_progress

    def leave_unfinished(self, history: Sequence[dict[str, float]]) -> None:
        """Makes this history `pool.partial`, in place of whatever the run's last call had finished."""
        self._episodes.partial = lambda: None
        self.unfinished = history

    def publish_policy(self) -> None:
        """Tells whoever watches the pool that an update is whole. It costs nothing if nobody does."""
        self._core.publish_policy()

    def score(
        self,
        candidates: Any,
        *,
        episodes: int = 1,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool = False,
        task: EvaluationTask | None = None,
    ) -> Scores:
        """Like `pool.evaluate`, but with arrays of `[candidates, episodes]`, and on the envs of `task` if given."""
        return self._episodes.score(
            candidates, episodes, seed=seed, max_steps=max_steps, deterministic=deterministic, task=task
        )

    def evaluation_task(self, env: Any, changes: Sequence[EnvChange]) -> EvaluationTask:
        """What `score` can play on: `env`, or if that is None the pool's own envs with exactly these `changes`."""
        return EvaluationTask(self._core, env, changes)

    def reseed(self, seed: int) -> None:
        """Like `pool.reset(seed)`, except that `given_seed` stays the user's."""

        def reset() -> None:
            self._core.seed = seed
            self._episodes.unseeded_calls = 0
            self._collector.reset(seed, None)

        self._core.call("reset", reset)

    def read_statistics(self) -> list[Record] | None:
        """The running statistics of normalising wrappers in `collect`'s envs, as plain data. None if there are none."""
        statistics = self._core.statistics
        return self._core.call("get_attr", statistics.read) if statistics.has_any else None

    def restore_statistics(self, records: Sequence[Record] | None) -> None:
        """Takes what `read_statistics` gave, also in another pool. An env with none of its own gets those of all."""
        statistics = self._core.statistics
        if statistics.has_any:
            self._core.call("set_attr", lambda: statistics.restore(records))

    def read_carried_over(self) -> list[CarriedOver]:
        """For each env that the user wrote, the numbers that it keeps from one episode to the next."""
        core = self._core
        has_own_code = any(" code #" in text for description in core.envs.descriptions for text in description.values())
        if not has_own_code:
            return []
        return list(core.call("get_attr", lambda: run_on_all(core.supervisor, ReadCarriedOver())))

    def restore_carried_over(self, values: Sequence[CarriedOver]) -> None:
        core = self._core
        core.call("set_attr", lambda: run_on_all(core.supervisor, SetCarriedOver(values)))
