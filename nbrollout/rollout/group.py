"""The envs that one worker holds."""

import contextlib
import difflib
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from nbrollout import transfer
from nbrollout.errors import TransferError
from nbrollout.place import Blame, Place, Refusal
from nbrollout.rollout import contract, seeding, sources
from nbrollout.rollout.seeding import Globals, Use
from nbrollout.transfer import Streams


def shares(count: int, workers: int) -> list[range]:
    """Which envs each worker holds: neighbours together, and as evenly as can be."""
    each, extra = divmod(count, workers)
    starts = [index * each + min(index, extra) for index in range(workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


@dataclass(eq=False)
class Member:
    index: int
    env: Any
    streams: Streams
    """Stand in for the generators that its recipe carried along."""
    is_unique: bool = False
    """Whether its constructor drew random numbers, so that a copy made for another index would differ."""


class EnvGroup:
    def __init__(self, place: Place, seed: int) -> None:
        self.place, self.seed = place, seed
        self.globals = Globals(place.sharing)
        self.members: dict[int, Member] = {}

    def open(self, recipes: Mapping[int, transfer.Parcel]) -> list[tuple[gym.Space, gym.Space]]:
        """Builds the envs, given by index, and gives each one's observation and action space."""
        for index, recipe in recipes.items():
            self.members[index] = self.build(index, recipe)
        return self.each("as its spaces were read", contract.spaces_of)

    def build(self, index: int, recipe: transfer.Parcel, make: Callable[[Any], Any] = sources.build) -> Member:
        """A new env that is the same whichever worker builds it. It leaves the global generators reseeded."""
        streams = Streams(seeding.sequence(self.seed, Use.ENV_GENERATORS, index))
        if self.place.meter.attention:
            self.place.meter.attend()
        with self.place.meter.patient(), blamed(index, "as it was made"):
            source = recipe.open(streams, refill=False)
            self.globals.seed(seeding.sequence(self.seed, Use.CONSTRUCTOR, index))
            before = self.globals.mark([streams])
            env = make(source)
            return Member(index, env, streams, self.globals.mark([streams]) != before)

    def each(self, when: str, action: Callable[[Any], Any], indices: Iterable[int] | None = None) -> list[Any]:
        """What `action` gives for each env. `when` completes "env 3 raised ..."."""
        results = []
        for index in self.members if indices is None else indices:
            self.place.meter.beat += 1
            with blamed(index, when):
                results.append(action(self.members[index].env))
        return results

    def close(self) -> None:
        while self.members:
            close_quietly(self.members.popitem()[1].env)


class blamed(contextlib.AbstractContextManager[None]):
    """Marks what the block raises as that env's doing."""

    def __init__(self, index: int, when: str) -> None:
        self._index, self._when = index, when

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception | SystemExit) and not isinstance(error, Blame | Refusal | TransferError):
            raise Blame(f"env {self._index}", self._when) from error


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
    raise Refusal(AttributeError(f"Neither {type(layers[-1]).__name__} nor its wrappers have {name!r}.{advice}"))


def common_spaces(pairs: list[tuple[gym.Space, gym.Space]]) -> tuple[gym.Space, gym.Space]:
    for index, pair in enumerate(pairs):
        for kind, first, own in zip(("observation", "action"), pairs[0], pair):
            if own is not first and own != first and type(own).__eq__ is not object.__eq__:
                raise ValueError(f"All envs must have the same {kind} space. Env 0 has {first}; env {index} has {own}.")
    return pairs[0]
