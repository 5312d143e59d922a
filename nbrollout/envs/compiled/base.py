"""`CompiledEnv`: an ordinary Gymnasium env, whose methods a pool's workers compile."""

import copy
import dis
import functools
import inspect
from types import CodeType
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace

_FIXED_SHAPE = spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary


class CompiledEnv(gym.Env):
    """The base of an env that a pool compiles. Anywhere else, it runs as the plain Python that it is.

    A subclass sets `observation_space` and `action_space`, and writes `start`, `advance` and `observe`. Its annotated
    fields are its settings and its state: numbers, strings, NumPy arrays, and lists or tuples of those. It may also
    write `legal(self, out)`, which sets `out[action] = 1` for each legal action, and becomes `info["action_mask"]`.

    Args:
        render_mode: For a subclass that has a `render` method.
        **fields: Values in place of the fields' defaults, or of `max_episode_steps`.

    Attributes:
        max_episode_steps: An episode is truncated after this many steps. None means never.

    Raises:
        TypeError: A keyword is not a field, or `observe` or `legal` replaces `out` and never writes into it.

    Example:
        >>> from gymnasium import spaces
        >>> class Corridor(nbr.CompiledEnv):
        ...     observation_space, action_space = spaces.Discrete(11), spaces.Discrete(2)
        ...     position: int = 0
        ...     def start(self, rng):
        ...         self.position = 0
        ...     def advance(self, action, rng):
        ...         self.position = max(0, self.position + (1 if action else -1))
        ...         return -1.0, self.position == 10
        ...     def observe(self, out):
        ...         out[0] = self.position
        >>> with nbr.RolloutPool(Corridor, num_workers=1) as pool:
        ...     pool.compiled, pool.collect(1000).rewards.shape
        (True, (1000, 8))
    """

    max_episode_steps: int | None = None
    _steps: int = 0
    """How many steps the episode has taken."""
    _number_in_info: ClassVar[str | None] = None
    """The name of a float field that is put into every info, as FrozenLake does with `prob`."""
    _needs_checks: ClassVar[bool] = True
    """Whether Python takes a step again whenever compiled code has reached a new branch."""

    def __init__(self, render_mode: str | None = None, **fields: Any) -> None:
        known = [name for name in (*annotations_of(type(self)), "max_episode_steps") if not name.startswith("_")]
        unknown = [name for name in fields if name not in known]
        if unknown:
            raise TypeError(f"{type(self).__name__} has no field {unknown[0]!r}. It has {', '.join(known)}.")
        self.render_mode = render_mode
        for name, value in fields.items():
            if isinstance(value, list | tuple) and isinstance(getattr(self, name, None), list | tuple):
                value = copy.deepcopy(value)
            elif isinstance(value, np.ndarray | list | tuple):
                value = np.array(value)
            setattr(self, name, value)

    # The decorator makes `help` show the constructor's own arguments.
    @functools.wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # This gives each env arrays of its own, also if a subclass's `__init__` doesn't call ours.
        env = super().__new__(cls)
        for name in ("observe", "legal"):
            code = getattr(getattr(cls, name, None), "__code__", None)
            if code:
                _check_writes_in_place(code)
        for name in annotations_of(cls):
            if hasattr(cls, name):
                default = getattr(cls, name)
                vars(env)[name] = copy.deepcopy(default) if isinstance(default, list) else copy.copy(default)
        return env

    def start(self, rng: np.random.Generator) -> None:
        """Write this: it sets the state for a new episode.

        Args:
            rng: The env's `np_random`, for all of its random numbers.

        Raises:
            NotImplementedError: The subclass hasn't written it.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method start(self, rng), which begins an episode.")

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        """Write this: it takes one step.

        Args:
            action: An int for a Discrete space. Otherwise an array of int64, or of float64 for a Box of floats.
            rng: The env's `np_random`, for all of its random numbers.

        Returns:
            The reward, and whether the episode has ended.

        Raises:
            NotImplementedError: The subclass hasn't written it.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method advance(self, action, rng), for one step.")

    def observe(self, out: Any) -> None:
        """Write this: it fills in the observation.

        Args:
            out: An array of zeros in the space's shape and dtype. For a Discrete space, it has one element.

        Raises:
            NotImplementedError: The subclass hasn't written it.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method observe(self, out), for the observation.")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Begins an episode, through `start`.

        Args:
            seed: Seeds `np_random`.
            options: Values for fields, which they have only while `start` runs.

        Returns:
            The observation and the info.

        Raises:
            ValueError: An option is not a field.
        """
        options = options or {}
        unknown = [name for name in options if name not in annotations_of(type(self))]
        if unknown:
            raise ValueError(f"options gives values to fields, and {type(self).__name__} has no field {unknown[0]!r}.")
        super().reset(seed=seed)
        before = {name: getattr(self, name) for name in options}
        self._steps = 0
        vars(self).update(options)
        try:
            self.start(self.np_random)
        finally:
            # The fields get their old values back, except for those that `start` itself has assigned.
            vars(self).update({name: old for name, old in before.items() if getattr(self, name) is options[name]})
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Takes one step, through `advance`.

        Args:
            action: An action from `action_space`.

        Returns:
            The observation, the reward, `terminated`, `truncated` and the info.

        Raises:
            TypeError: `advance` didn't return two things.
            ValueError: The action doesn't fit the space.
        """
        result = self.advance(self._plain(action), self.np_random)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"advance gave {result!r:.80}. End it with: return reward, has_ended")
        self._steps += 1
        truncated = bool(self.max_episode_steps and self._steps >= self.max_episode_steps)
        return self._observation(), float(result[0]), bool(result[1]), truncated, self._info()

    def _plain(self, action: Any) -> Any:
        """The action as an int, or as an array of 64-bit numbers.

        Arithmetic with a float32 would stay float32, and so would the fields that it goes into.
        """
        space = self.action_space
        if isinstance(space, spaces.Discrete):
            if np.size(action) == 1:
                number = np.asarray(action).item()
                if number - space.start in range(space.n):
                    return int(number)
            raise ValueError(f"The action {action!r:.80} is not in {space}.")
        if isinstance(space, _FIXED_SHAPE):
            return np.array(action, wide_dtype(space)).reshape(space.shape)
        return action

    def _observation(self) -> Any:
        space = self.observation_space
        if isinstance(space, spaces.Box):
            return self._filled_by_observe(np.zeros(space.shape or 1, space.dtype)).reshape(space.shape)
        flat_space = FlatSpace(space)
        parts = [np.zeros(leaf.shape or 1, leaf.dtype) for leaf in flat_space.leaves]
        self._filled_by_observe(flat_space.nest(parts))
        return flat_space.nest(
            [
                part.item() if isinstance(leaf.space, spaces.Discrete) else part.reshape(leaf.shape)
                for leaf, part in zip(flat_space.leaves, parts)
            ]
        )

    def _filled_by_observe(self, out: Any) -> Any:
        # A subclass may return something, whatever the annotation of `observe` says.
        returned = self.observe(out)  # type: ignore[func-returns-value]
        if returned is not None and returned is not out:
            raise TypeError("observe must write into out, as in out[0] = self.position, and return nothing.")
        return out

    def _info(self) -> dict[str, Any]:
        info = {self._number_in_info: getattr(self, self._number_in_info)} if self._number_in_info else {}
        legal = getattr(self, "legal", None)
        if legal:
            out = np.zeros(mask_width(self.action_space), np.int8)
            info["action_mask"] = out
            returned = legal(out)
            if returned is not None and returned is not out:
                raise TypeError("legal must write into out, as in out[action] = 1, and return nothing.")
        return info


@functools.lru_cache(256)
def _check_writes_in_place(code: CodeType) -> None:
    """Raises if a method begins with `out = ...`, since the array that it was given would then stay all zeros."""
    if code.co_argcount != 2:
        return
    out = code.co_varnames[1]
    for each in dis.get_instructions(code):
        if each.opcode not in (*dis.haslocal, *dis.hasfree):
            continue
        # From Python 3.13, one instruction may do two things, as STORE_FAST_LOAD_FAST does.
        names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        if out in names:
            verbs = [word for word in each.opname.split("_") if word in ("LOAD", "STORE")]
            if verbs and verbs[names.index(out)] == "STORE":
                raise TypeError(f"{code.co_name} must write into {out}, and not replace it. Write {out}[:] = ...")
            return


def annotations_of(cls: type) -> dict[str, Any]:
    """The annotated fields of a subclass, with their annotations."""
    return _annotations_of(cls)


@functools.lru_cache(256)
def _annotations_of(cls: type) -> dict[str, Any]:
    own = [each for each in reversed(cls.__mro__) if each not in CompiledEnv.__mro__]
    found = {name: kind for each in own for name, kind in inspect.get_annotations(each).items()}
    reserved = {*inspect.get_annotations(gym.Env), *inspect.get_annotations(CompiledEnv)}
    return {name: kind for name, kind in found.items() if name not in reserved and "ClassVar" not in str(kind)}


def wide_dtype(space: gym.Space) -> np.dtype:
    """The dtype in which `advance` gets the actions of this space."""
    return np.dtype(np.float64 if np.dtype(space.dtype).kind == "f" else np.int64)


def mask_width(space: gym.Space) -> int:
    """The length of an action mask for this space."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise TypeError(f"legal is for Discrete and MultiDiscrete actions, and the action space is {space}.")
    return int(space.n if isinstance(space, spaces.Discrete) else space.nvec.sum())


def is_compiled_env(env: object) -> bool:
    """Whether it is a `CompiledEnv`, or wraps one."""
    return isinstance(env, gym.Env) and isinstance(env.unwrapped, CompiledEnv)
