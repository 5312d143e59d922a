"""Matches a network's inputs to the parts of the observation and of the recurrent state, in the notebook."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbrollout.policy.engines.base import NetworkInput, NetworkUse
from nbrollout.spaces import FlatSpace, Leaf, leaves_of, map_nested


@dataclass(frozen=True)
class Signature:
    """How to call a network: which array feeds each of its inputs, and how they are nested."""

    argument: Any
    """The network's one argument, nested as the network takes it, with an index into `feeds` for each tensor."""
    feeds: tuple[NetworkInput, ...]
    one_hot: tuple[tuple[int, int, int, str], ...] = ()
    """For each Discrete feed that the network takes one-hot: its index, first value, size, and the type to give."""
    assumption: str | None = field(default=None, compare=False)
    """A warning, where the inputs might have been meant for other keys."""


def declared_inputs(net: Any) -> Any:
    """The symbolic inputs of a Keras model that has them, nested as it takes them."""
    graph = getattr(net, "_functional", None) or net
    return graph.input if hasattr(graph, "_inputs_struct") else None


def own_signature(net: Any) -> Signature | None:
    """Guesses the signature before the spaces are known, for a Keras model with one input of fixed shape."""
    inputs = declared_inputs(net)
    tensors = [] if inputs is None else leaves_of(inputs)
    if len(tensors) != 1 or None in tensors[0].shape[1:]:
        return None
    return Signature(map_nested(lambda _: 0, inputs), (NetworkInput(0, tuple(tensors[0].shape[1:]), tensors[0].dtype),))


def input_name(leaf: Leaf) -> str | None:
    """A name for a Keras `Input` that is matched to this part of a nested observation, however deep it is."""
    return re.sub(r"\W", "_", "_".join(map(str, leaf.path))) if _has_key(leaf) else None


def signatures(net: Any, use: NetworkUse) -> Iterator[Signature]:
    """The ways that the network may want to be called, likeliest first. Parts of no fixed shape are left out."""
    name, flat_space, state, state_is_optional = use.name, use.observations, use.state, use.is_critic
    fixed = [at for at, leaf in enumerate(flat_space.leaves) if not leaf.is_ragged]
    if not fixed:
        raise _no_fixed_shape(name, flat_space.leaves[0])
    state_shapes = [] if state is None else [part.shape for part in leaves_of(state)]
    if (inputs := declared_inputs(net)) is not None:
        yield _matched(inputs, use, state_shapes)
        return
    positions = iter(range(len(fixed) + len(state_shapes)))
    alone = without_none(flat_space.nest([None if leaf.is_ragged else next(positions) for leaf in flat_space.leaves]))
    with_state = None if state is None else [alone, map_nested(lambda _: next(positions), state)]
    native = [flat_space.leaves[at].dtype for at in fixed]
    likely = [np.dtype("f4") if each.kind in "fb" or each.itemsize == 1 else each for each in native]
    for argument in [alone] if state is None else [with_state, alone] if state_is_optional else [with_state]:
        for dtypes in dict.fromkeys(map(tuple, (likely, native, [np.dtype("f4")] * len(native)))):
            feeds = [NetworkInput(at, flat_space.leaves[at].shape, dtype.name) for at, dtype in zip(fixed, dtypes)]
            if argument is with_state:
                feeds += [
                    NetworkInput(at, shape, "float32") for at, shape in enumerate(state_shapes, len(flat_space.leaves))
                ]
            yield Signature(argument, tuple(feeds))
    if use.mask_leaves and state is None and len(needed := [at for at in fixed if at not in use.mask_leaves]) == 1:
        yield Signature(0, (NetworkInput(needed[0], flat_space.leaves[needed[0]].shape, "float32"),))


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


def _named_leaf(path: tuple[Any, ...], name: str, flat_space: FlatSpace) -> int | None:
    """The one leaf that an input stands for, by where it sits in the network's dict of inputs or else by its name."""
    is_in_dict = bool(path) and isinstance(path[-1], str)
    label = path[-1] if is_in_dict else name
    tests = [
        lambda leaf: _has_key(leaf) and leaf.path in (path, path[1:]),
        lambda leaf: leaf.path[-1:] == (label,),
        lambda leaf: input_name(leaf) == label,
    ]
    for test in tests:
        if len(found := [at for at, leaf in enumerate(flat_space.leaves) if test(leaf)]) == 1:
            return found[0]
    return None


def _sources(inputs: Any, use: NetworkUse, state_shapes: list[tuple[int, ...]]) -> tuple[list[int], str | None]:
    """For each input, the index of the leaf that feeds it, with the state's leaves last; and any warning."""
    name, flat_space, state_is_optional = use.name, use.observations, use.is_critic
    tensors, paths, leaves = leaves_of(inputs), _paths(inputs), flat_space.leaves
    labels = [path[-1] if path and isinstance(path[-1], str) else each.name for path, each in zip(paths, tensors)]
    sources = [_named_leaf(path, tensor.name, flat_space) for path, tensor in zip(paths, tensors)]
    fixed = [at for at, leaf in enumerate(leaves) if not leaf.is_ragged]
    if state_is_optional and len(tensors) <= len(fixed) and not _ends_in_state(tensors, sources, state_shapes):
        state_shapes = []
    # The state goes to the last inputs that aren't named after a key; or, if there are too few, to the very last.
    unnamed = [at for at, source in enumerate(sources) if source is None]
    takers = unnamed if len(unnamed) >= len(state_shapes) else range(len(tensors))
    for number, at in enumerate(takers[max(0, len(takers) - len(state_shapes)) :]):
        sources[at] = len(leaves) + number
    unnamed = [at for at, source in enumerate(sources) if source is None]
    free = [at for at in fixed if at not in sources]
    for source in sources:
        if source is not None and source < len(leaves) and leaves[source].is_ragged:
            raise _no_fixed_shape(name, leaves[source])

    if len(unnamed) < len(free):
        free = [at for at in free if at not in use.mask_leaves]
    is_guess = False
    if len(unnamed) == 1 and len(free) > 1 and all(_has_key(leaves[at]) for at in free):
        shape = tuple(tensors[unnamed[0]].shape[1:])
        alike = [at for at in free if _squeezed(leaves[at].shape) == _squeezed(shape)]
        free = alike or [at for at in free if leaves[at].one_hot_start(shape) is not None]
        is_guess = True
    has_wrong_keys = isinstance(inputs, Mapping) and _has_key(leaves[0])
    if len(tensors) <= len(state_shapes) or (unnamed and (len(unnamed) != len(free) or has_wrong_keys)):
        given = [f"{leaves[at].name('observation')} {leaves[at].shape}" for at in fixed]
        given += [f"state {shape}" for shape in state_shapes]
        taken = ", ".join(f"{label} {tensor.shape}" for label, tensor in zip(labels, tensors))
        advice = "Name each Input after the key that it takes" if _has_key(leaves[0]) else "Match them"
        advice = "A recurrent network needs state=, its initial state" if len(tensors) > len(given) else advice
        raise ValueError(
            f"{name} takes {taken}, but would be given {', '.join(given)}. "
            f"{advice}; or wrap the env in gymnasium.wrappers.FlattenObservation."
        )
    pairs = dict(zip(unnamed, free))
    shapes = [_squeezed(leaves[source].shape) for source in pairs.values() if _has_key(leaves[source])]
    assumption = None
    if is_guess or len(set(shapes)) < len(shapes):
        taken = ", ".join(f"{labels[at]} gets {leaves[source].name('observation')}" for at, source in pairs.items())
        assumption = (
            f"{name} has inputs that aren't named after a key of the observation, so they are matched by "
            f"{'shape' if is_guess else 'the order of the keys'}: {taken}. To choose, use keras.Input(..., name=key)."
        )
    return [pairs[at] if source is None else source for at, source in enumerate(sources)], assumption


def _ends_in_state(tensors: list[Any], sources: list[int | None], state_shapes: list[tuple[int, ...]]) -> bool:
    """Whether a critic that takes only some keys, by name, takes the state after them."""
    count = len(tensors) - len(state_shapes)
    return (
        count > 0
        and [source is None for source in sources] == [False] * count + [True] * len(state_shapes)
        and [tuple(tensor.shape[1:]) for tensor in tensors[count:]] == state_shapes
    )


def _matched(inputs: Any, use: NetworkUse, state_shapes: list[tuple[int, ...]]) -> Signature:
    name, flat_space, tensors = use.name, use.observations, leaves_of(inputs)
    sources, assumption = _sources(inputs, use, state_shapes)
    shapes = [*(leaf.shape for leaf in flat_space.leaves), *state_shapes]
    feeds: list[NetworkInput] = []
    one_hot = []
    for tensor, source in zip(tensors, sources):
        wanted, given_shape = tuple(tensor.shape[1:]), shapes[source]
        leaf = flat_space.leaves[source] if source < len(flat_space.leaves) else None
        if leaf and (start := leaf.one_hot_start(wanted)) is not None:
            one_hot.append((len(feeds), start, wanted[0], tensor.dtype))
            feeds.append(NetworkInput(source, (), "int32"))
            continue
        if len(wanted) == len(given_shape) and all(a in (b, None) for a, b in zip(wanted, given_shape)):
            wanted = given_shape
        elif None in wanted or _squeezed(wanted) != _squeezed(given_shape):
            what = f"{leaf.name('an observation')} from {leaf.space}" if leaf else "state"
            advice = "Make them the same"
            if leaf and math.prod(size or 1 for size in wanted) == math.prod(given_shape):
                advice = "Wrap the env in gymnasium.wrappers.FlattenObservation, or change the input"
            raise ValueError(f"{name}'s input has shape {tensor.shape}, but {what} has shape {given_shape}. {advice}.")
        feeds.append(NetworkInput(source, wanted, tensor.dtype))
    positions = iter(range(len(feeds)))
    return Signature(map_nested(lambda _: next(positions), inputs), tuple(feeds), tuple(one_hot), assumption)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _paths(nested: Any) -> list[tuple[Any, ...]]:
    """The keys and positions that lead to each leaf."""
    if not isinstance(nested, Mapping | list | tuple):
        return [()]
    parts = nested.items() if isinstance(nested, Mapping) else enumerate(nested)
    return [(key, *path) for key, part in parts for path in _paths(part)]
