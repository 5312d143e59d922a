"""Everything that one of a pool's workers keeps between tasks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from nbrollout import transfer
from nbrollout.place import Place, Refusal, Sharing
from nbrollout.policy import tf_seeds
from nbrollout.policy.holder import Holder
from nbrollout.rollout import contract, seeding, sources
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


class Site:
    def __init__(self, place: Place, setup: Setup, recipes: Mapping[int, transfer.Parcel]) -> None:
        self.place, self.setup, self.recipes = place, setup, dict(recipes)
        self.group = EnvGroup(place, setup.seed)
        self.settings: dict[str, Sequence[transfer.Parcel]] = {}
        """What `set_attr` gave, for every env of the pool."""
        self.spares: list[Member] = []
        """Copies for `episodes` and `evaluate`."""
        self.policy_streams = transfer.Streams(seeding.sequence(setup.seed, Use.POLICY_GENERATORS, place.index))
        self.layouts: tuple[Layout, Layout]
        self.policy: Holder
        self.collector: Any = None
        self.player: Any = None

    def open(self) -> None:
        setup, place = self.setup, self.place
        if place.sharing is Sharing.OWN_PROCESS:
            tf_seeds.seed(seeding.sequence(setup.seed, Use.TENSORFLOW, place.index, place.restarts))
        if setup.is_batched:
            self.make_simulator(seeding.env_seed(setup.seed, setup.indices[0], 0))
        else:
            for index in setup.indices:
                self.group.members[index] = self.build(index, sources.build)
        observations, actions = self.spaces()[0]
        self.layouts = Layout(observations), Layout(actions)
        self.policy = Holder(*self.layouts, self.policy_streams, place.meter)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        tf_seeds.take_over()
        with self.group.globals.in_use():
            yield

    def spaces(self) -> list[tuple[gym.Space, gym.Space]]:
        pairs = self.group.each("as its spaces were read", contract.spaces_of)
        return pairs * len(self.setup.indices) if self.setup.is_batched else pairs

    def build(self, index: int, make: Callable[[Any], Any], indices: Sequence[int] = ()) -> Member:
        """A new env, with what `set_attr` has given."""

        def seeded(source: Any) -> Any:
            tf_seeds.take_over()
            return make(source)

        member = self.group.build(index, self.recipes[self.setup.kinds[index]], seeded)
        with self.place.meter.patient() if self.settings else contextlib.nullcontext():
            for name, values in self.settings.items():
                self._apply(name, values, member, indices or [index])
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

    def set_attr(self, name: str, values: Sequence[transfer.Parcel] | None) -> None:
        """None withdraws values that another worker's envs refused."""
        self.settings.pop(name, None)
        if values is None:
            return
        for member in self.group.members.values():
            self._apply(name, values, member, self.setup.indices if self.setup.is_batched else [member.index])
        for member in self.spares:
            self._apply(name, values, member, [member.index])
        self.settings[name] = values

    def _apply(self, name: str, values: Sequence[transfer.Parcel], member: Member, indices: Sequence[int]) -> None:
        given: dict[int, transfer.Parcel] = {}
        for index, env in zip(indices, _parts(member.env)):
            value = values[index]
            if id(env) not in given:
                with blamed(index, f"as {name} was set"):
                    setattr(holder_of(env, name), name, value.open(member.streams))
            elif given[id(env)] is not value:
                raise Refusal(ValueError(f"The envs of one simulator share {name!r}, so give one value for all."))
            given[id(env)] = value

    def close(self) -> None:
        with contextlib.suppress(Exception), self.working():
            self.group.close()
            while self.spares:
                close_quietly(self.spares.pop().env)


def _parts(env: Any) -> list[Any]:
    simulator = env.simulator if isinstance(env, Alone) else env
    if not isinstance(simulator, Simulator):
        return [env]
    inner = getattr(simulator.env, "unwrapped", None)
    return list(inner.envs) if isinstance(inner, gym.vector.SyncVectorEnv) else [simulator.env] * simulator.count
