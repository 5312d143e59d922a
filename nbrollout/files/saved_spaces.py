"""Stores Gymnasium spaces as plain data in saved files, and checks that a saved policy's spaces fit an env's."""

import math
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace, Leaf
from nbrollout.core.validation import TooLarge

_MAX_BINARY = 1 << 24
"""The most entries that a MultiBinary space in a file may have."""
_NO_BOUND = 1e5
"""Envs write a number of this size or more, such as the largest float, when they mean that there is no bound."""
_OTHER_SCALE = 50
"""If bounds are this many times further apart, the units have changed. Less may just be a larger level of a game."""
_PIXEL_RANGES = [(0, 255), (0, 1), (-1, 1), (-0.5, 0.5)]
"""The ranges to which images are usually scaled."""


class HasSpaces(Protocol):
    """Something that knows the spaces it was made for, such as a saved policy."""

    @property
    def observation_space(self) -> spaces.Space: ...

    @property
    def action_space(self) -> spaces.Space: ...


class _CustomSpace(spaces.Space[Any]):
    """Stands for a space of a kind that a file can't describe, such as that of MiniGrid's missions."""

    def sample(self, mask: Any = None, probability: Any = None) -> None:
        """A network is tried on samples of the whole observation, also of the parts that it doesn't read."""

    def __repr__(self) -> str:
        return "<a custom space>"


def to_record(space: spaces.Space) -> dict[str, Any]:
    """The space as plain data. A subclass is stored as Gymnasium's own class; a custom space loses its details."""
    match space:
        case spaces.Box():
            return {
                "kind": "Box",
                "low": space.low.copy(),
                "high": space.high.copy(),
                "dtype": np.dtype(space.dtype).name,
            }
        case spaces.Discrete():
            return {
                "kind": "Discrete",
                "n": int(space.n),
                "start": int(space.start),
                "dtype": np.dtype(space.dtype).name,
            }
        case spaces.MultiDiscrete():
            return {"kind": "MultiDiscrete", "nvec": space.nvec.copy(), "start": space.start.copy()}
        case spaces.MultiBinary():
            return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Dict():
            return {"kind": "Dict", "spaces": [(key, to_record(part)) for key, part in space.spaces.items()]}
        case spaces.Tuple() | spaces.OneOf():
            kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return {"kind": kind, "spaces": list(map(to_record, space.spaces))}
        case spaces.Text():
            return {"kind": "Text", "lengths": [space.min_length, space.max_length], "characters": space.characters}
        case spaces.Sequence():
            return {"kind": "Sequence", "space": to_record(space.feature_space), "stack": space.stack}
        case spaces.Graph():
            edges = None if space.edge_space is None else to_record(space.edge_space)
            return {"kind": "Graph", "nodes": to_record(space.node_space), "edges": edges}
    return {"kind": "Space"}


def from_record(record: dict[str, Any]) -> Any:
    """Makes the space that `to_record` described."""
    match record["kind"]:
        case "Box":
            return spaces.Box(record["low"], record["high"], record["low"].shape, record["dtype"])
        case "Discrete":
            # Older releases of Gymnasium have no `dtype` argument.
            options = {} if record["dtype"] == "int64" else {"dtype": record["dtype"]}
            return spaces.Discrete(record["n"], start=record["start"], **options)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(record["nvec"], record["nvec"].dtype, start=record["start"])
        case "MultiBinary":
            # A Box is no larger than the bounds that its file holds, but a tiny file can describe a huge MultiBinary.
            count = math.prod(np.ravel(record["n"]).tolist())
            if count > _MAX_BINARY:
                raise TooLarge(f"one of its spaces has {count:,} entries")
            return spaces.MultiBinary(record["n"])
        case "Dict":
            return spaces.Dict([(key, from_record(part)) for key, part in record["spaces"]])
        case "Tuple":
            return spaces.Tuple(list(map(from_record, record["spaces"])))
        case "OneOf":
            return spaces.OneOf(list(map(from_record, record["spaces"])))
        case "Text":
            return spaces.Text(record["lengths"][1], min_length=record["lengths"][0], charset=record["characters"])
        case "Sequence":
            return spaces.Sequence(from_record(record["space"]), stack=record["stack"])
        case "Graph":
            nodes = from_record(record["nodes"])
            edges = from_record(record["edges"]) if record["edges"] else record["edges"]
            return spaces.Graph(nodes, edges)
        case "Space":
            return _CustomSpace()
    raise ValueError(f"it holds a space of the unknown kind {record['kind']!r:.40}")


def check_fit(
    saved: HasSpaces, observation_space: spaces.Space, action_space: spaces.Space, saved_name: str, other_name: str
) -> None:
    """Raises unless the observations and actions of a saved policy would mean the same in these spaces.

    An observation's Box may have other bounds, unless they show that its numbers are scaled in another way. An
    action's may not, as it is clipped to them.
    """
    pairs = {"observation": (saved.observation_space, observation_space), "action": (saved.action_space, action_space)}
    for what, (own, other) in pairs.items():
        with_bounds = what == "action"
        if _meanings(own, with_bounds) != _meanings(other, with_bounds):
            raise ValueError(f"{saved_name} is for the {what} space {own}, but {other_name} has {other}.")
    for ours, theirs in zip(FlatSpace(saved.observation_space).leaves, FlatSpace(observation_space).leaves):
        if not (isinstance(ours.space, spaces.Box) and isinstance(theirs.space, spaces.Box)):
            continue
        at = _rescaled_entry(ours.space, theirs.space)
        if at is not None:
            own_range = _describe_range(ours.space, at)
            other_range = _describe_range(theirs.space, at)
            raise ValueError(
                f"{saved_name} is for an {ours.name('observation')} with numbers {own_range}, but {other_name} has "
                f"them {other_range}. Use the wrappers that the policy was trained with, or scale the observations "
                "with gym.wrappers.RescaleObservation. If only the stated bounds differ, give the env the policy's "
                "observation_space."
            )


def _describe_range(box: spaces.Box, at: int) -> str:
    return f"from {float(box.low.flat[at]):g} to {float(box.high.flat[at]):g}"


def _rescaled_entry(saved: spaces.Box, other: spaces.Box) -> int | None:
    """The flat index of an entry whose bounds show that the two spaces measure it in other units, if there is one."""
    bounds = np.array([saved.low, saved.high, other.low, other.high], np.float64).reshape(4, -1)
    is_bounded = (np.abs(bounds) < _NO_BOUND).all(0)
    low, high, other_low, other_high = np.where(is_bounded, bounds, 0)
    is_rescaled = (other_low > high) | (other_high < low)
    is_rescaled |= other_high - other_low >= _OTHER_SCALE * (high - low)
    # Narrower bounds usually just state the same numbers more exactly. The exception is an image whose bounds change
    # from one of the usual ranges of pixels to another.
    was_pixel = _is_pixel_range(low, high)
    is_pixel = _is_pixel_range(other_low, other_high)
    has_changed = (low != other_low) | (high != other_high)
    is_rescaled |= was_pixel & is_pixel & has_changed & ((high == 255) | (len(saved.shape) >= 2))
    found = np.flatnonzero(is_rescaled & is_bounded & (low < high))
    return int(found[0]) if len(found) else None


def _is_pixel_range(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.any([(low == first) & (high == last) for first, last in _PIXEL_RANGES], 0)


def _meanings(space: spaces.Space, with_bounds: bool) -> list[object]:
    return [_meaning(leaf, with_bounds) for leaf in FlatSpace(space).leaves]


def _meaning(leaf: Leaf, with_bounds: bool) -> object:
    """A value that is equal for two leaves if a policy for one can be used with the other."""
    if leaf.is_ragged:
        return leaf.path
    names: tuple[str, ...] = ()
    if leaf.is_discrete:
        names = ("n", "nvec", "start")
    elif with_bounds:
        names = ("low", "high")
    numbers = [np.ravel(getattr(leaf.space, name, ())).tolist() for name in names]
    return leaf.path, leaf.shape, leaf.is_discrete, leaf.dtype.kind == "f", numbers
