"""Converts between the nested values of Gymnasium spaces and flat lists of arrays."""

import copy
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
"""The spaces whose values are arrays of a fixed shape."""
_GUESSED_OBJECT_BYTES = 200
"""What a value of no fixed shape, such as a text, counts for when the size of a batch is estimated."""
_HUGE_SAMPLE = 1e4
"""A sampled float beyond this size is taken to come from a bound that only stands for "unbounded"."""


@dataclass(frozen=True)
class Leaf:
    """A part of a space that is neither Dict nor Tuple, with the `path` of keys that leads to it.

    A leaf is "ragged" if its values have no fixed shape, as with Text or Graph. Its arrays then hold Python objects.
    """

    path: tuple[str | int, ...]
    space: Any
    """A Gymnasium space. Callers know its class from `is_discrete` or from their head, which mypy can't follow."""
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def is_ragged(self) -> bool:
        return self.dtype.hasobject

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)

    def outside(self, array: np.ndarray) -> np.ndarray:
        """Marks the entries of a batch that are not in this discrete leaf's space."""
        space = self.space
        start = getattr(space, "start", 0)
        size = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
        return (array < start) | (array > start + (size - 1))

    def one_hot_start(self, shape: Sequence[int | None]) -> int | None:
        """The space's first value if it is a Discrete that an input of this shape takes one-hot, and otherwise None."""
        space = self.space
        if isinstance(space, spaces.Discrete) and space.n > 1 and tuple(shape) == (space.n,):
            return int(space.start)
        return None

    def name(self, whole: str) -> str:
        """How an error refers to this leaf of `whole`, such as `observation['goal']`."""
        return whole + "".join(f"[{key!r}]" for key in self.path)

    def fit(self, value: Any, what: str, lead: tuple[int, ...] = ()) -> Any:
        """Converts `value` to this leaf's shape and type, and raises where NumPy would silently broadcast or round.

        `what` names the value in an error, and `lead` is the shape of the batch, if `value` is one.
        """
        if self.is_ragged:
            return _objects(value, lead[0], self.name(what)) if lead else copy.deepcopy(value)
        array = np.asarray(value)
        shape = lead + self.shape
        if array.shape != shape:
            # Only a single number may come in another shape, such as `[0.5]` for `0.5`.
            if math.prod(self.shape) != 1 or array.size != math.prod(shape) or array.shape[: len(lead)] != lead:
                raise ValueError(f"{self.name(what)} has shape {array.shape}, but {self.space} needs shape {shape}.")
            array = array.reshape(shape)
        if array.dtype == self.dtype:
            return array
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{self.name(what)} is {value!r:.80}, but {self.space} needs numbers.")
        if self.dtype.kind == "f":
            return array.astype(self.dtype)
        with np.errstate(invalid="ignore"):
            cast = array.astype(self.dtype)
        if (cast != array).any():
            raise ValueError(
                f"{self.name(what)} holds {array[cast != array].flat[0]}, which the {self.dtype} of {self.space} "
                "can't hold. Change the value, or the space's dtype."
            )
        return cast

    def fit_action(self, value: Any, what: str, count: int) -> np.ndarray:
        """Like `fit`, for a batch of actions. A Box's may lie outside its bounds, as they are clipped for the env."""
        array = self.fit(value, what, (count,))
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise FloatingPointError(f"{self.name(what)} holds NaN.")
        if self.is_discrete:
            outside = self.outside(array)
            if outside.any():
                raise ValueError(f"{self.name(what)} holds {array[outside].flat[0]}, which is outside {self.space}.")
        return array


def _objects(values: Any, count: int, what: str) -> np.ndarray:
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != count:
        raise ValueError(f"{what} must be a sequence with one entry for each of {count} envs, not {values!r:.80}.")
    return np.fromiter(map(copy.deepcopy, values), object, count)


class FlatSpace:
    """A space as a list of its leaves, with conversions between nested values and one array per leaf."""

    def __init__(self, space: spaces.Space) -> None:
        self.space: Any = space
        self.leaves = tuple(_leaves(space, ()))
        self.is_single = len(self.leaves) == 1 and not self.leaves[0].path
        self._nested = _numbered(space, iter(range(len(self.leaves))))
        self.has_discrete = any(leaf.is_discrete for leaf in self.leaves)
        self.nbytes = sum(
            _GUESSED_OBJECT_BYTES if leaf.is_ragged else math.prod(leaf.shape) * leaf.dtype.itemsize
            for leaf in self.leaves
        )
        """The size of one value in bytes."""

    def empty(self, *lead: int) -> list[np.ndarray]:
        return [np.empty(lead + leaf.shape, leaf.dtype) for leaf in self.leaves]

    def nest(self, parts: Sequence[Any]) -> Any:
        """Puts one value per leaf into the space's dicts and tuples."""
        return parts[0] if self.is_single else map_nested(parts.__getitem__, self._nested)

    def fit(self, value: Any, what: str, lead: tuple[int, ...] = ()) -> list[Any]:
        """Takes a nested value apart into its leaves, and checks each with `Leaf.fit`."""
        if self.is_single:
            return [self.leaves[0].fit(value, what, lead)]
        return [leaf.fit(self.part(value, leaf, what), what, lead) for leaf in self.leaves]

    def fit_actions(self, value: Any, what: str, count: int) -> list[np.ndarray]:
        return [leaf.fit_action(self.part(value, leaf, what), what, count) for leaf in self.leaves]

    def part(self, value: Any, leaf: Leaf, what: str) -> Any:
        """What a nested value holds for one leaf."""
        try:
            for key in leaf.path:
                value = value[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"{leaf.name(what)} is missing, and {self.space} needs it.") from None
        return value

    def samples(self, count: int) -> list[np.ndarray]:
        """The leaves of `count` samples. They are the same every time, and the space's own generator isn't used."""
        space = copy.deepcopy(self.space)
        space.seed(0)
        parts = self.empty(count)
        for row in range(count):
            for part, value in zip(parts, self.fit(space.sample(), "a sample")):
                part[row] = value
        return parts

    def moderate_samples(self, count: int) -> list[np.ndarray]:
        """Samples without huge floats. A Box may use the largest float for "unbounded", which overflows any network."""
        samples = []
        for part in self.samples(count):
            if part.dtype.kind == "f":
                # The sine turns a huge number into a small one that still differs from sample to sample.
                part = np.where(np.abs(part) > _HUGE_SAMPLE, np.sin(part), part)
            samples.append(part)
        return samples

    def clipper(self) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        """Makes the function that gives the leaves of actions this space's types, and clips them to its bounds."""
        rules = [_clipper(leaf) for leaf in self.leaves]
        if len(rules) == 1:  # This runs at every step, and most spaces have one leaf.
            return lambda actions: [rules[0](actions[0])]
        return lambda actions: list(map(operator.call, rules, actions))


def _clipper(leaf: Leaf) -> Callable[[np.ndarray], np.ndarray]:
    space = leaf.space
    dtype = leaf.dtype
    if isinstance(space, spaces.Box) and not (np.isinf(space.low).all() and np.isinf(space.high).all()):
        low = space.low
        high = space.high
        return lambda part: np.minimum(np.maximum(part, low), high)
    return lambda part: part if part.dtype is dtype else part.astype(dtype)


def _leaves(space: spaces.Space, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _leaves(part, (*path, key))
    elif isinstance(space, _FIXED):
        yield Leaf(path, space, tuple(map(int, space.shape or ())), np.dtype(space.dtype))
    else:
        yield Leaf(path, space, (), np.dtype(object))


def _numbered(space: spaces.Space, numbers: Iterator[int]) -> Any:
    """The space's structure of dicts and tuples, with the index of each leaf in its place."""
    if isinstance(space, spaces.Dict):
        return {key: _numbered(part, numbers) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_numbered(part, numbers) for part in space.spaces)
    return next(numbers)


def map_nested(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Applies `function` to the matching leaves of structures of dicts, tuples and lists."""
    if isinstance(first, Mapping):
        return {key: map_nested(function, part, *[other[key] for other in others]) for key, part in first.items()}
    if isinstance(first, tuple | list):
        parts = [map_nested(function, *matching) for matching in zip(first, *others, strict=True)]
        return tuple(parts) if isinstance(first, tuple) else parts
    return function(first, *others)


def leaves_of(nested: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, nested)
    return found


def has_nan(array: np.ndarray) -> bool:
    # `argmax` finds the first NaN, several times faster than `isnan` would.
    return array.dtype.kind == "f" and array.size > 0 and math.isnan(array.item(array.argmax()))


def all_finite(array: np.ndarray) -> bool:
    # `argmax` finds a NaN or +inf, and `argmin` finds -inf. On a small array, that is quicker than `np.isfinite`.
    return not array.size or (math.isfinite(array.item(array.argmax())) and math.isfinite(array.item(array.argmin())))
