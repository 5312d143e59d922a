"""The forms that the `env` argument takes. They are checked and pickled in the notebook, and built in a worker."""

import dataclasses
import difflib
import importlib
import importlib.util
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from nbrollout import serialization
from nbrollout.core import validation
from nbrollout.envs import api_checks, foreign, titles
from nbrollout.envs.compiled.base import CompiledEnv
from nbrollout.envs.instances import InstanceAdvice, is_env
from nbrollout.envs.multi_agent import MultiAgent, ParallelGame

_FORMS = 'an id such as "CartPole-v1", an EnvSpec, an env class, a function that returns an env, or an env'
RENDER_MODES = ("rgb_array", "ansi")
"""The modes whose frames can be kept and shown, with the better one first."""


class Batched:
    """Tells a pool to give each worker one natively batched simulator, such as a vector env or EnvPool.

    >>> import gymnasium as gym
    >>> with nbr.RolloutPool(nbr.Batched(lambda n: gym.make_vec("CartPole-v1", n)), num_envs=4) as pool:
    ...     pool.collect(10).rewards.shape
    (10, 4)

    Args:
        make: A function that takes `n` and returns a Gymnasium vector env of `n` envs. If it also takes `seed`, it is
            given one.

    Raises:
        TypeError: `make` is not callable.
    """

    def __init__(self, make: Callable[..., Any]) -> None:
        if not callable(make):
            raise TypeError(f"Batched takes a function from n to a vector env of n envs, not {make!r}.")
        self.make = make

    def __repr__(self) -> str:
        return f"Batched({getattr(self.make, '__name__', self.make)})"


def split_evenly(count: int, parts: int) -> list[range]:
    """Cuts `range(count)` into consecutive ranges whose lengths differ by at most one."""
    each, extra = divmod(count, parts)
    starts = [index * each + min(index, extra) for index in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


@dataclass(frozen=True)
class EnvSetup:
    """All that one worker needs to build its envs."""

    seed: int
    indices: range
    """The envs that this worker steps."""
    factory_ids: Sequence[int]
    """For every env, those of other workers included, the id of the factory that makes it."""
    env_factories: Mapping[int, serialization.Payload]
    """The factories of this worker's own envs, by id."""
    is_batched: bool
    imports: Mapping[str, frozenset[str]]
    """Modules to get ready at the start. A pool's worker imports them; a vector env's passes them to `defer`."""


class PackedEnvs:
    """The `env` argument after it was checked and pickled. Envs that are made alike share one pickled factory."""

    def __init__(
        self,
        env: Any,
        count: int,
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: str = "env",
        for_pool: bool = False,
    ) -> None:
        """`name` is what error messages call the argument."""
        are_keywords = isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)
        if kwargs is not None and not are_keywords:
            raise TypeError(
                f'env_kwargs must be a dict of keyword arguments, such as {{"g": 1.6}}; not {kwargs!r:.80}.'
            )
        is_list = isinstance(env, list | tuple)
        if is_list and len(env) != count:
            raise ValueError(
                f"env is a list of {len(env)}, but num_envs is {count}. Give one for each, or leave it out."
            )
        sources = env if is_list else [env] * count
        ids: dict[int, int] = {}
        self.is_batched = isinstance(env, Batched)
        self.factories: list[serialization.Payload] = []
        self.descriptions: list[dict[str, str]] = []
        """For a pool, a description of each factory, by which a checkpoint knows its envs."""
        self.spec: EnvSpec | None = None
        """The spec that makes every one of the envs, if there is one."""
        for index, source in enumerate(sources):
            if id(source) not in ids:
                ids[id(source)] = len(ids)
                label = f"{name}[{index}]" if is_list else name
                with InstanceAdvice([source]).added_to_errors(is_sending_envs=True):
                    checked = env if self.is_batched else _checked(source, label)
                    if kwargs:
                        checked = _with_kwargs(checked, dict(kwargs), label)
                    self.factories.append(serialization.pack(checked, label))
                if for_pool:
                    # This import is here because workers import this module too, and never describe anything.
                    from nbrollout.serialization.describing import describe

                    self.descriptions.append(describe(checked, label))
                self.spec = checked if len(ids) == 1 and isinstance(checked, EnvSpec) else None
        self.factory_ids = tuple(ids[id(source)] for source in sources)
        self.needs_tensorflow = any(factory.needs_tensorflow for factory in self.factories)
        self.count = count
        self.advice = InstanceAdvice(sources)
        self._names = [titles.given_name(env.make if self.is_batched else source) for source in sources]
        self.title = titles.title(self._names)

    def title_from(self, built_names: Sequence[str]) -> str:
        """The title once the envs are built. An env whose factory has no useful name is called by its own."""
        return titles.title([given or built for given, built in zip(self._names, built_names)])

    def shares(self, workers: int) -> list[range]:
        """The indices of each worker's envs."""
        return split_evenly(self.count, workers)

    def setup(self, indices: range, seed: int, imports: Mapping[str, frozenset[str]]) -> EnvSetup:
        own = {self.factory_ids[index]: self.factories[self.factory_ids[index]] for index in indices}
        return EnvSetup(
            seed=seed,
            indices=indices,
            factory_ids=self.factory_ids,
            env_factories=own,
            is_batched=self.is_batched,
            imports=imports,
        )


def _checked(env: Any, name: str) -> Any:
    """Refuses what can't be made into an env, and replaces an id by its spec, since a worker's registry may lack it."""
    if isinstance(env, str):
        return find_spec(env)
    if isinstance(env, gym.vector.VectorEnv | Batched):
        raise TypeError(f"{name} is a vector env. Pass env=nbr.Batched(make), where make(n) returns one of n envs.")
    if not (isinstance(env, EnvSpec) or is_env(env) or callable(env) or isinstance(env, MultiAgent)):
        raise TypeError(foreign.describe(env) or f"{name} must be {_FORMS}; not {env!r:.80}.")
    if is_env(env) and not isinstance(env, gym.Env) and foreign.describe(env):
        # This raises the advice for the env's library now, before pickling it can fail with a less helpful error.
        api_checks.spaces_of(env)
    return env


def _with_kwargs(source: Any, kwargs: dict[str, Any], name: str) -> Any:
    """The same form of `env` argument, with `env_kwargs` bound to it."""
    if isinstance(source, EnvSpec):
        # `gym.make` takes these itself, and a spec has a field for each.
        own = {key: kwargs.pop(key) for key in ("max_episode_steps", "disable_env_checker") if key in kwargs}
        if own.get("max_episode_steps") == -1:
            own["max_episode_steps"] = None
        elif own.get("max_episode_steps") is not None:
            own["max_episode_steps"] = validation.count("max_episode_steps", own["max_episode_steps"])
        return dataclasses.replace(source, kwargs=source.kwargs | kwargs, **own)
    if isinstance(source, Batched):
        return Batched(partial(source.make, **kwargs))
    if hasattr(type(source), "_with_options"):  # `TurnBased` and `MultiAgent` pass them on to their game.
        return source._with_options(kwargs)
    if is_env(source):
        raise TypeError(f"{name} is an env that has been made already, so it can't take env_kwargs. Pass its class.")
    return partial(source, **kwargs)


def find_spec(name: str) -> EnvSpec:
    """The spec that `gym.make(name)` would use. For Atari's ids, it imports `ale_py` itself."""
    module, _, env_id = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ValueError(f"The env id {name!r} names a module that can't be imported: {error}.") from error
    spec = _registered(env_id)
    if spec is None and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
        spec = _registered(env_id)
    if spec is not None:
        return spec
    if advice := foreign.describe_id(env_id):
        raise ValueError(advice)
    if env_id.startswith("ALE/") and not importlib.util.find_spec("ale_py"):
        raise ValueError(f'{env_id!r} is an Atari game. Install those with: pip install "gymnasium[atari]"')
    known = {each.lower(): each for each in gym.registry}
    near = [repr(known[each]) for each in difflib.get_close_matches(env_id.lower(), known)]
    advice = f"Did you mean {' or '.join(near)}?" if near else "Import the package that registers it first."
    raise ValueError(f"No env is registered as {env_id!r}. {advice}")


def _registered(env_id: str) -> EnvSpec | None:
    """The spec with this id, or the latest version if the id names none."""
    versions = [spec for each, spec in gym.registry.items() if each.rpartition("-v")[0] == env_id]
    return gym.registry.get(env_id) or max(versions, key=lambda spec: spec.version or 0, default=None)


def takes(function: Callable[..., object], keyword: str, *, by_name: bool = False) -> bool:
    """Whether `function` accepts this keyword argument. With `by_name`, `**kwargs` doesn't count."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    if keyword in parameters:
        return True
    return not by_name and any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def render_mode_for(env: Any) -> str:
    """The mode in which to render an env, its class or its spec: pictures, unless it says that it has only text."""
    if isinstance(env, EnvSpec):
        env = load_env_creator(env.entry_point) if isinstance(env.entry_point, str) else env.entry_point
    metadata = getattr(env.func if isinstance(env, partial) else env, "metadata", None)
    modes = (metadata.get("render_modes") or ()) if isinstance(metadata, Mapping) else ()
    return next((mode for mode in RENDER_MODES if mode in modes), RENDER_MODES[0])


def game_that_renders(make: Callable[..., Any]) -> Any:
    game = make(render_mode=render_mode_for(make))
    if render_mode_for(game) == render_mode_for(make):
        return game
    game.close()  # A function doesn't tell which modes its game has, so that shows only now.
    return make(render_mode=render_mode_for(game))


def build(source: Any, *, render: bool = False) -> Any:
    """Makes an env from an unpickled spec, instance, class or function."""
    options: dict[str, Any] = {"render_mode": render_mode_for(source)} if render else {}
    if isinstance(source, EnvSpec):
        return gym.make(source, **options)
    if isinstance(source, MultiAgent):
        can_render = render and takes(source.make, "render_mode")
        return ParallelGame(game_that_renders(source.make) if can_render else source.make(), source)
    is_class = isinstance(getattr(source, "func", source), type)  # `func` looks inside a `partial`.
    if is_env(source):
        env = source
    elif is_class and takes(source, "render_mode"):
        env = source(**options)
    else:
        env = source()
    if isinstance(env, MultiAgent):
        return build(env, render=render)
    if render and isinstance(env, CompiledEnv) and type(env).render is not gym.Env.render:
        env.render_mode = render_mode_for(env)
    if render and hasattr(type(env), "_render_to_arrays"):
        env._render_to_arrays()
    if isinstance(env, gym.vector.VectorEnv):
        raise TypeError("The factory returned a vector env. Pass nbr.Batched(make), where make(n) returns n envs.")
    if not is_env(env):
        raise TypeError(f"The factory returned {env!r:.80}, which is not an env. Does it lack a `return`?")
    return env
