"""The envs that one worker holds."""

import contextlib
import difflib
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from nbrollout import serialization
from nbrollout.envs import api_checks, factories, seeding
from nbrollout.envs.seeding import GlobalRngs, SeedUse
from nbrollout.errors import TransferError
from nbrollout.serialization import RngRegistry
from nbrollout.task import CallerError, UserCodeError, WorkerContext


def shares(count: int, workers: int) -> list[range]:
    """Which envs each worker holds: neighbours together, and as evenly as can be."""
    each, extra = divmod(count, workers)
    starts = [index * each + min(index, extra) for index in range(workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


@dataclass(eq=False)
class EnvEntry:
    index: int
    env: Any
    rngs: RngRegistry
    """Stand in for the generators that its recipe carried along."""
    is_unique: bool = False
    """Whether its constructor drew random numbers, so that a copy made for another index would differ."""


class EnvGroup:
    def __init__(self, context: WorkerContext, seed: int) -> None:
        self.context, self.seed = context, seed
        self.globals = GlobalRngs(context.isolation)
        self.entries: dict[int, EnvEntry] = {}

    def open(self, env_factories: Mapping[int, serialization.Payload]) -> list[tuple[gym.Space, gym.Space]]:
        """Builds the envs, given by index, and gives each one's observation and action space."""
        for index, env_factory in env_factories.items():
            self.entries[index] = self.build(index, env_factory)
        return self.each("as its spaces were read", api_checks.spaces_of)

    def build(
        self, index: int, env_factory: serialization.Payload, make: Callable[[Any], Any] = factories.build
    ) -> EnvEntry:
        """A new env that is the same whichever worker builds it. It leaves the global generators reseeded."""
        rngs = RngRegistry(seeding.sequence(self.seed, SeedUse.ENV_GENERATORS, index))
        if self.context.stats.check_in_requested:
            self.context.stats.check_in()
        with self.context.stats.slow_section(), user_code(index, "as it was made"):
            source = env_factory.open(rngs, refill=False)
            self.globals.seed(seeding.sequence(self.seed, SeedUse.CONSTRUCTOR, index))
            before = self.globals.mark([rngs])
            env = make(source)
            return EnvEntry(index, env, rngs, self.globals.mark([rngs]) != before)

    def each(self, when: str, action: Callable[[Any], Any], indices: Iterable[int] | None = None) -> list[Any]:
        """What `action` gives for each env. `when` completes "env 3 raised ..."."""
        results = []
        for index in self.entries if indices is None else indices:
            self.context.stats.heartbeat += 1
            with user_code(index, when):
                results.append(action(self.entries[index].env))
        return results

    def close(self) -> None:
        while self.entries:
            close_quietly(self.entries.popitem()[1].env)


class user_code(contextlib.AbstractContextManager[None]):
    """Marks what the block raises as that env's doing."""

    def __init__(self, index: int, when: str) -> None:
        self._index, self._when = index, when

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception | SystemExit) and not isinstance(
            error, UserCodeError | CallerError | TransferError
        ):
            raise UserCodeError(f"env {self._index}", self._when) from error


def close_quietly(env: Any) -> None:
    """One env's faulty `close` must not keep the others open."""
    try:
        getattr(env, "close", lambda: None)()
    except Exception as error:
        print(f"Closing {type(env).__name__} raised {error!r}")


def layers_of(env: Any) -> list[Any]:
    """An env and the envs that it wraps, outermost first."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def holder_of(env: Any, name: str) -> Any:
    layers = layers_of(env)
    for layer in layers:
        if hasattr(layer, name):
            return layer
    near = difflib.get_close_matches(name, {each for layer in layers for each in dir(layer)}, 1)
    advice = f" Did you mean {near[0]!r}?" if near else ""
    raise CallerError(AttributeError(f"Neither {type(layers[-1]).__name__} nor its wrappers have {name!r}.{advice}"))


def common_spaces(pairs: list[tuple[gym.Space, gym.Space]]) -> tuple[gym.Space, gym.Space]:
    for index, pair in enumerate(pairs):
        for kind, first, own in zip(("observation", "action"), pairs[0], pair):
            if own is not first and own != first and type(own).__eq__ is not object.__eq__:
                raise ValueError(f"All envs must have the same {kind} space. Env 0 has {first}; env {index} has {own}.")
    return pairs[0]
