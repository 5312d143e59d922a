"""A pool's worker, and the tasks that only a pool sends to it. They are made in the notebook and run in the worker."""

import contextlib
import gc
import importlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from nbrollout import serialization
from nbrollout.core.task import Isolation, UserCodeError, WorkerContext
from nbrollout.data.fragment import Fragments
from nbrollout.envs import env_state
from nbrollout.envs.changes import EnvChange
from nbrollout.envs.group import EnvDescription, user_code
from nbrollout.envs.running_statistics import Record
from nbrollout.envs.tasks import AttrOperation, EnvAttr, EnvTask
from nbrollout.platform import system
from nbrollout.policy.transfer.receiver import PolicyUpdate
from nbrollout.rollout.change_applier import ChangeApplier, Comparison
from nbrollout.rollout.collector import Collector, ResetState
from nbrollout.rollout.episodes.eval_envs import EvalEnvCache, FrozenStatistics
from nbrollout.rollout.episodes.options import EpisodeOptions
from nbrollout.rollout.plan import CompileResult
from nbrollout.rollout.shared_candidates import Address, memory_at
from nbrollout.rollout.worker_state import EnvRecipe, PoolWorkerState

if TYPE_CHECKING:
    from nbrollout.rollout.episodes.runner import EpisodeRunner

_MAX_SETTING_BYTES = 32 << 20


class PoolWorker(PoolWorkerState):
    """A worker's envs and policy, together with the objects that do each of the pool's calls on them."""

    def open(self) -> None:
        self._eval_envs = EvalEnvCache(self)
        self.evaluation_envs = EvalEnvCache(self)
        """The copies on which a run's evaluation is played, if its envs differ from the pool's present ones."""
        super().open()
        self.has_statistics = any(entry.statistics for entry in self.entries.values())
        self.frozen_statistics: FrozenStatistics = {}
        for module in self.setup.imports:  # This overlaps with the notebook's conversion of the network.
            with contextlib.suppress(ImportError):  # The notebook gets the same error, and picks another engine.
                importlib.import_module(module)
        self.collector = Collector(self)
        self.runners: dict[bool, EpisodeRunner] = {}
        self.change_applier = ChangeApplier(self, self.collector, self._eval_envs)
        if self.context.isolation is Isolation.OWN_PROCESS:
            gc.collect()  # Imports leave garbage, and the objects of a first collect can take its place.

    def runner(self, *, on_evaluation_envs: bool) -> "EpisodeRunner":
        """What plays whole episodes. A worker that only collects doesn't import it."""
        if on_evaluation_envs not in self.runners:
            from nbrollout.rollout.episodes.runner import EpisodeRunner

            envs = self.evaluation_envs if on_evaluation_envs else self._eval_envs
            self.runners[on_evaluation_envs] = EpisodeRunner(self, envs)
        return self.runners[on_evaluation_envs]

    def live_envs(self) -> Mapping[int, Any]:
        self.hand_envs_to_user()
        return super().live_envs()

    def hand_envs_to_user(self) -> None:
        """Call this before the user's code reads or changes `collect`'s envs."""
        self.collector.update_envs()
        if self.programs:
            self.programs.forget()

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self.hand_envs_to_user()
        super().close()
        with contextlib.suppress(Exception), self.running_task():
            self._eval_envs.clear()
            self.evaluation_envs.clear()


@dataclass(frozen=True)
class AddEnvFactory(EnvTask):
    """Gives a worker the factory of another worker's env, so that it can run episodes on a copy of that env."""

    factory_id: int
    env_factory: serialization.Payload

    def run_on(self, worker: PoolWorker) -> None:
        worker.env_factories[self.factory_id] = self.env_factory


@dataclass(frozen=True, eq=False)
class SetEvaluationEnvs(EnvTask):
    """Replaces the envs of evaluation, and closes the copies of the earlier ones."""

    recipe: EnvRecipe | None
    are_the_pools: bool = True
    """Whether the recipe has the pool's own factories."""

    def run_on(self, worker: PoolWorker) -> None:
        worker.evaluation_envs.clear()
        worker.evaluation_envs = EvalEnvCache(worker, self.recipe, are_the_pools=self.are_the_pools)
        worker.runners.pop(True, None)


class DescribeEvaluationEnvs(EnvTask):
    """Returns a description of an env from each factory of the evaluation."""

    def run_on(self, worker: PoolWorker) -> list[EnvDescription]:
        return worker.runner(on_evaluation_envs=True).describe_envs()


class ReadStatistics(EnvTask):
    """Returns the running statistics of `collect`'s envs."""

    def run_on(self, worker: PoolWorker) -> list[Record]:
        return worker.read_statistics()


@dataclass(frozen=True)
class RestoreStatistics(EnvTask):
    """Sets the running statistics of `collect`'s envs."""

    records: Sequence[Record]

    def run_on(self, worker: PoolWorker) -> None:
        worker.restore_statistics(self.records)


@dataclass(frozen=True, eq=False)
class FreezeStatistics(EnvTask):
    """Sets the running statistics with which whole episodes are played."""

    frozen: FrozenStatistics

    def run_on(self, worker: PoolWorker) -> None:
        worker.frozen_statistics = self.frozen


@dataclass(frozen=True)
class LoadPolicy(EnvTask):
    """Brings the worker's policy up to date. A policy that the user has just assigned is tried out first."""

    update: PolicyUpdate
    is_new: bool

    def run_on(self, worker: PoolWorker) -> None:
        began = perf_counter()
        with user_code("the policy", "as it was loaded"), worker.slow_section_if(self.update.is_heavy):
            if self.is_new:
                # The trial must draw none of the real run's numbers, nor print. A thread shares the notebook's stdout.
                is_thread = worker.context.isolation is Isolation.THREAD
                muted = contextlib.nullcontext() if is_thread else contextlib.redirect_stdout(io.StringIO())
                with worker.global_rngs.restoring(), muted:
                    worker.policy.probe(self.update, len(worker.setup.indices) * worker.columns_per_env)
            worker.policy.apply(self.update)
            if self.is_new:
                worker.policy.load()
                if worker.context.isolation is Isolation.OWN_PROCESS:
                    system.release_free_memory()
        if not self.is_new:  # A new policy's imports and trial are set-up, and would swamp the time of a short run.
            worker.stats.transfer_seconds += perf_counter() - began


@dataclass
class LoadWeights(serialization.Compact):
    """Takes the place of `LoadPolicy` when nothing has changed but the joined weights of one network or both."""

    actor: bytes | None
    critic: bytes | None

    def run(self, context: WorkerContext) -> None:
        context.state.policy.set_weights(self.actor, self.critic)


@dataclass(frozen=True)
class SyncChanges(EnvTask):
    """Applies or undoes `set_attr` and `call_everywhere`. Its fields are the arguments of `ChangeApplier.sync`."""

    numbers: tuple[int, ...]
    new: tuple[EnvChange, ...]
    accepted: int
    watched_call: int

    def run_on(self, worker: PoolWorker) -> None:
        worker.hand_envs_to_user()
        worker.change_applier.sync(self.numbers, self.new, self.accepted, self.watched_call)


@dataclass(frozen=True)
class CallAndWatch(EnvTask):
    """Calls a method of each of `collect`'s envs. It returns their results, and whether it changed their settings."""

    name: str
    arguments: Sequence[serialization.Payload]
    """For every env of the pool, the pickled `(args, kwargs)`."""

    def run_on(self, worker: PoolWorker) -> tuple[list[Any], bool]:
        from nbrollout.envs.side_effects import may_write_out

        worker.hand_envs_to_user()
        before = self._states(worker)
        results = EnvAttr(AttrOperation.CALL_OR_GET, self.name, list(enumerate(self.arguments))).run_on(worker)
        worker.change_applier.has_run_watched_call = True
        after = self._states(worker)
        if after == before:
            return results, False
        # A call that fills an env with data is no setting, and repeating it on a copy could take all the memory.
        growth = max(new.size - old.size if old and new else 0 for old, new in zip(before, after))
        is_setting = growth < _MAX_SETTING_BYTES
        return results, is_setting and not any(may_write_out(env, self.name) for env in worker.live_envs().values())

    def _states(self, worker: PoolWorker) -> list[env_state.Digest | None]:
        if self.name == "render":  # It may open a window or keep a frame, which is no part of the task.
            return []
        with worker.stats.slow_section():
            return [env_state.digest(entry.env) for entry in worker.entries.values()]


@dataclass(frozen=True)
class CompareChanges(EnvTask):
    """Tells whether two lists of changes have the same effect. Its fields are those of `ChangeApplier.compare`."""

    one: Sequence[int]
    other: Sequence[int]
    new: tuple[EnvChange, ...]

    def run_on(self, worker: PoolWorker) -> Comparison:
        return worker.change_applier.compare(self.one, self.other, self.new)


class Compile(EnvTask):
    """Compiles `collect`'s envs as they are now."""

    def run_on(self, worker: PoolWorker) -> CompileResult:
        from nbrollout.envs.compiled.layout import NotCompilable
        from nbrollout.envs.compiled.programs import ProgramFinder

        envs = list(worker.live_envs().values())
        programs = worker.programs or ProgramFinder(worker.stats)
        programs.try_again()
        try:
            with user_code(worker.setup.indices[0], "as it was compiled"):
                return CompileResult("", programs.find(envs).layout.mask_width > 0)
        except UserCodeError as error:
            if not isinstance(error.__cause__, NotCompilable):
                raise
            programs.redos.fallback = str(error.__cause__)
            return CompileResult(programs.redos.fallback)


class CommitChange(EnvTask):
    """Says that every worker has accepted the last change, and returns each env's result of it."""

    def run_on(self, worker: PoolWorker) -> list[Any]:
        return worker.change_applier.commit()


@dataclass
class Collected(serialization.Compact):
    """The reply to `Collect`."""

    fragments: Fragments
    plan: tuple[Any, ...]
    """The fields of the `Plan` that was carried out. As a plain tuple, they are quicker to send."""

    def to_plain(self, frames: list[Any]) -> Any:
        plain = self.fragments.to_plain(frames)
        return None if plain is None else (plain, self.plan)

    @classmethod
    def from_plain(cls, plain: Any, *frames: Any) -> "Collected":
        return cls(Fragments.from_plain(plain[0], *frames), plain[1])


@dataclass
class Collect(EnvTask, serialization.Compact):
    """Resets the envs if `reset_state` calls for it, and then collects. With zero steps, it only resets."""

    reset_state: ResetState
    steps: int
    options: serialization.Payload | None = None

    def to_plain(self, frames: list[Any]) -> Any:
        return None if self.options else (tuple(self.reset_state), self.steps)

    @classmethod
    def from_plain(cls, plain: Any, *frames: Any) -> "Collect":
        return cls(ResetState(*plain[0]), plain[1])

    def run_on(self, worker: PoolWorker) -> Collected | None:
        worker.collector.reset_if_needed(self.reset_state, self.options)
        if not self.steps:
            return None
        fragments, plan = worker.collector.collect(self.steps)
        if worker.has_statistics:
            fragments[-1] = fragments[-1]._replace(statistics=worker.read_statistics())
        return Collected(Fragments(fragments), tuple(plan))


@dataclass(frozen=True)
class JobResults(serialization.Compact):
    """The reply to `RunEpisodes`: each job's `Episode` or score, the time they took, and warnings by topic."""

    found: list[Any]
    seconds: float
    anomalies: dict[str, str]
    fallback: str
    """Why the worker runs its compiled envs in Python, if it does."""

    def to_plain(self, frames: list[Any]) -> Any:
        return super().to_plain(frames) if type(self.found[0]) in (float, tuple) else None


@dataclass(frozen=True)
class RunEpisodes(EnvTask, serialization.Compact):
    """Runs whole episodes. With `candidates`, which start at the first job's, it keeps only their scores."""

    options: EpisodeOptions
    jobs: range
    candidates: np.ndarray | None
    place: tuple[Address, int] | None = None
    """Where the candidates are in `SharedCandidates`, if they need not be sent."""

    def to_plain(self, frames: list[Any]) -> Any:
        rows = self.candidates
        if rows is None or not rows.size or self.options.reset_options is not None:
            return None
        if not self.place:
            frames.append(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
        jobs = self.jobs.start, self.jobs.stop
        return tuple(vars(self.options).values()), jobs, rows.shape, rows.dtype.str, self.place

    @classmethod
    def from_plain(cls, plain: Any, *frames: Any) -> "RunEpisodes":
        options, jobs, shape, dtype, place = plain
        memory = memory_at(place[0]) if place else frames[0]
        offset = place[1] if place else 0
        return cls(EpisodeOptions(*options), range(*jobs), np.ndarray(shape, dtype, memory, offset))

    def run_on(self, worker: PoolWorker) -> JobResults:
        began = perf_counter()
        runner = worker.runner(on_evaluation_envs=self.options.uses_evaluation_envs)
        runner.frozen_statistics = worker.frozen_statistics
        results = runner.run(self.options, self.jobs, self.candidates)
        fallback = worker.programs.redos.fallback if worker.programs else ""
        return JobResults(results, perf_counter() - began, runner.anomalies, fallback)
