"""Builds a Keras model that takes raw observations to a policy's likeliest action."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from gymnasium import spaces
from keras import ops

from nbrollout import serialization
from nbrollout.core.spaces import FlatSpace, Leaf, leaves_of, map_nested
from nbrollout.engines.base import Architecture, ExportOps, Tensor
from nbrollout.engines.numpy_mlp import MlpGraph
from nbrollout.engines.scaling import Scaling
from nbrollout.engines.signatures import declared_inputs, input_name, retyped_inputs, without_none
from nbrollout.engines.table import TableGraph
from nbrollout.engines.tensorflow import networks, tracing


@dataclass(frozen=True)
class ExportedPolicy:
    """A network, with all that happens before and after it in a worker."""

    net: Any
    architecture: Architecture
    observations: FlatSpace
    actions: FlatSpace
    scalings: Sequence[Scaling] | None
    state: Any
    """One env's initial recurrent state, or None."""
    value_at: int | None
    mask_width: int | None
    """None if the policy takes no mask."""
    mask_leaves: Sequence[int]
    """The leaves of the observation that are the mask. Without any, the mask is a further input."""
    likeliest: Callable[[ExportOps, Tensor], list[Tensor]]
    """Takes the network's outputs, side by side and masked, to the leaves of the action."""


def to_keras(policy: ExportedPolicy) -> keras.Model:
    networks.require_tensorflow_backend()
    inputs = _inputs(policy.observations)
    state = [] if policy.state is None else [keras.Input(part.shape) for part in leaves_of(policy.state)]
    scaled = list(map(_scaled, inputs, policy.scalings)) if policy.scalings else inputs

    every = zip(_network_outputs(policy.net, policy.architecture, scaled + state), policy.architecture.outputs)
    outputs = [(tensor, output.width) for at, (tensor, output) in enumerate(every) if at != policy.value_at]
    count = len(outputs) - len(state)
    rows = [_reshaped(tensor, (width,)) for tensor, width in outputs[:count]]
    output = rows[0] if count == 1 else ops.concatenate([ops.cast(each, "float32") for each in rows], 1)
    mask_inputs = []
    if policy.mask_width is not None and policy.mask_leaves:
        output = _masked(output, [inputs[at] for at in policy.mask_leaves])
    elif policy.mask_width is not None:
        mask_inputs = [keras.Input((policy.mask_width,), name="mask")]
        output = _masked(output, mask_inputs)
    parts = policy.likeliest(_KerasOps(), output)
    action = policy.actions.nest(list(map(_clipped, parts, policy.actions.leaves)))

    observation = without_none(policy.observations.nest(inputs))
    if policy.state is None:
        return keras.Model([observation, *mask_inputs] if mask_inputs else observation, action, name="policy")
    after = [_reshaped(new, old.shape[1:]) for (new, _), old in zip(outputs[count:], state)]
    # An exported model can't have nested outputs.
    return keras.Model([observation, *state, *mask_inputs], [*leaves_of(action), *after], name="policy")


def _inputs(observations: FlatSpace) -> list[Any]:
    """An input for each leaf, or None for one that has no fixed shape."""
    names = list(map(input_name, observations.leaves))
    inputs = []
    for leaf, name in zip(observations.leaves, names):
        unique_name = name if names.count(name) == 1 else None
        inputs.append(None if leaf.is_ragged else keras.Input(leaf.shape, dtype=leaf.dtype.name, name=unique_name))
    return inputs


def _masked(output: Any, mask_parts: list[Any]) -> Any:
    rows = [ops.cast(_reshaped(part, (math.prod(part.shape[1:]),)), "float32") for part in mask_parts]
    is_legal = ops.not_equal(ops.concatenate(rows, 1), 0.0)
    # Keras's own files can't hold an infinity, and no score is below the lowest float.
    return ops.where(is_legal, ops.cast(output, "float32"), float(np.finfo(np.float32).min))


class _KerasOps:
    """The `ExportOps` of Keras."""

    def tanh(self, x: Tensor) -> Tensor:
        return ops.tanh(x)

    def first_best(self, parts: Sequence[Tensor], tolerance: float) -> Tensor:
        # Keras's argmax of floats uses an operation that LiteRT lacks, and its argmax of integers doesn't.
        is_best = [ops.greater_equal(part, ops.max(part, 1, keepdims=True) - tolerance) for part in parts]
        return ops.stack([ops.argmax(ops.cast(each, "int32"), 1) for each in is_best], 1)


class _TracedNetwork(keras.layers.Layer):
    """Runs a network that isn't a Keras model. The network is an attribute, so that an export finds its variables."""

    def __init__(self, net: Any, function: Callable[..., list[Any]], variables: Sequence[Any]) -> None:
        super().__init__(autocast=False)
        self.net = net
        self.function = function
        self.tf_variables = list(variables)

    def call(self, tensors: list[Any]) -> list[Any]:
        return self.function(*tensors)


def _network_outputs(net: Any, architecture: Architecture, sources: list[Any]) -> list[Any]:
    graph = architecture.graph
    if isinstance(graph, TableGraph):
        columns = [
            ops.cast(_reshaped(sources[at], (math.prod(sources[at].shape[1:]),)), "int32") for at in graph.sources
        ]
        strides = np.array([math.prod(graph.sizes[at + 1 :]) for at in range(len(graph.sizes))], np.int32)
        index = ops.sum(
            ops.multiply(ops.subtract(ops.concatenate(columns, 1), np.array(graph.starts, np.int32)), strides), 1
        )
        table = net.reshape(math.prod(graph.sizes), -1)
        layer = keras.layers.Embedding(*table.shape)
        rows = layer(index)
        layer.set_weights([table])
        return [rows]
    if isinstance(graph, MlpGraph):
        x = sources[graph.source]
        weights = net.get_weights()
        if graph.one_hot_start is not None:
            x = ops.one_hot(ops.subtract(ops.cast(x, "int32"), graph.one_hot_start), graph.width)
        x = _reshaped(x, (graph.width,))
        for at in range(0, len(weights), 2):
            layer = keras.layers.Dense(len(weights[at + 1]), net.activation if at + 2 < len(weights) else None)
            x = layer(ops.cast(x, "float32"))
            layer.set_weights(weights[at : at + 2])
        return [x]
    signature = tracing.traced_of(architecture).signature
    # The normaliser's numbers become constants of the model, so its weights must not go on changing either.
    net = serialization.pack(net, "the network").open()
    tensors = [_reshaped(ops.cast(sources[feed.source], feed.dtype), feed.shape) for feed in signature.feeds]
    if declared_inputs(net) is not None and not retyped_inputs(net, signature):
        for at, start, size, dtype in signature.one_hot:
            tensors[at] = ops.one_hot(ops.subtract(tensors[at], start), size, dtype=dtype)
        return leaves_of(net(map_nested(tensors.__getitem__, signature.argument), training=False))
    traced = tracing.trace(net, signature, "The network", for_cpu=True)
    return leaves_of(_TracedNetwork(net, traced.function, traced.variables)(tensors))


def _reshaped(x: Any, shape: Sequence[int]) -> Any:
    return x if tuple(x.shape[1:]) == tuple(shape) else ops.reshape(x, (-1, *shape))


def _scaled(x: Any, scaling: Scaling) -> Any:
    if scaling.mean is None:
        return x
    if scaling.offset is not None:
        x = ops.subtract(ops.cast(x, "float64"), scaling.offset)
    x = ops.multiply(ops.subtract(ops.cast(x, "float32"), scaling.mean), scaling.factor)
    return x if scaling.clip is None else ops.clip(x, -scaling.clip, scaling.clip)


def _clipped(action: Any, leaf: Leaf) -> Any:
    action = ops.cast(_reshaped(action, leaf.shape), leaf.dtype.name)
    if isinstance(leaf.space, spaces.Box):
        for bound, limit in ((leaf.space.low, ops.maximum), (leaf.space.high, ops.minimum)):
            action = limit(action, bound) if np.isfinite(bound).any() else action
    return action
