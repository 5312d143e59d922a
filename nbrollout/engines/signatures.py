"""Matches a network's inputs to the parts of the observation and of the recurrent state."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbrollout.core.spaces import Leaf, leaves_of, map_nested
from nbrollout.engines import matching
from nbrollout.engines.base import NetworkInput, NetworkUse
from nbrollout.engines.tensorflow.networks import declared_inputs


class OneHot(NamedTuple):
    """A Discrete feed that the network takes one-hot."""

    feed: int
    start: int
    size: int
    dtype: str


@dataclass(frozen=True)
class Signature:
    """How to call a network: which array feeds each of its inputs, and how they are nested."""

    argument: Any
    """The network's one argument, nested as the network takes it, with an index into `feeds` for each tensor."""
    feeds: tuple[NetworkInput, ...]
    one_hot: tuple[OneHot, ...] = ()


def retyped_inputs(net: Any, signature: Signature) -> list[Any]:
    """The symbolic inputs that were declared as integers, and are given floats because `normalize=` scales them."""
    inputs = declared_inputs(net)
    pairs = [] if inputs is None else zip(leaves_of(inputs), signature.feeds)
    return [tensor for tensor, feed in pairs if "int" in tensor.dtype and feed.dtype == "float32"]


def own_signature(net: Any) -> Signature | None:
    """Guesses the signature before the spaces are known, for a Keras model with one input of fixed shape."""
    inputs = declared_inputs(net)
    tensors = [] if inputs is None else leaves_of(inputs)
    if len(tensors) != 1 or None in tensors[0].shape[1:]:
        return None
    return Signature(map_nested(lambda _: 0, inputs), (NetworkInput(0, tuple(tensors[0].shape[1:]), tensors[0].dtype),))


def input_name(leaf: Leaf) -> str | None:
    """A name for a Keras `Input` that is matched to this part of a nested observation, however deep it is."""
    return matching.joined_name(leaf.path)


def signatures(net: Any, use: NetworkUse) -> Iterator[Signature]:
    """The ways that the network may want to be called, likeliest first."""
    options = layouts(use)
    inputs = declared_inputs(net)
    if inputs is not None:
        yield _matched(inputs, use, _state_shapes(use))
        return
    for argument, feeds in options:
        native = [np.dtype(feed.dtype) for feed in feeds]
        likely = [np.dtype("f4") if each.kind in "fb" or each.itemsize == 1 else each for each in native]
        for dtypes in dict.fromkeys(map(tuple, (likely, native, [np.dtype("f4")] * len(native)))):
            yield Signature(argument, tuple(feed._replace(dtype=dtype.name) for feed, dtype in zip(feeds, dtypes)))


def layouts(use: NetworkUse) -> list[tuple[Any, list[NetworkInput]]]:
    """What a network that declares no inputs may take: each `Signature.argument`, with feeds in the space's own types.

    Parts of no fixed shape are left out.
    """
    flat_space = use.observations
    leaves = flat_space.leaves
    feeds = [NetworkInput(at, leaf.shape, leaf.dtype.name) for at, leaf in enumerate(leaves) if not leaf.is_ragged]
    if not feeds:
        raise _no_fixed_shape(use.name, leaves[0])
    positions = itertools.count()
    alone = without_none(flat_space.nest([None if leaf.is_ragged else next(positions) for leaf in leaves]))
    found: list[tuple[Any, list[NetworkInput]]] = []
    if use.state is not None:
        states = [NetworkInput(at, shape, "float32") for at, shape in enumerate(_state_shapes(use), len(leaves))]
        found.append(([alone, map_nested(lambda _: next(positions), use.state)], feeds + states))
    if use.state is None or use.is_critic:  # A recurrent head's critic may take the state, but need not.
        found.append((alone, feeds))
    needed = [feed for feed in feeds if feed.source not in use.mask_leaves]
    if use.mask_leaves and use.state is None and len(needed) == 1:
        found.append((0, needed))
    return found


def _state_shapes(use: NetworkUse) -> list[tuple[int, ...]]:
    return [] if use.state is None else [part.shape for part in leaves_of(use.state)]


def without_none(nested: Any) -> Any:
    """Drops the parts that are None from dicts. Tuples keep theirs, so that the other parts keep their positions."""
    if isinstance(nested, dict):
        return {key: without_none(part) for key, part in nested.items() if part is not None}
    return tuple(map(without_none, nested)) if isinstance(nested, tuple) else nested


def _no_fixed_shape(name: str, leaf: Leaf) -> ValueError:
    return ValueError(
        f"{name} can't take {leaf.name('observation')}, because {leaf.space} has no fixed shape. "
        "Encode it as numbers in a wrapper, or make the policy a function."
    )


def _has_key(leaf: Leaf) -> bool:
    return any(isinstance(key, str) for key in leaf.path)


def _sources(inputs: Any, use: NetworkUse, state_shapes: list[tuple[int, ...]]) -> list[int]:
    """For each input, the index of the leaf that feeds it, with the state's leaves last."""
    name = use.name
    flat_space = use.observations
    tensors = leaves_of(inputs)
    paths = matching.paths_of(inputs)
    leaves = flat_space.leaves
    labels = [matching.label_of(path, tensor.name) for path, tensor in zip(paths, tensors)]
    parts = [leaf.path for leaf in leaves]
    sources = [matching.named_part(path, label, parts) for path, label in zip(paths, labels)]
    fixed = [at for at, leaf in enumerate(leaves) if not leaf.is_ragged]
    if use.is_critic and len(tensors) <= len(fixed) and not _ends_in_state(tensors, sources, state_shapes):
        state_shapes = []
    # The state goes to the last inputs that aren't named after a key; or, if there are too few, to the very last.
    unnamed = [at for at, source in enumerate(sources) if source is None]
    takers = unnamed if len(unnamed) >= len(state_shapes) else range(len(tensors))
    takers = takers[max(0, len(takers) - len(state_shapes)) :]
    for number, at in zip(matching.state_order([paths[at] for at in takers], use.state), takers):
        sources[at] = len(leaves) + number
    unnamed = [at for at, source in enumerate(sources) if source is None]
    free = [at for at in fixed if at not in sources]
    for source in sources:
        if source is not None and source < len(leaves) and leaves[source].is_ragged:
            raise _no_fixed_shape(name, leaves[source])

    if len(unnamed) < len(free):
        free = [at for at in free if at not in use.mask_leaves]
    has_keys = any(_has_key(leaves[at]) for at in free)
    has_wrong_keys = isinstance(inputs, Mapping) and _has_key(leaves[0])
    pairs = dict(zip(unnamed, free)) if len(unnamed) == len(free) else {}
    if has_keys and not has_wrong_keys and len(unnamed) <= len(free) and len(free) > 1:
        fitting = {at: [source for source in free if _fits(tensors[at], leaves[source])] for at in unnamed}
        if all(fitting.values()):
            pairs = _only_pairs(fitting, labels, use)
    if len(tensors) <= len(state_shapes) or len(pairs) < len(unnamed) or (unnamed and has_wrong_keys):
        given = [f"{leaves[at].name('observation')} {leaves[at].shape}" for at in fixed]
        given += [f"state {shape}" for shape in state_shapes]
        taken = ", ".join(f"{label} {tensor.shape}" for label, tensor in zip(labels, tensors))
        advice = "Name each Input after the key that it takes" if _has_key(leaves[0]) else "Match them"
        advice = "A recurrent network needs state=, its initial state" if len(tensors) > len(given) else advice
        raise ValueError(
            f"{name} takes {taken}, but would be given {', '.join(given)}. "
            f"{advice}; or wrap the env in gymnasium.wrappers.FlattenObservation."
        )
    return [pairs[at] if source is None else source for at, source in enumerate(sources)]


def _fits(tensor: Any, leaf: Leaf) -> bool:
    wanted = tuple(tensor.shape[1:])
    is_alike = _squeezed(wanted) == _squeezed(leaf.shape) or _allows(wanted, leaf.shape)
    return is_alike or leaf.one_hot_start(wanted) is not None


def _allows(wanted: tuple[int | None, ...], given: tuple[int, ...]) -> bool:
    return len(wanted) == len(given) and all(a in (b, None) for a, b in zip(wanted, given))


def _only_pairs(fitting: dict[int, list[int]], labels: list[str], use: NetworkUse) -> dict[int, int]:
    """The leaf for each input that isn't named after a key. It raises if one of them could take several."""
    leaves = use.observations.leaves
    pairs = matching.only_matching(fitting, labels, [leaf.path for leaf in leaves])
    for at in (at for at in fitting if at not in pairs):
        options = [leaves[source] for source in fitting[at] if source not in pairs.values()]
        if len(options) > 1:
            raise ValueError(
                f"{use.name}'s input {labels[at]!r} fits {' and '.join(leaf.name('observation') for leaf in options)}. "
                f"Name each Input after the key that it takes, as in keras.Input(..., name={input_name(options[0])!r})."
            )
    return pairs


def _ends_in_state(tensors: list[Any], sources: list[int | None], state_shapes: list[tuple[int, ...]]) -> bool:
    """Whether a critic that takes only some keys, by name, takes the state after them."""
    count = len(tensors) - len(state_shapes)
    return (
        count > 0
        and None not in sources[:count]
        and all(source is None for source in sources[count:])
        and [tuple(tensor.shape[1:]) for tensor in tensors[count:]] == state_shapes
    )


def _matched(inputs: Any, use: NetworkUse, state_shapes: list[tuple[int, ...]]) -> Signature:
    name = use.name
    flat_space = use.observations
    tensors = leaves_of(inputs)
    sources = _sources(inputs, use, state_shapes)
    shapes = [*(leaf.shape for leaf in flat_space.leaves), *state_shapes]
    feeds: list[NetworkInput] = []
    one_hot = []
    for tensor, source in zip(tensors, sources):
        wanted = tuple(tensor.shape[1:])
        given_shape = shapes[source]
        leaf = flat_space.leaves[source] if source < len(flat_space.leaves) else None
        start = leaf.one_hot_start(wanted) if leaf else None
        if start is not None:
            one_hot.append(OneHot(len(feeds), start, wanted[0], tensor.dtype))
            feeds.append(NetworkInput(source, (), "int32"))
            continue
        if _allows(wanted, given_shape):
            wanted = given_shape
        elif None in wanted or _squeezed(wanted) != _squeezed(given_shape):
            what = f"{leaf.name('an observation')} from {leaf.space}" if leaf else "state"
            advice = "Make them the same"
            if leaf and math.prod(size or 1 for size in wanted) == math.prod(given_shape):
                advice = "Wrap the env in gymnasium.wrappers.FlattenObservation, or change the input"
            raise ValueError(f"{name}'s input has shape {tensor.shape}, but {what} has shape {given_shape}. {advice}.")
        feeds.append(NetworkInput(source, wanted, tensor.dtype))
    positions = iter(range(len(feeds)))
    return Signature(map_nested(lambda _: next(positions), inputs), tuple(feeds), tuple(one_hot))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
