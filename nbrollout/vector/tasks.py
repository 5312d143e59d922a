"""What a vector env asks of its workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from nbrollout import serialization
from nbrollout.envs.group import layers_of, user_code
from nbrollout.task import Isolation, WorkerContext
from nbrollout.vector.buffers import BufferSpec, SharedBuffers
from nbrollout.vector.channel import ChannelAddress, ShmChannel
from nbrollout.vector.lazy_import import defer
from nbrollout.vector.worker import StepResult, VectorWorker

Encoded = tuple[bytes, ...]


def freeze(value: Any, name: str) -> Encoded:
    """`value` as it is now. Every env decodes a copy of its own, as it would have in a process of its own."""
    return tuple(map(bytes, serialization.encode(value, name)))


def make_env(spec: Any, keywords: Mapping[str, Any], wrappers: Sequence[Callable[[Any], Any]]) -> Any:
    env = gym.make(spec, **keywords)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


@dataclass(frozen=True)
class CreateVectorWorker:
    env_factories: Mapping[int, serialization.Payload]
    seed: int
    deferred: Mapping[str, frozenset[str]]
    """Packages whose `__init__` need not run until one of these names is asked of them. Parents come first."""

    def run(self, context: WorkerContext) -> None:
        if context.state is not None:
            context.state.close()
        if context.isolation is Isolation.OWN_PROCESS:
            for package, names in self.deferred.items():
                defer(package, names)
        stepper = context.state = VectorWorker(context, self.seed)
        with stepper.group.globals.in_use():
            stepper.group.open(self.env_factories)


class EnvDescription(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    metadata: dict[str, Any]
    render_mode: str | None


@dataclass(frozen=True)
class DescribeEnvs:
    def run(self, context: WorkerContext) -> list[EnvDescription]:
        def describe(env: Any) -> EnvDescription:
            metadata, render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)
            return EnvDescription(env.observation_space, env.action_space, metadata, render_mode)

        return context.state.group.each("as it was described", describe)


@dataclass(frozen=True)
class AttachBuffers:
    """Gives whether the worker has the fast route. It can still be reached by the ordinary one if not."""

    blueprint: BufferSpec
    mode: AutoresetMode
    address: ChannelAddress | None
    must_connect: bool = False

    def run(self, context: WorkerContext) -> bool:
        stepper, line = context.state, None
        if stepper.line is not None:
            stepper.line.close()
        try:
            line = self.address and ShmChannel(self.address)
        except OSError:
            if self.must_connect:
                raise
        stepper.line = line
        stepper.arrange(SharedBuffers(self.blueprint, line.memory if line else None), self.mode)
        return line is not None


@dataclass(frozen=True)
class TakeOver:
    is_under_way: bool

    def run(self, context: WorkerContext) -> None:
        if self.is_under_way:
            with context.state.group.globals.in_use():
                context.state.take_over()


@dataclass(frozen=True)
class VectorSyncOnly:
    """Is sent for the sake of the briefing that goes before it."""

    def run(self, context: WorkerContext) -> None:
        pass


@dataclass(frozen=True)
class Reset:
    keywords: Mapping[int, Encoded]
    bank: int

    def run(self, context: WorkerContext) -> StepResult | None:
        keywords = {index: serialization.decode(frozen) for index, frozen in self.keywords.items()}
        with context.state.group.globals.in_use():
            return context.state.reset(keywords, self.bank)


@dataclass(frozen=True)
class Step:
    number: int
    delivered: int
    """The last step whose results the caller got."""
    bank: int
    actions: Sequence[Any]

    def run(self, context: WorkerContext) -> StepResult | None:
        with context.state.group.globals.in_use():
            return context.state.step(self.number, self.delivered, self.bank, self.actions)


class AttrOperation(Enum):
    """The value completes "env 3 raised ..."."""

    GET = "as {} was read"
    CALL = "in {}"
    CALL_OR_GET = "as {} was asked for"
    HAS = "as {} was looked for"
    SET_THROUGH = "as {} was set"
    SET_OUTERMOST = "as {} was set on its outermost wrapper"
    IS_WRAPPED = "as its wrappers were searched for {}"


@dataclass(frozen=True)
class EnvAttr:
    verb: AttrOperation
    name: str
    arguments: Sequence[tuple[int, Encoded]]
    """Pairs of an env and its `freeze((args, kwargs))`."""

    def run(self, context: WorkerContext) -> list[Any]:
        group, results = context.state.group, []
        with group.globals.in_use():
            for index, frozen in self.arguments:
                context.stats.heartbeat += 1
                if context.stats.check_in_requested:
                    context.stats.check_in()
                arguments, keywords = serialization.decode(frozen)
                with user_code(index, self.verb.value.format(self.name)):
                    results.append(self._apply(group.entries[index].env, arguments, keywords))
        return results

    def _apply(self, env: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        if self.verb is AttrOperation.IS_WRAPPED:
            return any(isinstance(layer, arguments[0]) for layer in layers_of(env)[:-1])
        if self.verb is AttrOperation.SET_THROUGH and isinstance(env, gym.Env):
            env.set_wrapper_attr(self.name, arguments[0])
            return None
        if self.verb in (AttrOperation.SET_THROUGH, AttrOperation.SET_OUTERMOST):
            return setattr(env, self.name, arguments[0])
        try:
            found = env.get_wrapper_attr(self.name) if isinstance(env, gym.Env) else getattr(env, self.name)
        except AttributeError:
            if self.verb is AttrOperation.HAS:
                return False
            raise
        if self.verb is AttrOperation.HAS:
            return True
        is_called = self.verb is AttrOperation.CALL or (self.verb is AttrOperation.CALL_OR_GET and callable(found))
        return found(*arguments, **keywords) if is_called else found
