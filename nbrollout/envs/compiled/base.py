"""`CompiledEnv`: an ordinary Gymnasium env in the notebook, whose methods a pool's workers compile."""

import copy
import functools
import inspect
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from nbrollout.spaces import FlatSpace

_FIXED_SHAPE = spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary


class CompiledEnv(gym.Env):
    """The base of an env that a pool compiles with Numba. Anywhere else, it runs as the plain Python that it is.

    A subclass sets `observation_space` and `action_space`, and writes `start`, `advance` and `observe`. Its annotated
    fields are its settings and its state: each an int, a float, a bool, or a NumPy array of fixed shape. It may also
    write `legal(self, out)`, which sets `out[action] = 1` for each legal action, and becomes `info["action_mask"]`.

    Args:
        render_mode: For a subclass that has a `render` method.
        **fields: Values in place of the fields' defaults, or of `max_episode_steps`.

    Attributes:
        max_episode_steps: An episode is truncated after this many steps. None means never.

    Raises:
        TypeError: A keyword is not a field.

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
    """A float field that each info has, under the same name."""

    def __init__(self, render_mode: str | None = None, **fields: Any) -> None:
        known = [name for name in (*annotations_of(type(self)), "max_episode_steps") if not name.startswith("_")]
        if unknown := [name for name in fields if name not in known]:
            raise TypeError(f"{type(self).__name__} has no field {unknown[0]!r}. It has {', '.join(known)}.")
        self.render_mode = render_mode
        for name, value in fields.items():
            setattr(self, name, np.array(value) if isinstance(value, np.ndarray | list | tuple) else value)

    # The decorator makes `help` show the constructor's own arguments.
    @functools.wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # This gives each env arrays of its own, also if a subclass's `__init__` doesn't call ours.
        env = super().__new__(cls)
        vars(env).update({name: copy.copy(getattr(cls, name)) for name in annotations_of(cls) if hasattr(cls, name)})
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
        if unknown := [name for name in options if name not in annotations_of(type(self))]:
            raise ValueError(f"options gives values to fields, and {type(self).__name__} has no field {unknown[0]!r}.")
        super().reset(seed=seed)
        before, self._steps = {name: getattr(self, name) for name in options}, 0
        vars(self).update(options)
        try:
            self.start(self.np_random)
        finally:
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
        """Widens an action. Arithmetic with a float32 would stay float32 in NumPy, and become float64 in Numba."""
        space = self.action_space
        if isinstance(space, spaces.Discrete):
            if not (np.size(action) == 1 and (number := np.asarray(action).item()) - space.start in range(space.n)):
                raise ValueError(f"The action {action!r:.80} is not in {space}.")
            return int(number)
        return np.array(action, wide_dtype(space)).reshape(space.shape) if isinstance(space, _FIXED_SHAPE) else action

    def _observation(self) -> Any:
        if isinstance(space := self.observation_space, spaces.Box):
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
        if (returned := self.observe(out)) is not None and returned is not out:  # type: ignore[func-returns-value]
            raise TypeError("observe must write into out, as in out[0] = self.position, and return nothing.")
        return out

    def _info(self) -> dict[str, Any]:
        info = {self._number_in_info: getattr(self, self._number_in_info)} if self._number_in_info else {}
        if legal := getattr(self, "legal", None):
            info["action_mask"] = out = np.zeros(mask_width(self.action_space), np.int8)
            if (returned := legal(out)) is not None and returned is not out:
                raise TypeError("legal must write into out, as in out[action] = 1, and return nothing.")
        return info


def annotations_of(cls: type) -> dict[str, Any]:
    """The annotated fields of a subclass, with their annotations."""
    return _annotations_of(cls)


@functools.lru_cache(256)
def _annotations_of(cls: type) -> dict[str, Any]:
    own = [each for each in reversed(cls.__mro__) if each not in CompiledEnv.__mro__]
    found = {name: kind for each in own for name, kind in inspect.get_annotations(each).items()}
    reserved = {*inspect.get_annotations(gym.Env), *inspect.get_annotations(CompiledEnv)}
    return {name: kind for name, kind in found.items() if name not in reserved and "ClassVar" not in str(kind)}


def wide_dtype(space: Any) -> np.dtype:
    return np.dtype(np.float64 if space.dtype.kind == "f" else np.int64)


def mask_width(space: Any) -> int:
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise TypeError(f"legal is for Discrete and MultiDiscrete actions, and the action space is {space}.")
    return int(space.n if isinstance(space, spaces.Discrete) else space.nvec.sum())
