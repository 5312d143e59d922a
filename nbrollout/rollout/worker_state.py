"""The envs and the policy that one of a pool's workers keeps between tasks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbrollout.envs import api_checks, factories, running_statistics, seeding
from nbrollout.envs.batched import BatchedSimulator, sub_envs
from nbrollout.envs.changes import EnvChange, OldValue
from nbrollout.envs.compiled.programs import ProgramFinder, is_compiled_env
from nbrollout.envs.group import EnvDescription, EnvEntry, EnvGroup, attribute_owner, close_quietly, user_code
from nbrollout.envs.multi_agent import ParallelGame
from nbrollout.envs.seeding import SeedUse
from nbrollout.policy.receiver import WorkerPolicy
from nbrollout.serialization import Payload, RngRegistry
from nbrollout.spaces import FlatSpace
from nbrollout.task import CallerError


@dataclass
class UndoLog:
    """What a change has done to `collect`'s envs so far, and so what it takes to undo it."""

    old_values: list[OldValue] = field(default_factory=list)
    has_called: bool = False
    """What a method did can only be undone by making the envs again."""


class PoolWorkerState(EnvGroup):
    """`collect`'s envs, the changes that the user has made to them, and the policy.

    With `Batched`, `entries` holds one simulator, under the index of the first of its envs.
    """

    changes: tuple[EnvChange, ...] = ()
    """What `set_attr` and `call_everywhere` did to `collect`'s envs, and must do to every new copy."""

    def open(self) -> None:
        super().open()
        observations, actions = api_checks.spaces_of(env := self.entries[self.setup.indices[0]].env)
        self.programs = ProgramFinder(self.stats) if self.has_compiled_envs else None
        self.agents = _agents_of(env)
        self.columns_per_env = len(self.agents) or 1
        self.flat_spaces = FlatSpace(observations), FlatSpace(actions)
        self.clip = self.flat_spaces[1].clipper()
        self.policy_rngs = RngRegistry(seeding.sequence(self.setup.seed, SeedUse.POLICY_GENERATORS, self.context.index))
        self.policy = WorkerPolicy(*self.flat_spaces, self.policy_rngs, self.stats)

    @property
    def has_compiled_envs(self) -> bool:
        return any(is_compiled_env(entry.env) for entry in self.entries.values())

    @property
    def simulator(self) -> BatchedSimulator:
        return self.entries[self.setup.indices[0]].env

    def make_envs(self) -> None:
        if self.setup.is_batched:
            self.make_simulator(seeding.env_seed(self.setup.seed, self.setup.indices[0], 0))
        else:
            super().make_envs()

    def make_simulator(self, seed: int) -> None:
        indices = self.setup.indices
        self.close_envs()
        made = self.build(indices[0], lambda source: BatchedSimulator(source, len(indices), seed))
        self.entries[indices[0]] = made

    def build(self, index: int, make: Callable[[Any], Any] = factories.build) -> EnvEntry:
        """A new env, on which the changes so far have been repeated."""
        entry = super().build(index, make)
        try:
            for change in self.changes:
                self.apply(change, entry, UndoLog(), is_repeat=True)
        except BaseException:
            close_quietly(entry.env)
            raise
        return entry

    def describe(self, env: Any) -> EnvDescription:
        wrappers = running_statistics.find_wrappers([env])
        is_seedable = not self.setup.is_batched or env.takes_seed or not env.ignores_seeds
        return EnvDescription(
            *api_checks.spaces_of(env),
            statistics_wrappers=wrappers,
            is_seedable=is_seedable,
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
        when += ", which call_everywhere repeats on a new copy before its first reset" * (is_repeat and change.is_call)
        envs, done = sub_envs(entry.env), dict[int, tuple[Payload, Any]]()
        for index, env in enumerate(envs, entry.index):
            if id(env) not in done:
                with user_code(index, when):
                    done[id(env)] = change.payloads[index], self._apply_to_one(change, entry, index, env, undo)
            elif done[id(env)][0] is not change.payloads[index]:
                raise CallerError(ValueError(f"The envs of one simulator share {name!r}, so give one value for all."))
        return [done[id(env)][1] for env in envs]

    def _apply_to_one(self, change: EnvChange, entry: EnvEntry, index: int, env: Any, undo: UndoLog) -> Any:
        name, payload, global_rngs = change.name, change.payloads[index], self.global_rngs
        with self.slow_section_if(payload.needs_tensorflow or not change.is_call):
            owner, value = attribute_owner(env, name), payload.open(entry.rngs)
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
    before, undo.has_called = undo.has_called, True
    try:
        return method(*arguments[0], **arguments[1])
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:
            undo.has_called = before  # The arguments didn't fit, so none of the method's code has run.
        raise
