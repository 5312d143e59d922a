"""`EnvGroup`: the envs that one worker holds, for a pool or for a vector env."""

import contextlib
import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import gymnasium as gym

from nbrollout.core.task import CallerError, Isolation, UserCodeError, WorkerContext
from nbrollout.envs import api_checks, factories, foreign, seeding, tf_seeds
from nbrollout.envs.env_state import OwnGenerator
from nbrollout.envs.multi_agent import ParallelGame
from nbrollout.envs.recorders import ScoreSources
from nbrollout.envs.running_statistics import RunningStatistic
from nbrollout.envs.saved_fields import PlainFields
from nbrollout.envs.seeding import GlobalRngs, SeedUse
from nbrollout.errors import TransferError
from nbrollout.serialization import Payload, RngRegistry

T = TypeVar("T")


@dataclass(eq=False)
class EnvEntry:
    """One env, with what a worker needs to know to seed it and to reuse it."""

    index: int
    env: Any
    rngs: RngRegistry
    """The env's own replacements for the random generators that its factory brought from the notebook."""
    is_unique: bool = False
    """Whether its constructor drew random numbers, so that a copy made for another index would differ."""
    scores: ScoreSources = field(default_factory=ScoreSources)
    statistics: Sequence[RunningStatistic] = ()
    generators: Sequence[OwnGenerator] = ()
    """In a copy for whole episodes, the random generators that the env made for itself."""
    plain_fields: PlainFields | None = None
    """In a copy for whole episodes, its attributes as they were when it was new."""
    last_seed: int | None = None
    """In a copy for whole episodes, the seed of its latest reset."""


class EnvDescription(NamedTuple):
    """What the notebook learns about an env at the start, since it never builds one itself."""

    observation_space: gym.Space
    action_space: gym.Space
    metadata: Mapping[str, Any] = {}
    render_mode: str | None = None
    statistics_wrappers: Collection[tuple[str, str]] = ()
    """The class name of each wrapper that keeps running statistics, and their kind."""
    name: str = ""
    agents: tuple[Any, ...] = ()
    """The names of a `MultiAgent` game's agents."""
    may_compile: bool = False


class EnvGroup:
    """Builds, seeds and closes a worker's envs. The pool's and the vector envs' worker states both derive from it."""

    def __init__(self, context: WorkerContext, setup: factories.EnvSetup) -> None:
        self.context = context
        self.stats = context.stats
        self.setup = setup
        self.env_factories = dict(setup.env_factories)
        self.global_rngs = GlobalRngs(context.isolation)
        self.entries: dict[int, EnvEntry] = {}
        if context.isolation is Isolation.OWN_PROCESS:
            tf_seeds.seed(seeding.sequence(setup.seed, SeedUse.TENSORFLOW, context.index, context.restarts))

    def running_task(self) -> contextlib.AbstractContextManager[None]:
        """The context for any use of the envs, in which they draw from this worker's random generators."""
        tf_seeds.install()
        return self.global_rngs.in_use()

    def open(self) -> None:
        """Builds the envs, and checks that they have spaces."""
        self.make_envs()
        self.each("as its spaces were read", api_checks.spaces_of)

    def make_envs(self) -> None:
        for index in self.setup.indices:
            self.entries[index] = self.build(index)

    def build(self, index: int, make: Callable[[Any], Any] = factories.build) -> EnvEntry:
        """A new env that is the same whichever worker builds it. It leaves the global generators reseeded."""
        return self.build_from(self.env_factories[self.setup.factory_ids[index]], index, make)

    def build_from(self, factory: Payload, index: int, make: Callable[[Any], Any]) -> EnvEntry:
        rngs = RngRegistry(seeding.sequence(self.setup.seed, SeedUse.ENV_GENERATORS, index))
        self.heartbeat()
        with self.stats.slow_section(), user_code(index, "as it was made"):
            source = factory.open(rngs, refill=False)
            tf_seeds.install()  # Unpickling the factory may have imported TensorFlow.
            self.global_rngs.seed(seeding.sequence(self.setup.seed, SeedUse.CONSTRUCTOR, index))
            before = self.global_rngs.fingerprint([rngs])
            env = make(source)
            has_drawn = self.global_rngs.fingerprint([rngs]) != before
            return EnvEntry(index, env, rngs, is_unique=has_drawn)

    def describe(self, env: Any) -> EnvDescription:
        raise NotImplementedError

    def live_envs(self) -> Mapping[int, Any]:
        """For each of this worker's env indices, the object that has that env's attributes."""
        return {index: entry.env for index, entry in self.entries.items()}

    def get_attribute(self, env: Any, name: str) -> Any:
        """Looks through the env's wrappers in the way that Gymnasium's vector envs do."""
        return env.get_wrapper_attr(name) if isinstance(env, gym.Env) else getattr(env, name)

    def each(self, when: str, action: Callable[[Any], T]) -> list[T]:
        """The result of `action` for each env. In an error, `when` completes the sentence "env 3 raised ..."."""
        results = []
        for index, entry in self.entries.items():
            self.stats.heartbeat += 1
            with user_code(index, when):
                results.append(action(entry.env))
        return results

    def heartbeat(self) -> None:
        """Restarts the clock of `timeout`, and stops a task that was cancelled.

        The loops that step envs have these lines written out, to save a call for each step.
        """
        self.stats.heartbeat += 1
        if self.stats.check_in_requested:
            self.stats.check_in()

    def slow_section_if(self, is_slow: bool) -> contextlib.AbstractContextManager[None]:
        return self.stats.slow_section() if is_slow else contextlib.nullcontext()

    def close(self) -> None:
        with contextlib.suppress(Exception), self.running_task():
            self.close_envs()

    def close_envs(self) -> None:
        while self.entries:
            close_quietly(self.entries.popitem()[1].env)


class user_code(contextlib.AbstractContextManager[None]):
    """Blames the user's code for what the block raises. `who` is an env's index, or words such as "the policy"."""

    def __init__(self, who: int | str, when: str) -> None:
        self._who = who
        self._when = when

    def __exit__(self, cls: object, error: BaseException | None, trace: object) -> None:
        if error is None or isinstance(error, (UserCodeError, CallerError, TransferError)):
            return
        if isinstance(error, (Exception, SystemExit)):
            who = self._who if isinstance(self._who, str) else f"env {self._who}"
            raise UserCodeError(who, self._when) from error


def close_quietly(env: object) -> None:
    """Prints an error from `close` and goes on, so that one faulty env doesn't keep the others open."""
    try:
        getattr(env, "close", lambda: None)()
    except Exception as error:
        print(f"Closing {type(env).__name__} raised {error!r}")


def wrapper_chain(env: Any) -> list[Any]:
    """An env and the envs that it wraps, outermost first."""
    layers = [env]
    while True:
        outer = layers[-1]
        if isinstance(outer, gym.Wrapper | gym.vector.VectorWrapper):
            inner = outer.env
        elif hasattr(type(outer), "_render_to_arrays"):  # Only a `TurnBased` has this method.
            inner = outer.game
        else:
            inner = foreign.inner_game(outer)
        if inner is None:
            return layers
        layers.append(inner)


def attribute_owner(env: Any, name: str) -> Any:
    """The outermost of an env and its wrappers that has this attribute."""
    if isinstance(env, ParallelGame) and env.team is not None and name == "others":
        return env.team
    layers = wrapper_chain(env.env if isinstance(env, ParallelGame) else env)
    for layer in layers:
        # PettingZoo's wrappers read through to the game, but setting the attribute on them wouldn't reach it.
        is_game_wrapper = foreign.inner_game(layer) is not None
        has_it = name in dir(layer) if is_game_wrapper else hasattr(layer, name)
        if has_it:
            return layer
    near = difflib.get_close_matches(name, {each for layer in layers for each in dir(layer)}, 1)
    advice = f" Did you mean {near[0]!r}?" if near else ""
    raise CallerError(AttributeError(f"Neither {type(layers[-1]).__name__} nor its wrappers have {name!r}.{advice}"))
