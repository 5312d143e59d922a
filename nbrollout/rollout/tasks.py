"""A pool's worker, and the tasks that only a pool sends to it. They are made in the notebook and run in the worker."""

import contextlib
import importlib
import io
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from nbrollout import serialization
from nbrollout.data.fragment import Fragments
from nbrollout.envs.changes import EnvChange
from nbrollout.envs.compiled.layout import NotCompilable
from nbrollout.envs.compiled.programs import ProgramFinder
from nbrollout.envs.group import user_code
from nbrollout.envs.tasks import EnvTask
from nbrollout.platform import system
from nbrollout.policy.receiver import PolicyUpdate
from nbrollout.rollout.batched import BatchedCollector
from nbrollout.rollout.change_applier import ChangeApplier
from nbrollout.rollout.collector import Collector, ResetState
from nbrollout.rollout.compiled import CompiledCollector
from nbrollout.rollout.episode_runner import EpisodeOptions, EpisodeRunner
from nbrollout.rollout.eval_envs import EvalEnvCache
from nbrollout.rollout.serial_collector import SerialCollector
from nbrollout.rollout.shared_candidates import Address, memory_at
from nbrollout.rollout.worker_state import PoolWorkerState
from nbrollout.task import Isolation, UserCodeError, WorkerContext


class PoolWorker(PoolWorkerState):
    """A worker's envs and policy, together with the objects that do each of the pool's calls on them."""

    def open(self) -> None:
        self._eval_envs = EvalEnvCache(self)
        super().open()
        for module in self.setup.imports:  # This overlaps with the notebook's conversion of the network.
            with contextlib.suppress(ImportError):  # The notebook gets the same error, and picks another engine.
                importlib.import_module(module)
        kind = BatchedCollector if self.setup.is_batched else CompiledCollector if self.programs else SerialCollector
        self.collector: Collector = kind(self)
        self.episode_runner = EpisodeRunner(self, self._eval_envs)
        self.change_applier = ChangeApplier(self, self.collector, self._eval_envs)
        if self.context.isolation is Isolation.OWN_PROCESS:
            system.release_free_memory()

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


@dataclass(frozen=True)
class AddEnvFactory(EnvTask):
    """Gives a worker the factory of another worker's env, so that it can run episodes on a copy of that env."""

    factory_id: int
    env_factory: serialization.Payload

    def run_on(self, worker: PoolWorker) -> None:
        worker.env_factories[self.factory_id] = self.env_factory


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

    def run_on(self, worker: PoolWorker) -> None:
        worker.hand_envs_to_user()
        worker.change_applier.sync(self.numbers, self.new, self.accepted)


class Compile(EnvTask):
    """Compiles `collect`'s envs as they are now. It returns a list with the reason, if they must run in Python."""

    def run_on(self, worker: PoolWorker) -> list[str]:
        envs = list(worker.live_envs().values())
        try:
            with user_code(worker.setup.indices[0], "as it was compiled"):
                (worker.programs or ProgramFinder(worker.stats)).find(envs)
        except UserCodeError as error:
            if not isinstance(error.__cause__, NotCompilable):
                raise
            return [str(error.__cause__)]
        return []


class CommitChange(EnvTask):
    """Says that every worker has accepted the last change, and returns each env's result of it."""

    def run_on(self, worker: PoolWorker) -> list[Any]:
        return worker.change_applier.commit()


@dataclass
class Collect(EnvTask, serialization.Compact):
    """Resets the envs if `reset_state` calls for it, and then collects. With zero steps, it only resets."""

    reset_state: ResetState
    steps: int
    options: serialization.Payload | None = None

    def to_plain(self) -> Any:
        return None if self.options else (tuple(self.reset_state), self.steps)

    @classmethod
    def from_plain(cls, plain: Any, *frames: Any) -> "Collect":
        return cls(ResetState(*plain[0]), plain[1])

    def run_on(self, worker: PoolWorker) -> Fragments:
        worker.collector.reset_if_needed(self.reset_state, self.options)
        return Fragments(worker.collector.collect(self.steps) if self.steps else ())


@dataclass(frozen=True)
class JobResults(serialization.Compact):
    """The reply to `RunEpisodes`: each job's `Episode` or return, the time they took, and warnings by topic."""

    found: list[Any]
    seconds: float
    anomalies: dict[str, str]

    def to_plain(self) -> Any:
        return super().to_plain() if type(self.found[0]) is float else None


@dataclass(frozen=True)
class RunEpisodes(EnvTask, serialization.Compact):
    """Runs whole episodes. With `candidates`, which start at the first job's, it keeps only their returns."""

    options: EpisodeOptions
    jobs: range
    candidates: np.ndarray | None
    place: tuple[Address, int] | None = None
    """Where the candidates are in `SharedCandidates`, if they need not be sent."""

    def to_plain(self) -> Any:
        if (rows := self.candidates) is None or not rows.size or self.options.reset_options is not None:
            return None
        jobs = self.jobs.start, self.jobs.stop
        return tuple(vars(self.options).values()), jobs, rows.shape, rows.dtype.str, self.place

    def large_frames(self) -> list[memoryview]:
        return [] if self.place else [np.ascontiguousarray(self.candidates).reshape(-1).view(np.uint8).data]

    @classmethod
    def from_plain(cls, plain: Any, *frames: Any) -> "RunEpisodes":
        options, jobs, shape, dtype, place = plain
        memory, offset = (memory_at(place[0]), place[1]) if place else (frames[0], 0)
        return cls(EpisodeOptions(*options), range(*jobs), np.ndarray(shape, dtype, memory, offset))

    def run_on(self, worker: PoolWorker) -> JobResults:
        began = perf_counter()
        results = worker.episode_runner.run(self.options, self.jobs, self.candidates)
        return JobResults(results, perf_counter() - began, worker.episode_runner.anomalies)
