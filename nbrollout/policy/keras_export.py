"""Builds, in the notebook, a Keras model that takes raw observations to a head's likeliest action."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from gymnasium import spaces
from keras import ops

from nbrollout import serialization
from nbrollout.policy import samplers
from nbrollout.policy.engines.base import Architecture
from nbrollout.policy.engines.numpy_mlp import MlpGraph
from nbrollout.policy.engines.table import TableGraph
from nbrollout.policy.engines.tensorflow import networks, tracing
from nbrollout.policy.engines.tensorflow.signatures import declared_inputs, input_name, without_none
from nbrollout.policy.local_head import LocalHead
from nbrollout.policy.masks import observed_leaves
from nbrollout.policy.normalization import Scaling
from nbrollout.spaces import Leaf, leaves_of, map_nested


def to_keras(head: Any) -> Any:
    networks.require_tensorflow_backend()
    local = LocalHead.of(head)
    config, architecture = local.actor(head)[0], local.architecture(head)
    observations, actions = local.caller.observations, local.caller.actions
    names = list(map(input_name, observations.leaves))
    inputs = [
        None
        if leaf.is_ragged
        else keras.Input(leaf.shape, dtype=leaf.dtype.name, name=name if names.count(name) == 1 else None)
        for leaf, name in zip(observations.leaves, names)
    ]
    state = [keras.Input(part.shape) for part in ([] if config.state is None else leaves_of(config.state))]
    scaled = list(map(_scaled, inputs, config.scalings)) if config.scalings else inputs

    outputs = _network_outputs(head.net, architecture, scaled + state)
    outputs = [each for at, each in enumerate(outputs) if at != config.value_at]
    count = len(outputs) - len(state)
    rows = [_reshaped(each, (math.prod(known.shape),)) for each, known in zip(outputs[:count], architecture.outputs)]
    output = rows[0] if count == 1 else ops.concatenate([ops.cast(each, "float32") for each in rows], 1)
    more = []
    if config.mask is not None:
        parts: list[Any] = [inputs[at] for at in observed_leaves(config.mask.name, observations)]
        more = [] if parts else [keras.Input((config.mask.width,), name="mask")]
        mask = ops.concatenate([ops.cast(_reshaped(e, (math.prod(e.shape[1:]),)), "float32") for e in parts or more], 1)
        # Keras's own files can't hold an infinity, and no score is below the lowest float.
        output = ops.where(ops.not_equal(mask, 0.0), ops.cast(output, "float32"), float(np.finfo(np.float32).min))
    action = actions.nest(list(map(_clipped, _likeliest(config.sampler, output), actions.leaves)))

    observation = without_none(observations.nest(inputs))
    if config.state is None:
        return keras.Model([observation, *more] if more else observation, action, name="policy")
    after = [_reshaped(new, old.shape[1:]) for new, old in zip(outputs[count:], state)]
    # An exported model can't have nested outputs.
    return keras.Model([observation, *state, *more], [*leaves_of(action), *after], name="policy")


class _TracedNetwork(keras.layers.Layer):
    """Runs a network that isn't a Keras model. The network is an attribute, so that an export finds its variables."""

    def __init__(self, net: Any, function: Callable[..., list[Any]], variables: Sequence[Any]) -> None:
        super().__init__(autocast=False)
        self.net, self.function, self.tf_variables = net, function, list(variables)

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
        rows = (layer := keras.layers.Embedding(*table.shape))(index)
        layer.set_weights([table])
        return [rows]
    if isinstance(graph, MlpGraph):
        x, weights = sources[graph.source], net.get_weights()
        if graph.one_hot_start is not None:
            x = ops.one_hot(ops.subtract(ops.cast(x, "int32"), graph.one_hot_start), graph.width)
        x = _reshaped(x, (graph.width,))
        for at in range(0, len(weights), 2):
            layer = keras.layers.Dense(len(weights[at + 1]), net.activation if at + 2 < len(weights) else None)
            x = layer(ops.cast(x, "float32"))
            layer.set_weights(weights[at : at + 2])
        return [x]
    # The normaliser's numbers become constants of the model, so its weights must not go on changing either.
    net, signature = serialization.pack(net, "the network").open(), architecture.traced.signature
    tensors = [_reshaped(ops.cast(sources[feed.source], feed.dtype), feed.shape) for feed in signature.feeds]
    if declared_inputs(net) is not None:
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


def _likeliest(sampler: samplers.Sampler, output: Any) -> list[Any]:
    """The leaves of the action, as `sampler.choose` gives them without noise."""
    if isinstance(sampler, samplers.DeterministicSampler):
        parts = [(output[:, span], choices) for span, _, choices in sampler.parts]
        return [part if choices is None else _best(part, choices) for part, choices in parts]
    if isinstance(sampler, samplers.GaussianSampler):
        mean = output[:, : sampler.noise_width]
        if sampler.bounds is None:
            return [mean]
        middle, half_width = (each.astype(np.float32) for each in sampler.bounds)
        return [ops.add(ops.multiply(ops.tanh(mean), half_width), middle)]
    assert isinstance(sampler, samplers.CategoricalSampler | samplers.EpsilonSampler)
    return [_best(output, sampler.choices)]


def _best(scores: Any, choices: samplers.Choices) -> Any:
    # Keras's argmax of floats uses an operation that LiteRT lacks, and its argmax of integers doesn't.
    is_best = [ops.equal(scores[:, span], ops.max(scores[:, span], 1, keepdims=True)) for span in choices.spans]
    best = ops.stack([ops.argmax(ops.cast(each, "int32"), 1) for each in is_best], 1)
    return best if choices.start is None else ops.add(best, choices.start.ravel().astype(np.int32))


def _clipped(action: Any, leaf: Leaf) -> Any:
    action = ops.cast(_reshaped(action, leaf.shape), leaf.dtype.name)
    if isinstance(leaf.space, spaces.Box):
        for bound, limit in ((leaf.space.low, ops.maximum), (leaf.space.high, ops.minimum)):
            action = limit(action, bound) if np.isfinite(bound).any() else action
    return action
