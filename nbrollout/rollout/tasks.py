"""What a pool asks of its workers."""

import contextlib
import importlib
import io
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import gymnasium as gym
import numpy as np

from nbrollout import serialization
from nbrollout.envs import running_statistics
from nbrollout.envs.changes import EnvChange
from nbrollout.envs.group import holder_of, user_code
from nbrollout.errors import TransferError
from nbrollout.policy.receiver import PolicyUpdate
from nbrollout.rollout.buffer import Fragment
from nbrollout.rollout.change_applier import ChangeApplier
from nbrollout.rollout.collector import BatchedCollector, ResetState, SerialCollector
from nbrollout.rollout.episode_runner import EpisodeOptions, EpisodeRunner
from nbrollout.rollout.worker_state import PoolWorkerSetup, PoolWorkerState
from nbrollout.task import Isolation, UserCodeError, WorkerContext


@dataclass(frozen=True)
class CreatePoolWorker:
    setup: PoolWorkerSetup
    env_factories: Mapping[int, serialization.Payload]
    imports: tuple[str, ...]
    """Made now, while the notebook is busy converting."""

    def run(self, context: WorkerContext) -> None:
        if context.state is not None:
            context.state.close()
        context.state = worker = PoolWorkerState(context, self.setup, self.env_factories)
        with worker.working(), context.stats.slow_section():
            worker.open()
            for module in self.imports:
                with contextlib.suppress(ImportError):  # The notebook meets it too, and picks another engine.
                    importlib.import_module(module)
        worker.collector = (BatchedCollector if self.setup.is_batched else SerialCollector)(worker)
        worker.player, worker.updater = EpisodeRunner(worker), ChangeApplier(worker)


@dataclass(frozen=True)
class DescribePoolEnvs:
    """Gives each env's spaces, the wrappers that keep running statistics, and whether seeds work."""

    def run(self, context: WorkerContext) -> tuple[list[tuple[gym.Space, gym.Space]], set[tuple[str, bool]], bool]:
        worker: PoolWorkerState = context.state
        keepers = running_statistics.keepers(entry.env for entry in worker.group.entries.values())
        simulators = [entry.env for entry in worker.group.entries.values() if worker.setup.is_batched]
        return worker.spaces(), keepers, all(each.takes_seed or not each.ignores_seeds for each in simulators)


@dataclass(frozen=True)
class AddEnvFactory:
    kind: int
    env_factory: serialization.Payload

    def run(self, context: WorkerContext) -> None:
        context.state.env_factories[self.kind] = self.env_factory


@dataclass(frozen=True)
class LoadPolicy:
    update: PolicyUpdate
    is_new: bool

    def run(self, context: WorkerContext) -> None:
        worker: PoolWorkerState = context.state
        began = perf_counter()
        try:
            with worker.working(), context.stats.slow_section() if self.update.is_heavy else contextlib.nullcontext():
                if self.is_new:
                    self._probe(worker)
                worker.policy.apply(self.update)
                if self.is_new:
                    worker.policy.load()
        except TransferError:
            raise
        except Exception as error:
            raise UserCodeError("the policy", "as it was loaded") from error
        context.stats.transfer_seconds += perf_counter() - began

    def _probe(self, worker: PoolWorkerState) -> None:
        may_mute = worker.context.isolation is not Isolation.THREAD
        with worker.group.globals.borrowed(), contextlib.ExitStack() as muted:
            if may_mute:
                muted.enter_context(contextlib.redirect_stdout(io.StringIO()))
            worker.policy.probe(self.update, len(worker.setup.indices))


@dataclass(frozen=True)
class SyncOnly:
    """Is sent for the sake of the briefing that goes before it."""

    def run(self, context: WorkerContext) -> None:
        pass


@dataclass(frozen=True)
class FollowChanges:
    """Has the arguments of `ChangeApplier.follow`."""

    numbers: tuple[int, ...]
    new: tuple[EnvChange, ...]
    accepted: int

    def run(self, context: WorkerContext) -> None:
        with context.state.working():
            context.state.updater.follow(self.numbers, self.new, self.accepted)


@dataclass(frozen=True)
class FinishChange:
    def run(self, context: WorkerContext) -> list[Any]:
        return context.state.updater.finish()


@dataclass(frozen=True)
class GetOrCall:
    """Reads an attribute of each live env; or calls it, given `arguments`."""

    name: str
    arguments: serialization.Payload | None = None

    def run(self, context: WorkerContext) -> list[Any]:
        worker: PoolWorkerState = context.state
        envs, found = worker.live_envs(), {}
        with worker.working():
            for index, env in envs:
                context.stats.heartbeat += 1
                if id(env) not in found:
                    with user_code(index, f"in {self.name}"):
                        found[id(env)] = self._of(holder_of(env, self.name), context)
        return [found[id(env)] for _, env in envs]

    def _of(self, holder: Any, context: WorkerContext) -> Any:
        value = getattr(holder, self.name)
        if self.arguments is None or not callable(value):
            return value
        with context.stats.slow_section() if self.arguments.needs_tensorflow else contextlib.nullcontext():
            args, kwargs = self.arguments.open(refill=False)
        return value(*args, **kwargs)


@dataclass(frozen=True)
class Collect:
    reset_state: ResetState
    steps: int
    """With none, the envs only start the course."""

    def run(self, context: WorkerContext) -> list[Fragment]:
        worker: PoolWorkerState = context.state
        with worker.working():
            worker.collector.follow(self.reset_state)
            return worker.collector.collect(self.steps) if self.steps else []


@dataclass(frozen=True)
class RunEpisodes:
    """Gives the results, the seconds that they took, and warnings about the data by topic."""

    rules: EpisodeOptions
    jobs: range
    candidates: np.ndarray | None

    def run(self, context: WorkerContext) -> tuple[list[Any], float, dict[str, str]]:
        worker: PoolWorkerState = context.state
        began = perf_counter()
        with worker.working():
            results = worker.player.play(self.rules, self.jobs, self.candidates)
        return results, perf_counter() - began, worker.player.anomalies
