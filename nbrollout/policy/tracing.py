"""Traces a network as it runs at inference, and reads what it can from the graph."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.gen_resource_variable_ops import read_variable_op

from nbrollout.policy.signature import Signature
from nbrollout.spaces import leaves_of, map_nested

_PASSES_VALUES_ON = {"Identity", "Reshape", "Cast", "Squeeze", "ExpandDims", "Transpose", "EnsureShape", "StopGradient"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}


@dataclass(frozen=True, eq=False)
class Traced:
    signature: Signature
    function: Any
    """Takes one tensor per feed, and gives a list."""
    names: Sequence[Any] | None
    """The keys of the network's output, if that is a dict."""

    def run(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        tensors = [tf.constant(feed.take(leaves)) for feed in self.signature.feeds]
        return [output.numpy() for output in self.function(*tensors)]

    def weights(self) -> list[np.ndarray]:
        """The variables' values, not copied: TensorFlow never changes memory that a tensor still holds."""
        return [np.asarray(read_variable_op(handle, dtype)._numpy()) for handle, dtype in self._handles]

    @cached_property
    def _handles(self) -> list[tuple[Any, Any]]:
        return [(variable.handle, variable.dtype) for variable in self.function.variables]


def operation_kinds(function: Any) -> set[str]:
    """Of a concrete function, and of all that it calls."""
    graph = function.graph.as_graph_def()
    return {node.op for nodes in (graph.node, *[each.node_def for each in graph.library.function]) for node in nodes}


def trace(net: Any, signature: Signature, name: str, batch: int | None = None) -> Traced:
    refuse_stateful(net, name)
    options = {"training": False} if _takes_training(net) else {}
    names: list[Any] = []

    def forward(*tensors: Any) -> list[Any]:
        result = net(map_nested(tensors.__getitem__, signature.argument), **options)
        first = result[0] if isinstance(result, list | tuple) and result else result
        names[:] = first if isinstance(first, Mapping) else ()
        main, *others = map(tf.convert_to_tensor, leaves_of(result))
        # A log-std that is a bare variable has no row for each observation.
        return [main, *[tf.broadcast_to(e, tf.shape(main)) if _is_one_for_all(e, main, batch) else e for e in others]]

    specs = [tf.TensorSpec((batch, *feed.shape), feed.dtype) for feed in signature.feeds]
    if not getattr(net, "built", True):
        forward(*[tf.zeros((1, *feed.shape), feed.dtype) for feed in signature.feeds])
    try:
        function = tf.function(forward, autograph=False).get_concrete_function(*specs)
    except (
        tf.errors.OperatorNotAllowedInGraphError
    ):  # A Python `if` on a tensor. AutoGraph is slow, so it comes second.
        function = tf.function(forward).get_concrete_function(*specs)
    return Traced(signature, function, names or None)


def _is_one_for_all(output: Any, main: Any, batch: int | None) -> bool:
    if not (tf.is_symbolic_tensor(output) and output.shape.is_fully_defined() and output.shape.num_elements()):
        return False
    fits = output.shape.num_elements() in (1, main.shape[1:].num_elements())
    return fits and (batch is None or output.shape.rank < main.shape.rank)


def _takes_training(net: Any) -> bool:
    if hasattr(net, "trainable_weights"):
        return True
    call = net if hasattr(net, "python_function") else net.__call__
    return "training" in inspect.signature(getattr(call, "python_function", call)).parameters


def refuse_stateful(net: Any, name: str) -> None:
    for layer in net._flatten_layers() if hasattr(net, "_flatten_layers") else ():
        if getattr(layer, "stateful", False):
            raise ValueError(
                f"{name}'s layer {layer.name!r} has stateful=True, so it would carry one env's state into another's "
                "episodes. Make the network map [observations, state] to [output, new_state], and give the head state=."
            )


def ends_in_softmax(traced: Traced, outputs: int) -> bool:
    """Whether the first `outputs` all come from a softmax."""
    return all(_is_softmax(tensor) for tensor in traced.function.outputs[:outputs])


def _is_softmax(tensor: Any) -> bool:
    operation = tensor.op
    if operation.type in _PASSES_VALUES_ON:
        return _is_softmax(operation.inputs[0])
    if operation.type == "ConcatV2":
        return all(map(_is_softmax, operation.inputs[:-1]))
    if operation.type in _CALLS:
        called = operation.graph._get_function(operation.get_attr("f").name)
        return _is_softmax(called.graph.outputs[tensor.value_index])
    return operation.type == "Softmax"


def digest(traced: Traced) -> bytes:
    """The same for two networks that differ only in their weights and their layers' names."""
    graph, found = traced.function.graph, hashlib.sha256(repr(traced.signature.feeds).encode())
    numbers = {operation.name: number for number, operation in enumerate(graph.get_operations())}
    for operation in graph.get_operations():
        node = operation.node_def
        node.name = ""
        node.input[:] = [f"{numbers[each.op.name]}:{each.value_index}" for each in operation.inputs]
        node.ClearField("experimental_debug_info")
        found.update(node.SerializeToString(deterministic=True))
    variables = {id(variable.handle): (at, variable.shape) for at, variable in enumerate(traced.function.variables)}
    for outside, _ in graph.captures:
        if outside.dtype == tf.resource:
            found.update(repr(variables.get(id(outside), id(outside))).encode())
        else:
            found.update(outside.numpy().tobytes())
    return found.digest()
