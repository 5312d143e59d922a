"""Matches a network's inputs to the observation's and the state's leaves."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.policy.engine import Feed
from nbrollout.spaces import Layout, leaves_of, map_nested


@dataclass(frozen=True)
class Signature:
    argument: Any
    """The network's one argument, with the position of a feed in place of each tensor."""
    feeds: tuple[Feed, ...]


def declared_inputs(net: Any) -> Any:
    """The symbolic inputs of a Keras model that has them, nested as it takes them."""
    graph = getattr(net, "_functional", None) or net
    return graph.input if hasattr(graph, "_inputs_struct") else None


def own_signature(net: Any) -> Signature | None:
    """What the signature will be if the observation is one array that fits, which is known before the spaces are."""
    inputs = declared_inputs(net)
    tensors = [] if inputs is None else leaves_of(inputs)
    if len(tensors) != 1 or None in tensors[0].shape[1:]:
        return None
    return Signature(map_nested(lambda _: 0, inputs), (Feed(0, tuple(tensors[0].shape[1:]), tensors[0].dtype),))


def signatures(net: Any, name: str, layout: Layout, state: Any, *, state_is_optional: bool) -> Iterator[Signature]:
    """The ways that the network may want to be called, likeliest first."""
    if ragged := [leaf for leaf in layout.leaves if leaf.is_ragged]:
        raise ValueError(
            f"{name} can't take {ragged[0].space}, which has no fixed shape. Make the policy a function instead."
        )
    shapes = [leaf.shape for leaf in layout.leaves]
    state_shapes = [] if state is None else [part.shape for part in leaves_of(state)]
    if (inputs := declared_inputs(net)) is not None:
        count = len(leaves_of(inputs))
        skips_state = state_is_optional and count <= len(shapes)
        yield _matched(inputs, name, layout, [] if skips_state else state_shapes)
        return
    positions = iter(range(len(shapes) + len(state_shapes)))
    alone = layout.nest([next(positions) for _ in shapes])
    with_state = None if state is None else [alone, map_nested(lambda _: next(positions), state)]
    native = [leaf.dtype for leaf in layout.leaves]
    likely = [np.dtype("f4") if each.kind in "fb" or each.itemsize == 1 else each for each in native]
    for argument in [alone] if state is None else [with_state, alone] if state_is_optional else [with_state]:
        for dtypes in dict.fromkeys(map(tuple, (likely, native, [np.dtype("f4")] * len(native)))):
            feeds = [Feed(at, shape, dtype.name) for at, (shape, dtype) in enumerate(zip(shapes, dtypes))]
            if argument is with_state:
                feeds += [Feed(len(shapes) + at, shape, "float32") for at, shape in enumerate(state_shapes)]
            yield Signature(argument, tuple(feeds))


def _matched(inputs: Any, name: str, layout: Layout, state_shapes: list[tuple[int, ...]]) -> Signature:
    tensors = leaves_of(inputs)
    for_observation = tensors[: len(tensors) - len(state_shapes)]
    keys = [leaf.path[-1] if leaf.path else None for leaf in layout.leaves]
    names = [key or tensor.name for key, tensor in zip(_keys(inputs), for_observation)]
    if for_observation and all(keys.count(each) == 1 for each in names):
        sources = [keys.index(each) for each in names]
    elif len(for_observation) == len(keys) and not (isinstance(inputs, Mapping) and isinstance(keys[0], str)):
        sources = list(range(len(keys)))
    else:
        given = [f"{leaf.name('observation')} {leaf.shape}" for leaf in layout.leaves]
        given += [f"state {shape}" for shape in state_shapes]
        taken = ", ".join(f"{key or tensor.name} {tensor.shape}" for key, tensor in zip(_keys(inputs), tensors))
        advice = "A recurrent network needs state=, its initial state" if len(tensors) > len(given) else "Match them"
        raise ValueError(
            f"{name} takes {taken}, but would be given {', '.join(given)}. "
            f"{advice}; or wrap the env in gymnasium.wrappers.FlattenObservation."
        )
    sources += range(len(keys), len(keys) + len(state_shapes))
    shapes = [*(leaf.shape for leaf in layout.leaves), *state_shapes]
    feeds = []
    for tensor, source in zip(tensors, sources):
        wanted, given_shape = tuple(tensor.shape[1:]), shapes[source]
        if len(wanted) == len(given_shape) and all(a in (b, None) for a, b in zip(wanted, given_shape)):
            wanted = given_shape
        elif None in wanted or _squeezed(wanted) != _squeezed(given_shape):
            leaf = layout.leaves[source] if source < len(keys) else None
            what = f"{leaf.name('an observation')} from {leaf.space}" if leaf else "state"
            advice = "Make them the same"
            if leaf and math.prod(size or 1 for size in wanted) == getattr(leaf.space, "n", math.prod(given_shape)):
                advice = "Wrap the env in gymnasium.wrappers.FlattenObservation, or change the input"
            raise ValueError(f"{name}'s input has shape {tensor.shape}, but {what} has shape {given_shape}. {advice}.")
        feeds.append(Feed(source, wanted, tensor.dtype))
    positions = iter(range(len(feeds)))
    return Signature(map_nested(lambda _: next(positions), inputs), tuple(feeds))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _keys(nested: Any, key: Any = None) -> list[Any]:
    """The dict key that each leaf sits under, if it does."""
    if isinstance(nested, Mapping):
        return [found for own, part in nested.items() for found in _keys(part, own)]
    return [found for part in nested for found in _keys(part)] if isinstance(nested, list | tuple) else [key]
