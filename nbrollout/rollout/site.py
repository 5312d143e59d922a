"""Everything that one of a pool's workers keeps between tasks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from nbrollout import transfer
from nbrollout.place import Place, Refusal, Sharing
from nbrollout.policy import tf_seeds
from nbrollout.policy.holder import Holder
from nbrollout.rollout import contract, seeding, sources
from nbrollout.rollout.changes import Change, OldValue
from nbrollout.rollout.group import EnvGroup, Member, blamed, close_quietly, holder_of
from nbrollout.rollout.seeding import Use
from nbrollout.rollout.simulator import Alone, Simulator
from nbrollout.spaces import Layout


@dataclass(frozen=True)
class Setup:
    seed: int
    indices: range
    """The envs that this worker steps in `collect`."""
    kinds: Sequence[int]
    """For every env of the pool, the number of its recipe."""
    is_batched: bool


@dataclass
class Traces:
    """What a change has done to the live envs so far, and so what it takes to undo it."""

    old_values: list[OldValue] = field(default_factory=list)
    has_called: bool = False
    """What a method did can only be undone by making the envs again."""


class Site:
    def __init__(self, place: Place, setup: Setup, recipes: Mapping[int, transfer.Parcel]) -> None:
        self.place, self.setup, self.recipes = place, setup, dict(recipes)
        self.group = EnvGroup(place, setup.seed)
        self.changes: tuple[Change, ...] = ()
        """What `set_attr` and `call_everywhere` did to the live envs, and must do to every new copy."""
        self.spares: list[Member] = []
        """Copies for `episodes` and `evaluate`."""
        self.policy_streams = transfer.Streams(seeding.sequence(setup.seed, Use.POLICY_GENERATORS, place.index))
        self.layouts: tuple[Layout, Layout]
        self.policy: Holder
        self.collector: Any = None
        self.player: Any = None
        self.updater: Any = None

    def open(self) -> None:
        setup, place = self.setup, self.place
        if place.sharing is Sharing.OWN_PROCESS:
            tf_seeds.seed(seeding.sequence(setup.seed, Use.TENSORFLOW, place.index, place.restarts))
        self._make_envs()
        observations, actions = self.spaces()[0]
        self.layouts = Layout(observations), Layout(actions)
        self.policy = Holder(*self.layouts, self.policy_streams, place.meter)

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
                self.group.members[index] = self.build(index, sources.build)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        tf_seeds.take_over()
        with self.group.globals.in_use():
            yield

    def spaces(self) -> list[tuple[gym.Space, gym.Space]]:
        pairs = self.group.each("as its spaces were read", contract.spaces_of)
        return pairs * len(self.setup.indices) if self.setup.is_batched else pairs

    def build(self, index: int, make: Callable[[Any], Any], indices: Sequence[int] = ()) -> Member:
        """A new env, with what `set_attr` and `call_everywhere` have done."""

        def seeded(source: Any) -> Any:
            tf_seeds.take_over()
            return make(source)

        member = self.group.build(index, self.recipes[self.setup.kinds[index]], seeded)
        try:
            for change in self.changes:
                self.apply(change, member, indices or [index], is_repeat=True)
        except BaseException:
            close_quietly(member.env)
            raise
        return member

    def make_simulator(self, seed: int) -> None:
        indices = self.setup.indices
        self.group.close()
        made = self.build(indices[0], lambda source: Simulator(source, len(indices), seed), indices)
        self.group.members[indices[0]] = made

    def live_envs(self) -> list[tuple[int, Any]]:
        """Each index with the object that has its attributes. The envs of a native simulator all share one."""
        if not self.setup.is_batched:
            return [(index, member.env) for index, member in self.group.members.items()]
        (member,) = self.group.members.values()
        return list(zip(self.setup.indices, _parts(member.env)))

    def apply(
        self,
        change: Change,
        member: Member,
        indices: Sequence[int],
        traces: Traces | None = None,
        *,
        is_repeat: bool = False,
    ) -> list[Any]:
        """Gives a result for each of `indices`. Envs that share one simulator get the change once between them."""
        name, meter, traces = change.name, self.place.meter, traces or Traces()
        when = f"in {name}" if change.is_call else f"as {name} was set"
        when += ", which call_everywhere repeats on a new copy before its first reset" * (is_repeat and change.is_call)
        envs, done = _parts(member.env), dict[int, tuple[transfer.Parcel, Any]]()
        for index, env in zip(indices, envs):
            parcel, result = change.parcels[index], None
            if id(env) in done:
                if done[id(env)][0] is not parcel:
                    raise Refusal(ValueError(f"The envs of one simulator share {name!r}, so give one value for all."))
                continue
            with blamed(index, when):
                with meter.patient() if parcel.needs_tensorflow or not change.is_call else contextlib.nullcontext():
                    holder, value = holder_of(env, name), parcel.open(member.streams)
                    if not change.is_call:
                        traces.old_values.append(OldValue(holder, name))
                        setattr(holder, name, value)
                if change.is_call:
                    # A method that draws from the global generators must draw the same in every copy of this env.
                    with self.group.globals.lent():
                        self.group.globals.seed(seeding.sequence(self.setup.seed, Use.CALLS, change.number, index))
                        before = self.group.globals.mark([member.streams])
                        meter.beat += 1
                        result = _called(getattr(holder, name), name, value, traces)
                        member.is_unique |= self.group.globals.mark([member.streams]) != before
            done[id(env)] = parcel, result
        return [done[id(env)][1] for env in envs]

    def close(self) -> None:
        with contextlib.suppress(Exception), self.working():
            self.group.close()
            while self.spares:
                close_quietly(self.spares.pop().env)


def _called(method: Any, name: str, arguments: tuple[Any, Any], traces: Traces) -> Any:
    if not callable(method):
        raise Refusal(TypeError(f"{name} is {method!r:.80}, not a method. To change it, use pool.set_attr."))
    before, traces.has_called = traces.has_called, True
    try:
        return method(*arguments[0], **arguments[1])
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:
            traces.has_called = before  # The arguments didn't fit, so none of the method's code has run.
        raise


def _parts(env: Any) -> list[Any]:
    simulator = env.simulator if isinstance(env, Alone) else env
    if not isinstance(simulator, Simulator):
        return [env]
    inner = getattr(simulator.env, "unwrapped", None)
    return list(inner.envs) if isinstance(inner, gym.vector.SyncVectorEnv) else [simulator.env] * simulator.count
