"""Traces a network as it runs at inference, and reads the variables of a trace."""

import contextlib
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from nbrollout.core.spaces import leaves_of, map_nested
from nbrollout.engines.base import Architecture, by_rows
from nbrollout.engines.matching import Path, paths_of
from nbrollout.engines.signatures import Signature, retyped_inputs
from nbrollout.engines.tensorflow.call_options import unoptimized
from nbrollout.engines.tensorflow.networks import keras_layers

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
    paths: Sequence[Path]
    """Where each of those is in what the network returns."""
    inline: Callable[..., list[Any]]
    """The same for use inside another graph, where it is traced anew with the shapes that are known there."""

    def run(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        tensors = [tf.constant(feed.take(leaves)) for feed in self.signature.feeds]
        return [output.numpy() for output in self.function(*tensors)]

    def run_on_cpu(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Runs it for a comparison with LiteRT. A recent GPU would multiply with only ten bits of precision."""
        with tf.device("/CPU:0"), unoptimized():
            return self.run(leaves) if self.function.inputs[0].shape[0] is None else by_rows(self.run, leaves)

    def weights(self) -> list[np.ndarray]:
        """The variables' values. They need no copy: TensorFlow never changes memory that a tensor still holds."""
        return [np.asarray(getattr(each, "_numpy", each.numpy)()) for each in self._read()]

    def joined_reader(self) -> Callable[[], bytes] | None:
        """If the variables are small and float32, a function that reads the bytes of all of them."""
        size = sum(4 * math.prod(each.shape) for each in self.variables)
        is_fit = 0 < size <= _MAX_JOINED_BYTES and all(each.dtype == tf.float32 for each in self.variables)
        if not (is_fit and _are_on_cpu(self.variables)):
            return None
        read = self._read
        try:
            b"".join(read())
        except (TypeError, BufferError):  # This release's tensors don't show their memory, so they go one by one.
            return None
        return lambda: b"".join(read())

    @cached_property
    def variables(self) -> list[Any]:
        return variables_of(self.function)

    @cached_property
    def _read(self) -> Callable[[], list[Any]]:
        return reader_of(self.variables)


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedArchitecture(Architecture):
    """An architecture with the trace that losses and exports are made from."""

    traced: Traced


def traced_of(architecture: Architecture) -> Traced:
    if not isinstance(architecture, TracedArchitecture):
        raise TypeError(f"This needs a TensorFlow network, and the head's runs in {architecture.runtime.title}.")
    return architecture.traced


def reader_of(variables: Sequence[Any]) -> Callable[[], list[Any]]:
    """A function that gives the variables' present values as tensors."""
    handles = [each.handle for each in variables]
    dtypes = [each.dtype.as_datatype_enum for each in variables]
    if variables and _are_on_cpu(variables):
        with contextlib.suppress(Exception):
            return _reader_of_all_at_once(handles, dtypes)
    return lambda: [tf.raw_ops.ReadVariableOp(resource=each, dtype=dtype) for each, dtype in zip(handles, dtypes)]


def _reader_of_all_at_once(handles: list[Any], dtypes: list[int]) -> Callable[[], list[Any]]:
    """Takes one operation for all variables. That is private, so it is tried here, and any error rules it out."""
    from tensorflow.python.eager.context import context
    from tensorflow.python.eager.execute import execute

    attributes = "N", len(handles), "dtypes", dtypes

    def read() -> list[Any]:
        return execute("_ReadVariablesOp", len(handles), handles, attributes, context())

    read()
    return read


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
    paths: list[Path] = []

    def call(feeds: Sequence[Any]) -> Any:
        tensors = list(feeds)
        for at, start, size, dtype in signature.one_hot:
            tensors[at] = tf.cast(tf.equal(tensors[at][:, None], tf.range(start, start + size)), dtype)
        return net(map_nested(lambda at: None if at is None else tensors[at], signature.argument), **options)

    def forward(*tensors: Any) -> list[Any]:
        with fresh_functions(), _declared_as(net, signature):
            result = call(tensors)
        paths[:] = paths_of(result)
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
    return Traced(signature, function, paths, inline)


@contextlib.contextmanager
def fresh_functions() -> Iterator[None]:
    """Makes this thread call new copies of `tf.function`s, whose old traces may hold outdated attributes."""
    thread = threading.get_ident()
    copies = dict[Any, Any]()

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and type(function) is _TF_FUNCTION:
            if function not in copies:
                copies[function] = tf.function(
                    function.python_function,
                    function.input_signature,
                    autograph=getattr(function, "_autograph", True),
                    jit_compile=getattr(function, "_jit_compile", None),
                )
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
def _declared_as(net: Any, signature: Signature) -> Iterator[None]:
    """Keeps Keras from rounding scaled values for an `Input` that was declared with the space's integer type."""
    tensors = retyped_inputs(net, signature)
    # `dtype` can't be assigned. The attribute behind it is private, so it is found by its value.
    declared = [
        (vars(tensor), name, value)
        for tensor in tensors
        for name, value in vars(tensor).items()
        if isinstance(value, str) and value == tensor.dtype and name != "name"
    ]
    try:
        for attributes, name, _ in declared:
            attributes[name] = "float32"
        if any(tensor.dtype != "float32" for tensor in tensors):
            raise ValueError("An Input of integers can't take scaled values. Declare it as float32.")
        yield
    finally:
        for attributes, name, dtype in declared:
            attributes[name] = dtype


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
