"""Refuses a network whose result for one row depends on the other rows of its batch.

A worker runs a few envs at a time and a loss a minibatch, so such a network would act as one policy and learn another.
The test keeps one row of a batch and replaces the others. The batch keeps its size, so that the row is rounded alike.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from nbrollout.core.spaces import leaves_of, map_nested
from nbrollout.engines.base import NetworkInput
from nbrollout.engines.signatures import Signature
from nbrollout.engines.tensorflow import outputs, tracing
from nbrollout.engines.tensorflow.call_options import unoptimized

_TOLERANCE = 1e-4
_TOLERANCE_OF_16_BITS = 5e-2
_16_BITS = (tf.float16, tf.bfloat16)


def refuse(net: Any, traced: tracing.Traced, samples: Sequence[np.ndarray], name: str) -> None:
    """`samples` are a batch of different rows, as a `Network` takes them."""
    inputs = [feed.take(samples) for feed in traced.signature.feeds]
    # A tf.function that is being traced refuses new variables, but only sees those that are made on its own thread.
    with ThreadPoolExecutor(1) as elsewhere:
        culprit = elsewhere.submit(_first_mixing_operation, traced, inputs).result()
    if culprit is None:
        return
    layers = outputs.layer_names(culprit.name, net)
    where = f"its layer {layers[-1]!r} ({culprit.type})" if layers else f"the operation {culprit.type.lower()}"
    raise ValueError(
        f"{name} mixes the rows of a batch in {where}, so its result for one observation depends on the others, and "
        "workers and losses would disagree. Give each mean, sum, maximum or softmax an axis other than 0, as in "
        "keras.ops.mean(advantages, axis=1, keepdims=True), and don't call a layer with training=True."
    )


def refuse_for_argument(net: Any, argument: Any, name: str) -> tracing.Traced:
    """Checks a network that is not a head's, and returns its trace. `argument` is nested arrays of different rows."""
    samples = leaves_of(argument)
    feeds = tuple(NetworkInput(at, part.shape[1:], part.dtype.name) for at, part in enumerate(samples))
    positions = iter(range(len(samples)))
    signature = Signature(map_nested(lambda _: next(positions), argument), feeds)
    traced = tracing.trace(net, signature, name)
    refuse(net, traced, samples, name)
    return traced


def _first_mixing_operation(traced: tracing.Traced, inputs: list[np.ndarray]) -> tf.Operation | None:
    count = len(inputs[0])
    has_16_bits = any(each.dtype in _16_BITS for op in traced.function.graph.get_operations() for each in op.outputs)
    tolerance = _TOLERANCE_OF_16_BITS if has_16_bits else _TOLERANCE
    run = _on_stand_ins(traced.function)
    together = run(inputs)
    for row in (count // 3, 2 * count // 3):
        alone = [np.repeat(part[row : row + 1], count, 0) for part in inputs]
        if not any(_differs(a[row], b[row], tolerance) for a, b in zip(together, run(alone))):
            continue
        # The difference may come from random numbers, so the runs are repeated with the same ones.
        runs = [_all_tensors(traced, batch) for batch in (inputs, inputs, alone)]
        first, again, other = ([values for _, values in each] for each in runs)
        if any(_differs(a, b, tolerance) for a, b in zip(first[-len(together) :], again[-len(together) :])):
            return None
        is_changed = [_differs(_row_of(a, row, count), _row_of(b, row, count), tolerance) for a, b in zip(first, other)]
        if any(is_changed[-len(together) :]):
            return runs[0][is_changed.index(True)][0]
    return None


def _on_stand_ins(function: Any) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    """Runs a concrete function on copies of its variables. Those that hold its state start each run afresh.

    Weights that start as zeros would hide the mixing until training has moved them, so their copies are random.
    """
    trained = {}
    states = {}
    for variable in function.variables:
        value = variable.numpy()
        if not variable.trainable:
            states[id(variable.handle)] = value
            continue
        if variable.dtype.is_floating and value.ndim > 1 and not value.any():
            value = np.random.default_rng(0).normal(0, value.size**-0.5, value.shape).astype(value.dtype)
        trained[id(variable.handle)] = tf.Variable(value)

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        copies = trained | {key: tf.Variable(value) for key, value in states.items()}
        captured = [copies[id(each)].handle if id(each) in copies else each for each in function.captured_inputs]
        with unoptimized():
            return [each.numpy() for each in _call_with(function, list(map(tf.constant, inputs)), captured)]

    return run


def _call_with(function: Any, inputs: list[Any], captured: list[Any]) -> list[Any]:
    """Calls a concrete function with other tensors in place of those that it has captured."""
    try:
        return function._call_flat(inputs, captured)
    except (AttributeError, TypeError):
        # The public way needs another trace, in which the captured tensors are inputs like the others.
        definition = function.graph.as_graph_def()

        def forward(*tensors: Any) -> list[Any]:
            replaced = {placeholder.name: tensor for placeholder, tensor in zip(function.inputs, tensors)}
            return tf.graph_util.import_graph_def(definition, replaced, [each.name for each in function.outputs])

        tensors = [*inputs, *captured]
        return tf.function(forward, autograph=False).get_concrete_function(*tensors)(*tensors)


def _all_tensors(traced: tracing.Traced, inputs: list[np.ndarray]) -> list[tuple[tf.Operation, np.ndarray]]:
    """Each operation that the outputs depend on, in running order, with its values. The outputs come last."""
    shown: list[Any] = []

    def forward(*tensors: Any) -> list[Any]:
        graph = tf.compat.v1.get_default_graph()
        graph.seed = 0  # Each new trace then draws the same random numbers at its first call.
        results = traced.inline(*tensors)
        needed = {each.ref() for each in results}
        for operation in reversed(graph.get_operations()):
            if any(each.ref() in needed for each in operation.outputs):
                needed.update(each.ref() for each in operation.inputs)
        every = [each for operation in graph.get_operations() for each in operation.outputs]
        shown[:] = [each for each in every if each.ref() in needed and each.dtype.is_floating] + list(results)
        return shown

    function = tf.function(forward, autograph=False).get_concrete_function(*map(tf.constant, inputs))
    return [(tensor.op, values) for tensor, values in zip(shown, _on_stand_ins(function)(inputs))]


def _row_of(values: np.ndarray, row: int, count: int) -> np.ndarray:
    """What a tensor holds for one row of the batch. If it has no axis for the batch, that is all of it."""
    for axis, size in enumerate(np.shape(values)):
        if size and size % count == 0:
            return np.split(values, count, axis)[row]
    return values


def _differs(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    if np.shape(a) != np.shape(b):
        return True
    a = np.asarray(a, np.float64)
    b = np.asarray(b, np.float64)
    # An entry near zero is rounded like the row's larger ones, but those may include a mask of -1e9.
    scale = np.abs(a[np.abs(a) < 1e3]).max(initial=1e-3)
    return not np.allclose(a, b, tolerance, tolerance * scale, equal_nan=True)
