"""Reads from a network's graph what each output is likely to be: probabilities, a value, a spread."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nbrollout.engines.base import NetworkOutput
from nbrollout.engines.matching import Path
from nbrollout.engines.tensorflow.networks import is_keras_layer, keras_layers
from nbrollout.engines.tensorflow.tracing import Traced

_PASSES_VALUES_ON = {"Identity", "Reshape", "Cast", "Squeeze", "ExpandDims", "Transpose", "EnsureShape", "StopGradient"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_SELECTS = {"Select", "SelectV2"}
_DIVIDES = {"RealDiv", "DivNoNan"}
_ELEMENTWISE = {"Mul", "AddV2", "Maximum", "Minimum", "Pow", "Square", "StridedSlice", "ConcatV2", *_SELECTS, *_DIVIDES}
_SIGMOIDS = {"Sigmoid", "Relu6"}
"""Keras makes its hard sigmoid from Relu6."""


def describe(net: Any, traced: Traced, samples: Sequence[np.ndarray]) -> list[NetworkOutput]:
    """Describes each output. `samples` are what the network gave for some observations."""
    definition = traced.function.graph.as_graph_def()
    functions = {function.signature.name: function for function in definition.library.function}
    scope = _Scope({node.name: node for node in definition.node}, {}, functions)
    sources = [scope.source(tensor.name) for tensor in traced.function.outputs]
    names = _names(net, sources, traced.paths)
    return [
        NetworkOutput(
            sample.shape[1:],
            name,
            is_probability=_is_probability(source),
            is_bounded=_is_bounded(source) or _is_altered_sigmoid(source, sample),
            last_operation=source.kind,
            made_positive_by=_made_positive_by(source, sample),
            sample=sample,
            path=path,
        )
        for source, sample, name, path in zip(sources, samples, names, traced.paths)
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
    kind = source.kind
    inputs = source.inputs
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


def _is_altered_sigmoid(source: _Source, sample: np.ndarray) -> bool:
    """Whether it is a sigmoid that was clipped, masked or the like, and still lies between 0 and 1.

    The range tells it from logits that have a sigmoid in them, as those of a gated layer do.
    """
    sources = _elementwise_sources(source, _ELEMENTWISE | {"Sub", "ClipByValue"})
    return any(each.kind in _SIGMOIDS for each in sources) and not np.any((sample < 0) | (sample > 1))


def _made_positive_by(source: _Source, sample: np.ndarray) -> str:
    sources = [] if np.any(sample < 0) else _elementwise_sources(source, _ELEMENTWISE | {"ClipByValue"})
    return next((each.kind for each in sources if each.kind in ("Softplus", "Exp", "Sigmoid")), "")


def _elementwise_sources(source: _Source, through: set[str] = _ELEMENTWISE, depth: int = 5) -> Iterator[_Source]:
    yield source
    for each in source.inputs if depth and source.kind in through else ():
        yield from _elementwise_sources(each, through, depth - 1)


def _names(net: Any, sources: Sequence[_Source], paths: Sequence[Path]) -> list[str]:
    """The name of the layer that gives each output, or of the attribute that holds that layer."""
    own = getattr(net, "output_names", None) or ()
    if len(own) == len(sources):
        by_path = dict(zip(sorted(paths), own))  # Keras lists the outputs of a dict in the order of its sorted keys.
        return [by_path[path] for path in paths]
    attributes = {layer.name: name for name, layer in vars(net).items() if is_keras_layer(layer)}
    names = []
    for source in sources:
        layers = layer_names(source.node.name, net) or [""]
        names.append(next((attributes[layer] for layer in layers if layer in attributes), layers[-1]))
    return names


def layer_names(node_name: str, net: Any) -> list[str]:
    """The layers inside `net`, from the outermost in, whose call made a node such as "model/dense_2/BiasAdd"."""
    known = {layer.name for layer in keras_layers(net) if layer is not net}
    scopes = node_name.split("/")[:-1]
    # TensorFlow adds a number to a scope that is opened again, and some releases of Keras open each one twice.
    is_numbered = is_keras_layer(net) and scopes[:1] != [net.name]
    names = [scope if scope in known and not is_numbered else re.sub(r"_\d+$", "", scope) for scope in scopes]
    return [name for name in names if name in known]
