"""The envs and the policy that one of a pool's workers keeps between tasks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from nbrollout.core.spaces import FlatSpace
from nbrollout.core.task import CallerError
from nbrollout.envs import api_checks, factories, monitor_files, recorders, running_statistics, seeding
from nbrollout.envs.batched import BatchedSimulator, sub_envs
from nbrollout.envs.changes import EnvChange, OldValue
from nbrollout.envs.compiled.base import is_compiled_env
from nbrollout.envs.group import EnvDescription, EnvEntry, EnvGroup, attribute_owner, close_quietly, user_code
from nbrollout.envs.monitor_files import LogUse
from nbrollout.envs.multi_agent import ParallelGame
from nbrollout.envs.running_statistics import Record
from nbrollout.envs.seeding import SeedUse
from nbrollout.policy.acting.own_state import PolicyState
from nbrollout.policy.transfer.receiver import WorkerPolicy
from nbrollout.serialization import Payload, RngRegistry

if TYPE_CHECKING:
    from nbrollout.envs.compiled.programs import ProgramFinder


@dataclass
class UndoLog:
    """What a change has done to `collect`'s envs so far, and so what it takes to undo it."""

    old_values: list[OldValue] = field(default_factory=list)
    has_called: bool = False
    """What a method did can only be undone by making the envs again."""


class EnvRecipe(NamedTuple):
    """How to make each env of a pool, or of an evaluation."""

    factories: Mapping[int, Payload]
    factory_ids: Sequence[int]
    """For each env, the key of its factory."""
    is_batched: bool
    changes: tuple[EnvChange, ...]

    def identity(self, index: int) -> tuple[int, ...]:
        """This is equal for envs that have the same factory and were given the same changes."""
        return self.factory_ids[index], *[id(change.payloads[index]) for change in self.changes]


@dataclass
class Pace:
    """What the compiled loop has learnt in this worker."""

    head: Any = None
    """The `CompiledHead` of its latest run, which the next one uses too if nothing but weights has changed."""
    fault: str = ""
    """Why a head's machine code couldn't be made, if that has happened."""


class PoolWorkerState(EnvGroup):
    """`collect`'s envs, the changes that the user has made to them, and the policy.

    With `Batched`, `entries` holds one simulator, under the index of the first of its envs.
    """

    changes: tuple[EnvChange, ...] = ()
    """What `set_attr` and `call_everywhere` did to `collect`'s envs, and must do to every new copy."""

    _has_opened = False

    def open(self) -> None:
        super().open()
        self._has_opened = True
        env = self.entries[self.setup.indices[0]].env
        observations, actions = api_checks.spaces_of(env)
        self.pace = Pace()
        self.programs: ProgramFinder | None = None
        if self.has_compiled_envs:  # Any other worker starts sooner, and is smaller, without the code for those.
            from nbrollout.envs.compiled import programs

            self.programs = programs.ProgramFinder(self.stats)
        self.agents = _agents_of(env)
        self.columns_per_env = len(self.agents) or 1
        self.flat_spaces = FlatSpace(observations), FlatSpace(actions)
        self.clip = self.flat_spaces[1].clipper()
        self.policy_rngs = PolicyState(seeding.sequence(self.setup.seed, SeedUse.POLICY_GENERATORS, self.context.index))
        self.policy = WorkerPolicy(*self.flat_spaces, self.policy_rngs, self.stats)

    @property
    def has_compiled_envs(self) -> bool:
        return any(is_compiled_env(entry.env) for entry in self.entries.values())

    @property
    def simulator(self) -> BatchedSimulator:
        return self.entries[self.setup.indices[0]].env

    @property
    def recipe(self) -> EnvRecipe:
        """That of `collect`'s envs as they are now."""
        return EnvRecipe(self.env_factories, self.setup.factory_ids, self.setup.is_batched, self.changes)

    def shared_rngs(self) -> list[RngRegistry]:
        # A class exists once per process, so a copy's methods may use the generators of the env that first loaded it.
        return [self.policy_rngs, *[entry.rngs for entry in self.entries.values()]]

    @contextlib.contextmanager
    def borrowed_generators(self, seed: int) -> Iterator[None]:
        """Keeps what the block draws from changing `collect`'s data."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.global_rngs.restoring_with_torch())
            sequence = seeding.sequence(seed, SeedUse.EPISODES)
            for rngs in self.shared_rngs():
                stack.enter_context(rngs.borrowed(sequence))
            yield

    def read_statistics(self) -> list[Record]:
        """The running statistics of `collect`'s envs."""
        return [
            {"env": index + each.position, "kind": each.kind, "number": each.number} | each.read()
            for index, entry in self.entries.items()
            for each in entry.statistics
        ]

    def restore_statistics(self, records: Sequence[Record]) -> None:
        running_statistics.restore({index: entry.statistics for index, entry in self.entries.items()}, records)

    def make_envs(self) -> None:
        if self.setup.is_batched:
            self.make_simulator(seeding.env_seed(self.setup.seed, self.setup.indices[0], 0))
        else:
            super().make_envs()

    def make_simulator(self, seed: int) -> None:
        indices = self.setup.indices
        statistics = self.read_statistics()
        self.close_envs()
        made = self.build(indices[0], lambda source: BatchedSimulator(source, len(indices), seed))
        self.entries[indices[0]] = made
        self.restore_statistics(statistics)

    def build(self, index: int, make: Callable[[Any], Any] = factories.build) -> EnvEntry:
        is_first = not self._has_opened and self.context.restarts == 0
        return self.build_by(self.recipe, index, make, LogUse.BEGIN if is_first else LogUse.CONTINUE)

    def build_own(self, index: int, changes: tuple[EnvChange, ...], log_use: LogUse) -> EnvEntry:
        """A new env or simulator like that of `entries[index]`, with these changes."""
        recipe = self.recipe._replace(changes=changes)
        if not self.setup.is_batched:
            return self.build_by(recipe, index, factories.build, log_use)
        make = partial(
            BatchedSimulator, count=len(self.setup.indices), seed=seeding.env_seed(self.setup.seed, index, 0)
        )
        return self.build_by(recipe, index, make, log_use)

    def build_by(self, recipe: EnvRecipe, index: int, make: Callable[[Any], Any], log_use: LogUse) -> EnvEntry:
        """A new env, on which the recipe's changes have been repeated."""
        factory = recipe.factories[recipe.factory_ids[index]]
        entry = self.build_from(factory, index, partial(monitor_files.build, make, log_use))
        try:
            for change in recipe.changes:
                self.apply(change, entry, UndoLog(), is_repeat=True)
            with user_code(index, "as its wrappers were looked at"):
                entry.statistics = running_statistics.find(entry.env)
                if not isinstance(entry.env, ParallelGame):
                    entry.scores = recorders.attach(entry.env)
        except BaseException:
            close_quietly(entry.env)
            raise
        return entry

    def describe(self, env: Any) -> EnvDescription:
        wrappers = {(each.wrapper, each.kind) for each in running_statistics.find(env)}
        return EnvDescription(
            *api_checks.spaces_of(env),
            statistics_wrappers=wrappers,
            agents=_agents_of(env),
            may_compile=is_compiled_env(env),
        )

    def unpack_options(self, options: Payload | None) -> Any:
        """A copy of a reset's `options` for one env, which may keep or change it."""
        if options is None:
            return None
        with self.slow_section_if(options.needs_tensorflow):
            return options.open(refill=False)

    def live_envs(self) -> Mapping[int, Any]:
        return dict(zip(self.setup.indices, [env for entry in self.entries.values() for env in sub_envs(entry.env)]))

    def get_attribute(self, env: Any, name: str) -> Any:
        """Also looks through vector wrappers, and suggests a similar name if there is no such attribute."""
        return getattr(attribute_owner(env, name), name)

    def apply(self, change: EnvChange, entry: EnvEntry, undo: UndoLog, *, is_repeat: bool = False) -> list[Any]:
        """Makes a change to an env, or to each env of a simulator, and returns a result for each.

        Envs that are one and the same object get the change once between them.
        """
        name = change.name
        when = f"in {name}" if change.is_call else f"as {name} was set"
        if is_repeat and change.is_call:
            when += ", which call_everywhere repeats on a new copy before its first reset"
        envs = sub_envs(entry.env)
        done: dict[int, tuple[Payload, Any]] = {}
        for index, env in enumerate(envs, entry.index):
            if id(env) not in done:
                with user_code(index, when):
                    done[id(env)] = change.payloads[index], self._apply_to_one(change, entry, index, env, undo)
            elif done[id(env)][0] is not change.payloads[index]:
                raise CallerError(ValueError(f"The envs of one simulator share {name!r}, so give one value for all."))
        return [done[id(env)][1] for env in envs]

    def _apply_to_one(self, change: EnvChange, entry: EnvEntry, index: int, env: Any, undo: UndoLog) -> Any:
        name = change.name
        payload = change.payloads[index]
        global_rngs = self.global_rngs
        with self.slow_section_if(payload.needs_tensorflow or not change.is_call):
            owner = attribute_owner(env, name)
            value = payload.open(entry.rngs)
            if not change.is_call:
                undo.old_values.append(OldValue(owner, name))
                return setattr(owner, name, value)
        # A method that draws from the global generators must draw the same in every copy of this env.
        with global_rngs.restoring_with_torch():
            global_rngs.seed(seeding.sequence(self.setup.seed, SeedUse.CALLS, change.number, index))
            before = global_rngs.fingerprint([entry.rngs])
            self.stats.heartbeat += 1
            result = _called(getattr(owner, name), name, value, undo)
            entry.is_unique |= global_rngs.fingerprint([entry.rngs]) != before
        return result


def _agents_of(env: Any) -> tuple[Any, ...]:
    return env.agents if isinstance(env, ParallelGame) else ()


def _called(method: Any, name: str, arguments: tuple[Any, Any], undo: UndoLog) -> Any:
    if not callable(method):
        raise CallerError(TypeError(f"{name} is {method!r:.80}, not a method. To change it, use pool.set_attr."))
    before = undo.has_called
    undo.has_called = True
    try:
        return method(*arguments[0], **arguments[1])
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:
            undo.has_called = before  # The arguments didn't fit, so none of the method's code has run.
        raise
