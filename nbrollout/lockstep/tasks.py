"""What a vector env asks of its workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from nbrollout import transfer
from nbrollout.lockstep.board import Blueprint, Board
from nbrollout.lockstep.deferred import defer
from nbrollout.lockstep.line import Address, Line
from nbrollout.lockstep.stepper import Report, Stepper
from nbrollout.place import Place, Sharing
from nbrollout.rollout.group import blamed, layers_of

Frozen = tuple[bytes, ...]


def freeze(value: Any, name: str) -> Frozen:
    """`value` as it is now. Every env decodes a copy of its own, as it would have in a process of its own."""
    return tuple(map(bytes, transfer.encode(value, name)))


def make_env(spec: Any, keywords: Mapping[str, Any], wrappers: Sequence[Callable[[Any], Any]]) -> Any:
    env = gym.make(spec, **keywords)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


@dataclass(frozen=True)
class Open:
    recipes: Mapping[int, transfer.Parcel]
    seed: int
    deferred: Mapping[str, frozenset[str]]
    """Packages whose `__init__` need not run until one of these names is asked of them. Parents come first."""

    def run(self, place: Place) -> None:
        if place.service is not None:
            place.service.close()
        if place.sharing is Sharing.OWN_PROCESS:
            for package, names in self.deferred.items():
                defer(package, names)
        stepper = place.service = Stepper(place, self.seed)
        with stepper.group.globals.in_use():
            stepper.group.open(self.recipes)


class Description(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    metadata: dict[str, Any]
    render_mode: str | None


@dataclass(frozen=True)
class Describe:
    def run(self, place: Place) -> list[Description]:
        def describe(env: Any) -> Description:
            metadata, render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)
            return Description(env.observation_space, env.action_space, metadata, render_mode)

        return place.service.group.each("as it was described", describe)


@dataclass(frozen=True)
class Arrange:
    """Gives whether the worker has the fast route. It can still be reached by the ordinary one if not."""

    blueprint: Blueprint
    mode: AutoresetMode
    address: Address | None
    must_connect: bool = False

    def run(self, place: Place) -> bool:
        stepper, line = place.service, None
        if stepper.line is not None:
            stepper.line.close()
        try:
            line = self.address and Line(self.address)
        except OSError:
            if self.must_connect:
                raise
        stepper.line = line
        stepper.arrange(Board(self.blueprint, line.memory if line else None), self.mode)
        return line is not None


@dataclass(frozen=True)
class TakeOver:
    is_under_way: bool

    def run(self, place: Place) -> None:
        if self.is_under_way:
            with place.service.group.globals.in_use():
                place.service.take_over()


@dataclass(frozen=True)
class Nothing:
    """Is sent for the sake of the briefing that goes before it."""

    def run(self, place: Place) -> None:
        pass


@dataclass(frozen=True)
class Reset:
    keywords: Mapping[int, Frozen]
    bank: int

    def run(self, place: Place) -> Report | None:
        keywords = {index: transfer.decode(frozen) for index, frozen in self.keywords.items()}
        with place.service.group.globals.in_use():
            return place.service.reset(keywords, self.bank)


@dataclass(frozen=True)
class Step:
    number: int
    delivered: int
    """The last step whose results the caller got."""
    bank: int
    actions: Sequence[Any]

    def run(self, place: Place) -> Report | None:
        with place.service.group.globals.in_use():
            return place.service.step(self.number, self.delivered, self.bank, self.actions)


class Verb(Enum):
    """The value completes "env 3 raised ..."."""

    GET = "as {} was read"
    CALL = "in {}"
    CALL_OR_GET = "as {} was asked for"
    HAS = "as {} was looked for"
    SET_THROUGH = "as {} was set"
    SET_OUTERMOST = "as {} was set on its outermost wrapper"
    IS_WRAPPED = "as its wrappers were searched for {}"


@dataclass(frozen=True)
class Ask:
    verb: Verb
    name: str
    arguments: Sequence[tuple[int, Frozen]]
    """Pairs of an env and its `freeze((args, kwargs))`."""

    def run(self, place: Place) -> list[Any]:
        group, results = place.service.group, []
        with group.globals.in_use():
            for index, frozen in self.arguments:
                place.meter.beat += 1
                if place.meter.attention:
                    place.meter.attend()
                arguments, keywords = transfer.decode(frozen)
                with blamed(index, self.verb.value.format(self.name)):
                    results.append(self._apply(group.members[index].env, arguments, keywords))
        return results

    def _apply(self, env: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        if self.verb is Verb.IS_WRAPPED:
            return any(isinstance(layer, arguments[0]) for layer in layers_of(env)[:-1])
        if self.verb is Verb.SET_THROUGH and isinstance(env, gym.Env):
            env.set_wrapper_attr(self.name, arguments[0])
            return None
        if self.verb in (Verb.SET_THROUGH, Verb.SET_OUTERMOST):
            return setattr(env, self.name, arguments[0])
        try:
            found = env.get_wrapper_attr(self.name) if isinstance(env, gym.Env) else getattr(env, self.name)
        except AttributeError:
            if self.verb is Verb.HAS:
                return False
            raise
        if self.verb is Verb.HAS:
            return True
        is_called = self.verb is Verb.CALL or (self.verb is Verb.CALL_OR_GET and callable(found))
        return found(*arguments, **keywords) if is_called else found
