"""Reads from a network's graph, in the notebook, what each output is likely to be: probabilities, a value, a spread."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nbrollout.policy.engines.base import NetworkOutput
from nbrollout.policy.engines.tensorflow.networks import is_keras_layer
from nbrollout.policy.engines.tensorflow.tracing import Traced

_PASSES_VALUES_ON = {"Identity", "Reshape", "Cast", "Squeeze", "ExpandDims", "Transpose", "EnsureShape", "StopGradient"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_SELECTS = {"Select", "SelectV2"}
_DIVIDES = {"RealDiv", "DivNoNan"}
_ELEMENTWISE = {"Mul", "AddV2", "Maximum", "Minimum", "Pow", "Square", "StridedSlice", "ConcatV2", *_SELECTS, *_DIVIDES}


def describe(net: Any, traced: Traced, samples: Sequence[np.ndarray]) -> list[NetworkOutput]:
    """Describes each output. `samples` are what the network gave for some observations."""
    definition = traced.function.graph.as_graph_def()
    functions = {function.signature.name: function for function in definition.library.function}
    scope = _Scope({node.name: node for node in definition.node}, {}, functions)
    sources = [scope.source(tensor.name) for tensor in traced.function.outputs]
    return [
        NetworkOutput(sample.shape[1:], name, _is_probability(source), _is_bounded(source), source.kind, sample)
        for source, sample, name in zip(sources, samples, _names(net, sources))
    ]


class _Source(NamedTuple):
    """The node that computes a tensor's values."""

    node: Any
    scope: "_Scope"

    @property
    def kind(self) -> str:
        return str(self.node.op)

    @property
    def inputs(self) -> list["_Source"]:
        return [self.scope.source(name) for name in self.node.input if not name.startswith("^")]

    def is_made_of(self, *values: float) -> bool:
        if self.kind == "Const":
            return bool(np.isin(tf.make_ndarray(self.node.attr["value"].tensor), values).all())
        return self.kind == "ZerosLike" or (self.kind == "Fill" and self.inputs[1].is_made_of(*values))


class _Scope(NamedTuple):
    """The nodes of the graph, or of one call of a function in it."""

    nodes: Mapping[str, Any]
    arguments: Mapping[str, tuple["_Scope", str]]
    functions: Mapping[str, Any]

    def source(self, tensor: str) -> _Source:
        name, *suffixes = tensor.split(":")
        if name in self.arguments:
            caller, argument = self.arguments[name]
            return caller.source(argument)
        node = self.nodes[name]
        if node.op in _PASSES_VALUES_ON:
            return self.source(node.input[0])
        if node.op not in _CALLS:
            return _Source(node, self)
        called = self.functions[node.attr["f"].func.name]
        arguments = {each.name: (self, given) for each, given in zip(called.signature.input_arg, node.input)}
        inner = _Scope({each.name: each for each in called.node_def}, arguments, self.functions)
        return inner.source(called.ret[called.signature.output_arg[int(suffixes[-1]) if suffixes else 0].name])


def _is_probability(source: _Source) -> bool:
    """Whether it is a softmax, of which at most some entries were set to zero and the rest scaled to sum to 1."""
    kind, inputs = source.kind, source.inputs
    if kind == "ConcatV2":
        return all(map(_is_probability, inputs[:-1]))
    if kind in _SELECTS:
        return any(_is_probability(a) and b.is_made_of(0) for a, b in (inputs[1:], inputs[:0:-1]))
    if kind == "Mul":
        return any(_is_probability(a) and _is_mask(b) for a, b in (inputs, inputs[::-1]))
    if kind in _DIVIDES:
        return _is_probability(inputs[0]) and any(each.kind == "Sum" for each in _elementwise_sources(inputs[1]))
    return kind == "Softmax" or (kind == "Exp" and inputs[0].kind == "LogSoftmax")


def _is_mask(source: _Source) -> bool:
    if source.kind == "StridedSlice":
        return _is_mask(source.inputs[0])
    return source.kind == "Placeholder" or source.is_made_of(0, 1)


def _is_bounded(source: _Source) -> bool:
    """Whether it comes from something that usually makes probabilities, with only simple arithmetic after it."""
    return source.kind == "Sigmoid" or any(
        each.kind == "Softmax" or (each.kind in _DIVIDES and each.inputs[1].kind == "Sum")
        for each in _elementwise_sources(source)
    )


def _elementwise_sources(source: _Source, depth: int = 5) -> Iterator[_Source]:
    yield source
    for each in source.inputs if depth and source.kind in _ELEMENTWISE else ():
        yield from _elementwise_sources(each, depth - 1)


def _names(net: Any, sources: Sequence[_Source]) -> list[str]:
    """The name of the layer that gives each output, or of the attribute that holds that layer."""
    if len(own := getattr(net, "output_names", None) or ()) == len(sources):
        return list(own)
    attributes = {layer.name: name for name, layer in vars(net).items() if is_keras_layer(layer)}
    # A node is named like "model/layer/BiasAdd". TensorFlow may add a number to the layer's name.
    layers = [["", *source.node.name.split("/")][-2] for source in sources]
    return [attributes.get(layer) or attributes.get(re.sub(r"_\d+$", "", layer), layer) for layer in layers]
