"""Everything that one of a pool's workers keeps between tasks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from nbrollout import serialization
from nbrollout.envs import api_checks, factories, seeding, tf_seeds
from nbrollout.envs.batched import BatchedSimulator, SingleEnvAdapter
from nbrollout.envs.changes import EnvChange, OldValue
from nbrollout.envs.group import EnvEntry, EnvGroup, close_quietly, holder_of, user_code
from nbrollout.envs.seeding import SeedUse
from nbrollout.policy.receiver import WorkerPolicy
from nbrollout.spaces import FlatSpace
from nbrollout.task import CallerError, Isolation, WorkerContext


@dataclass(frozen=True)
class PoolWorkerSetup:
    seed: int
    indices: range
    """The envs that this worker steps in `collect`."""
    kinds: Sequence[int]
    """For every env of the pool, the number of its recipe."""
    is_batched: bool


@dataclass
class UndoLog:
    """What a change has done to the live envs so far, and so what it takes to undo it."""

    old_values: list[OldValue] = field(default_factory=list)
    has_called: bool = False
    """What a method did can only be undone by making the envs again."""


class PoolWorkerState:
    def __init__(
        self, context: WorkerContext, setup: PoolWorkerSetup, env_factories: Mapping[int, serialization.Payload]
    ) -> None:
        self.context, self.setup, self.env_factories = context, setup, dict(env_factories)
        self.group = EnvGroup(context, setup.seed)
        self.changes: tuple[EnvChange, ...] = ()
        """What `set_attr` and `call_everywhere` did to the live envs, and must do to every new copy."""
        self.spares: list[EnvEntry] = []
        """Copies for `episodes` and `evaluate`."""
        self.policy_rngs = serialization.RngRegistry(
            seeding.sequence(setup.seed, SeedUse.POLICY_GENERATORS, context.index)
        )
        self.flat_spaces: tuple[FlatSpace, FlatSpace]
        self.policy: WorkerPolicy
        self.collector: Any = None
        self.player: Any = None
        self.updater: Any = None

    def open(self) -> None:
        setup, context = self.setup, self.context
        if context.isolation is Isolation.OWN_PROCESS:
            tf_seeds.seed(seeding.sequence(setup.seed, SeedUse.TENSORFLOW, context.index, context.restarts))
        self._make_envs()
        observations, actions = self.spaces()[0]
        self.flat_spaces = FlatSpace(observations), FlatSpace(actions)
        self.policy = WorkerPolicy(*self.flat_spaces, self.policy_rngs, context.stats)

    def make_envs_again(self) -> None:
        self.collector.forget_envs()
        self.player.spares.clear()
        self.group.close()
        self._make_envs()

    def _make_envs(self) -> None:
        setup = self.setup
        if setup.is_batched:
            self.make_simulator(seeding.env_seed(setup.seed, setup.indices[0], 0))
        else:
            for index in setup.indices:
                self.group.entries[index] = self.build(index, factories.build)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        tf_seeds.take_over()
        with self.group.globals.in_use():
            yield

    def spaces(self) -> list[tuple[gym.Space, gym.Space]]:
        pairs = self.group.each("as its spaces were read", api_checks.spaces_of)
        return pairs * len(self.setup.indices) if self.setup.is_batched else pairs

    def build(self, index: int, make: Callable[[Any], Any], indices: Sequence[int] = ()) -> EnvEntry:
        """A new env, with what `set_attr` and `call_everywhere` have done."""

        def seeded(source: Any) -> Any:
            tf_seeds.take_over()
            return make(source)

        entry = self.group.build(index, self.env_factories[self.setup.kinds[index]], seeded)
        try:
            for change in self.changes:
                self.apply(change, entry, indices or [index], is_repeat=True)
        except BaseException:
            close_quietly(entry.env)
            raise
        return entry

    def make_simulator(self, seed: int) -> None:
        indices = self.setup.indices
        self.group.close()
        made = self.build(indices[0], lambda source: BatchedSimulator(source, len(indices), seed), indices)
        self.group.entries[indices[0]] = made

    def live_envs(self) -> list[tuple[int, Any]]:
        """Each index with the object that has its attributes. The envs of a native simulator all share one."""
        if not self.setup.is_batched:
            return [(index, entry.env) for index, entry in self.group.entries.items()]
        (entry,) = self.group.entries.values()
        return list(zip(self.setup.indices, _parts(entry.env)))

    def apply(
        self,
        change: EnvChange,
        entry: EnvEntry,
        indices: Sequence[int],
        traces: UndoLog | None = None,
        *,
        is_repeat: bool = False,
    ) -> list[Any]:
        """Gives a result for each of `indices`. Envs that share one simulator get the change once between them."""
        name, stats, traces = change.name, self.context.stats, traces or UndoLog()
        when = f"in {name}" if change.is_call else f"as {name} was set"
        when += ", which call_everywhere repeats on a new copy before its first reset" * (is_repeat and change.is_call)
        envs, done = _parts(entry.env), dict[int, tuple[serialization.Payload, Any]]()
        for index, env in zip(indices, envs):
            payload, result = change.payloads[index], None
            if id(env) in done:
                if done[id(env)][0] is not payload:
                    raise CallerError(
                        ValueError(f"The envs of one simulator share {name!r}, so give one value for all.")
                    )
                continue
            with user_code(index, when):
                with (
                    stats.slow_section() if payload.needs_tensorflow or not change.is_call else contextlib.nullcontext()
                ):
                    holder, value = holder_of(env, name), payload.open(entry.rngs)
                    if not change.is_call:
                        traces.old_values.append(OldValue(holder, name))
                        setattr(holder, name, value)
                if change.is_call:
                    # A method that draws from the global generators must draw the same in every copy of this env.
                    with self.group.globals.lent():
                        self.group.globals.seed(seeding.sequence(self.setup.seed, SeedUse.CALLS, change.number, index))
                        before = self.group.globals.mark([entry.rngs])
                        stats.heartbeat += 1
                        result = _called(getattr(holder, name), name, value, traces)
                        entry.is_unique |= self.group.globals.mark([entry.rngs]) != before
            done[id(env)] = payload, result
        return [done[id(env)][1] for env in envs]

    def close(self) -> None:
        with contextlib.suppress(Exception), self.working():
            self.group.close()
            while self.spares:
                close_quietly(self.spares.pop().env)


def _called(method: Any, name: str, arguments: tuple[Any, Any], traces: UndoLog) -> Any:
    if not callable(method):
        raise CallerError(TypeError(f"{name} is {method!r:.80}, not a method. To change it, use pool.set_attr."))
    before, traces.has_called = traces.has_called, True
    try:
        return method(*arguments[0], **arguments[1])
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:
            traces.has_called = before  # The arguments didn't fit, so none of the method's code has run.
        raise


def _parts(env: Any) -> list[Any]:
    simulator = env.simulator if isinstance(env, SingleEnvAdapter) else env
    if not isinstance(simulator, BatchedSimulator):
        return [env]
    inner = getattr(simulator.env, "unwrapped", None)
    return list(inner.envs) if isinstance(inner, gym.vector.SyncVectorEnv) else [simulator.env] * simulator.count
