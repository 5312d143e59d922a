"""Traces a network as it runs at inference: in the notebook, or in a worker whose engine is TensorFlow."""

import contextlib
import hashlib
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute

from nbrollout.policy.engines.base import by_rows
from nbrollout.policy.engines.tensorflow.networks import keras_layers
from nbrollout.policy.engines.tensorflow.signatures import Signature
from nbrollout.spaces import leaves_of, map_nested

_TF_FUNCTION: Any = type(tf.function(lambda: None))
_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
_MAX_JOINED_BYTES = 512 << 10
_patch_lock = threading.RLock()


@dataclass(frozen=True, eq=False)
class Traced:
    """A network as a TensorFlow graph that takes a flat list of tensors."""

    signature: Signature
    function: Any
    """Takes one tensor per feed, and gives a list."""
    names: Sequence[Any] | None
    """The keys of the network's output, if that is a dict."""
    inline: Callable[..., list[Any]]
    """The same for use inside another graph, where it is traced anew with the shapes that are known there."""

    def run(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        tensors = [tf.constant(feed.take(leaves)) for feed in self.signature.feeds]
        return [output.numpy() for output in self.function(*tensors)]

    def run_on_cpu(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Runs it for a comparison with LiteRT. A recent GPU would multiply with only ten bits of precision."""
        with tf.device("/CPU:0"):
            return self.run(leaves) if self.function.inputs[0].shape[0] is None else by_rows(self.run, leaves)

    def weights(self) -> list[np.ndarray]:
        """The variables' values, not copied: TensorFlow never changes memory that a tensor still holds."""
        return [np.asarray(each._numpy()) for each in self._read()]

    def joined_reader(self) -> Callable[[], bytes] | None:
        """If the variables are small and float32, a function that reads the bytes of all of them."""
        size, read = sum(4 * math.prod(each.shape) for each in self.variables), self._read
        is_fit = 0 < size <= _MAX_JOINED_BYTES and all(each.dtype == tf.float32 for each in self.variables)
        return (lambda: b"".join(read())) if is_fit and _are_on_cpu(self.variables) else None

    @cached_property
    def variables(self) -> list[Any]:
        return variables_of(self.function)

    @cached_property
    def _read(self) -> Callable[[], list[Any]]:
        return reader_of(self.variables)


def reader_of(variables: Sequence[Any]) -> Callable[[], list[Any]]:
    """A function that gives the variables' present values as tensors. On the CPU, that is one operation for all."""
    handles, dtypes = [each.handle for each in variables], [each.dtype.as_datatype_enum for each in variables]
    if not variables or not _are_on_cpu(variables):
        return lambda: [tf.raw_ops.ReadVariableOp(resource=each, dtype=dtype) for each, dtype in zip(handles, dtypes)]
    attributes = "N", len(handles), "dtypes", dtypes
    return lambda: execute("_ReadVariablesOp", len(handles), handles, attributes, context())


def _are_on_cpu(variables: Sequence[Any]) -> bool:
    return all(each.handle.device == _CPU for each in variables)


def variables_of(function: Any) -> list[Any]:
    """A concrete function's variables in the order in which it first uses them. TensorFlow's own order is arbitrary."""
    order = {id(handle): at for at, handle in enumerate(function.captured_inputs)}
    return sorted(function.variables, key=lambda variable: order.get(id(variable.handle), len(order)))


def nodes_of(function: Any) -> list[Any]:
    """The `NodeDef`s of a concrete function, and of all that it calls."""
    graph = function.graph.as_graph_def()
    return [node for nodes in (graph.node, *[each.node_def for each in graph.library.function]) for node in nodes]


def operation_kinds(function: Any) -> set[str]:
    return {node.op for node in nodes_of(function)}


def trace(net: Any, signature: Signature, name: str, *, batch: int | None = None, for_cpu: bool = False) -> Traced:
    refuse_stateful(net, name)
    with _without_cudnn(net) if for_cpu else contextlib.nullcontext():
        return _trace(net, signature, batch)


def _trace(net: Any, signature: Signature, batch: int | None) -> Traced:
    options = {"training": False} if _takes_training(net) else {}
    names: list[Any] = []

    def call(feeds: Sequence[Any]) -> Any:
        tensors = list(feeds)
        for at, start, size, dtype in signature.one_hot:
            tensors[at] = tf.cast(tf.equal(tensors[at][:, None], tf.range(start, start + size)), dtype)
        return net(map_nested(lambda at: None if at is None else tensors[at], signature.argument), **options)

    def forward(*tensors: Any) -> list[Any]:
        with _fresh_functions():
            result = call(tensors)
        first = result[0] if isinstance(result, list | tuple) and result else result
        names[:] = first if isinstance(first, Mapping) else ()
        main, *others = map(tf.convert_to_tensor, leaves_of(result))
        rows = tensors[0].shape[0]
        # A log-std that is a bare variable has no row for each observation.
        return [main, *[tf.broadcast_to(e, tf.shape(main)) if _is_one_for_all(e, main, rows) else e for e in others]]

    specs = [tf.TensorSpec((batch, *feed.shape), feed.dtype) for feed in signature.feeds]
    if not getattr(net, "built", True):
        call([tf.zeros((1, *feed.shape), feed.dtype) for feed in signature.feeds])
    try:
        inline: Any = forward
        function = tf.function(forward, autograph=False).get_concrete_function(*specs)
    except tf.errors.OperatorNotAllowedInGraphError:
        # A Python `if` on a tensor needs AutoGraph, which is slow and so comes second.
        inline = tf.function(forward)
        function = inline.get_concrete_function(*specs)
    return Traced(signature, function, names or None, inline)


@contextlib.contextmanager
def _fresh_functions() -> Iterator[None]:
    """Makes this thread call new copies of `tf.function`s, whose old traces may hold outdated attributes."""
    thread, copies = threading.get_ident(), dict[Any, Any]()

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and type(function) is _TF_FUNCTION:
            if function not in copies:
                options = {name: getattr(function, f"_{name}", None) for name in ("autograph", "jit_compile")}
                copies[function] = tf.function(function.python_function, function.input_signature, **options)
            function = copies[function]
        return stock(function, *args, **kwargs)

    with _patch_lock:
        stock = _TF_FUNCTION.__call__
        try:
            _TF_FUNCTION.__call__ = call
            yield
        finally:
            _TF_FUNCTION.__call__ = stock


@contextlib.contextmanager
def _without_cudnn(net: Any) -> Iterator[None]:
    """Turns cuDNN off. If a GPU is visible, Keras would trace an LSTM or GRU as an operation that only a GPU runs."""
    choices = [(vars(layer), layer.use_cudnn) for layer in keras_layers(net) if "use_cudnn" in vars(layer)]
    try:
        for attributes, _ in choices:
            attributes["use_cudnn"] = False
        yield
    finally:
        for attributes, choice in choices:
            attributes["use_cudnn"] = choice


def _is_one_for_all(output: Any, main: Any, rows: int | None) -> bool:
    """Whether an output is one value for the whole batch, as a bare log-std variable is."""
    if not (tf.is_symbolic_tensor(output) and output.shape.is_fully_defined() and output.shape.num_elements()):
        return False
    fits = output.shape.num_elements() in (1, main.shape[1:].num_elements())
    return fits and (rows is None or output.shape[:1] != [rows] or output.shape.rank < main.shape.rank)


def _takes_training(net: Any) -> bool:
    if hasattr(net, "trainable_weights"):
        return True
    call = net if hasattr(net, "python_function") else net.__call__
    return "training" in inspect.signature(getattr(call, "python_function", call)).parameters


def refuse_stateful(net: Any, name: str) -> None:
    for layer in keras_layers(net):
        if getattr(layer, "stateful", False):
            raise ValueError(
                f"{name}'s layer {layer.name!r} has stateful=True, so it would carry one env's state into another's "
                "episodes. Make the network map [observations, state] to [output, new_state], and give the head state=."
            )


def variables_behind(weight: Any) -> Sequence[Any]:
    """The plain variables that a graph reads for this weight, which may be a wrapper, as under `MirroredStrategy`."""
    return tf.function(lambda: tf.identity(weight), autograph=False).get_concrete_function().variables


def digest(function: Any) -> bytes:
    """A hash of a graph. It is the same for networks that differ only in their weights and their layers' names."""
    graph, found = function.graph, hashlib.sha256()
    numbers = {operation.name: number for number, operation in enumerate(graph.get_operations())}
    for operation in graph.get_operations():
        node = operation.node_def
        node.name = ""
        node.input[:] = [f"{numbers[each.op.name]}:{each.value_index}" for each in operation.inputs]
        node.input.extend(sorted(f"^{numbers[each.name]}" for each in operation.control_inputs))
        node.ClearField("experimental_debug_info")
        for label in ("_user_specified_name", "_class", "_gradient_op_type"):
            node.attr.pop(label, None)
        found.update(node.SerializeToString(deterministic=True))
    variables = {id(variable.handle): (variable.shape, variable.dtype) for variable in function.variables}
    for outside, inside in graph.captures:
        found.update(repr(numbers[inside.op.name]).encode())
        if outside.dtype == tf.resource:
            found.update(repr(variables.get(id(outside), id(outside))).encode())
        else:
            found.update(outside.numpy().tobytes())
    return found.digest()
