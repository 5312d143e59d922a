"""Finds how a module wants to be called, and calls it that way. A module, unlike a Keras model, declares no inputs."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces

from nbrollout.core.spaces import Leaf, leaves_of, map_nested
from nbrollout.engines import signatures
from nbrollout.engines.base import Network, NetworkInput, NetworkUse, Runtime
from nbrollout.engines.signatures import OneHot, Signature
from nbrollout.engines.tensorflow.networks import declared_inputs, is_keras_layer
from nbrollout.engines.torch import modules
from nbrollout.engines.torch.runtime import TORCH


@dataclass(frozen=True)
class ModuleCall:
    """One way to call a module. It is also the `ModelLoader` by which a worker runs the module itself."""

    runtime: ClassVar[Runtime] = TORCH
    signature: Signature
    """Its `argument` is a pair: the positional arguments, and those by name."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shape of one row of each output, once a trial has shown it."""
    is_shared: tuple[bool, ...] = ()
    """For each output, whether it is one value for the whole batch, as a bare log-std parameter is."""

    def tensors(self, leaves: Sequence[np.ndarray], device: Any) -> list[torch.Tensor]:
        # They are copies, because `forward` may work in place, as in `x /= 255`.
        return [torch.tensor(feed.take(leaves), device=device) for feed in self.signature.feeds]

    def result(self, net: Any, tensors: Sequence[torch.Tensor]) -> Any:
        """What `forward` returns for a tensor of each feed."""
        return self.bound(net, tensors)()

    def bound(self, net: Any, tensors: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """The module with its arguments."""
        dtype = _float_type(net)
        given = [each.to(dtype) if each.is_floating_point() else each for each in tensors]
        for at, start, size, _ in self.signature.one_hot:
            values = torch.arange(start, start + size, device=given[at].device)
            given[at] = (given[at][:, None] == values).to(dtype)
        positional, named = map_nested(lambda at: None if at is None else given[at], self.signature.argument)
        if is_keras_layer(net):
            named["training"] = False
        return functools.partial(modules.uncompiled(net), *positional, **named)

    def outputs(self, net: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The result as a flat list with a row for each observation, even where `squeeze` has dropped a lone row."""
        rows = tensors[0].shape[0]
        found = []
        for output, shape, is_shared in zip(leaves_of(self.result(net, tensors)), self.shapes, self.is_shared):
            output = output.float() if output.is_floating_point() else output
            if is_shared:
                output = output.reshape(1, -1).expand(rows, math.prod(shape))
            # Even a reshape that changes nothing would stay in an export, and take a small network's time.
            found.append(output if output.shape == (rows, *shape) else output.reshape(rows, *shape))
        return found

    def load(self, net: Any) -> Network:
        def run(leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
            with torch.no_grad(), modules.at_inference(net):
                return list(map(modules.array_of, self.outputs(net, self.tensors(leaves, modules.device_of(net)))))

        return run


def _float_type(net: Any) -> torch.dtype:
    """That of the module's weights, so that one in float64 or bfloat16 gets inputs that it can take."""
    return next((each.dtype for each in net.parameters() if each.is_floating_point()), torch.float32)


def candidates(net: Any, use: NetworkUse) -> Iterator[ModuleCall]:
    """The ways that the module may want to be called, likeliest first."""
    if declared_inputs(net) is not None:
        for signature in signatures.signatures(net, use):
            yield ModuleCall(Signature(([signature.argument], {}), signature.feeds, signature.one_hot))
        return
    parameters = inspect.signature(net.call if is_keras_layer(net) else modules.uncompiled(net).forward).parameters
    for argument, feeds in signatures.layouts(use):
        has_state = any(feed.source >= len(use.observations.leaves) for feed in feeds)
        for arguments in _arrangements(argument, parameters, has_state=has_state):
            for typed, one_hot in _typings(feeds, use):
                yield ModuleCall(Signature(arguments, typed, one_hot))


def _arrangements(argument: Any, parameters: Mapping[str, inspect.Parameter], *, has_state: bool) -> Iterator[Any]:
    """`forward` may take the observation and the state as one argument or as several, and a Dict's parts by name."""
    observation, *state = argument if has_state else [argument]
    names = [name for name in parameters if name != "training"]
    if len(names) > 1 and has_state:
        yield [observation, *state], {}
        if isinstance(state[0], list | tuple):
            yield [observation, *state[0]], {}
    if isinstance(observation, Mapping) and names and names[0] in observation:
        named = {name: observation[name] for name in names if name in observation}
        others = [name for name in names if name not in observation]
        yield [], named | dict(zip(others, state))
    if isinstance(observation, tuple) and len(names) > 1:
        yield [*observation, *state], {}
    yield [argument], {}


def _typings(
    feeds: Sequence[NetworkInput], use: NetworkUse
) -> Iterator[tuple[tuple[NetworkInput, ...], tuple[OneHot, ...]]]:
    """Floats are floats. Each other kind of part is tried in every form that a module may want it in."""
    leaves = use.observations.leaves
    kinds = [_kind(leaves[feed.source]) if feed.source < len(leaves) else "floats" for feed in feeds]
    present = list(dict.fromkeys(kinds))
    for forms in itertools.product(*[_FORMS[kind] for kind in present]):
        typed = []
        one_hot = []
        for at, (feed, kind) in enumerate(zip(feeds, kinds)):
            form = forms[present.index(kind)]
            if form == "one-hot":
                space = leaves[feed.source].space
                one_hot.append(OneHot(at, int(space.start), int(space.n), "float32"))
                typed.append(feed._replace(dtype="int64"))
            elif form == "column":
                typed.append(feed._replace(shape=(1,), dtype="float32"))
            else:
                typed.append(feed._replace(dtype=form))
        yield tuple(typed), tuple(one_hot)


# Flags are tried as bools before whole numbers, with which `logits[~mask] = ...` would run and pick the wrong entries.
_FORMS = {
    "floats": ("float32",),
    "one index": ("int64", "one-hot", "float32", "column"),
    "flags": ("float32", "bool", "int64"),
    "whole numbers": ("float32", "int64"),
}


def _kind(leaf: Leaf) -> str:
    if isinstance(leaf.space, spaces.Discrete):
        return "one index"
    is_flags = isinstance(leaf.space, spaces.MultiBinary) or leaf.dtype.kind == "b"
    if leaf.dtype.kind == "f":
        return "floats"
    if isinstance(leaf.space, spaces.Box):
        is_flags = is_flags or bool((leaf.space.low >= 0).all() and (leaf.space.high <= 1).all())
    return "flags" if is_flags else "whole numbers"
