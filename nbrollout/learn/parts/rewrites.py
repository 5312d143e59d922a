"""Rewrites the dense layers in a gradient step, into the form that XLA compiles and runs fastest on a CPU.

This and kernels.py are one shortcut, which `python -m benchmarks shortcuts` measures. The step computes the same sums,
though perhaps in another order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nbrollout.core import shortcuts

_MAX_LAYERS = 32
"""A recurrent network has a few for each step of a sequence. Their copies would cost more to compile than they save."""
_NARROW = 8

# TensorFlow takes milliseconds to hand each of these operations to XLA, and next to nothing for what replaces it.
_SIMPLER: dict[str, Callable[..., Any]] = {
    "Relu": lambda x: tf.maximum(x, 0.0),
    "ReluGrad": lambda errors, x: tf.where(x > 0, errors, 0.0),
    "BiasAddGrad": lambda errors: tf.reduce_sum(errors, 0),
}


def for_xla_on_cpu(step: Any) -> Any:
    """Takes a concrete function, and gives one that only XLA can run. It uses up the function's `graph` for that."""
    operations = list(filter(_takes_matrices, step.graph.get_operations()))
    products = list(filter(_is_kernel_gradient, operations))
    if not 0 < len(products) <= _MAX_LAYERS:
        return step
    try:  # TensorFlow's way to edit a graph is private.
        with step.graph.as_default():
            for operation in operations:
                if operation.type in _SIMPLER:
                    _replace(operation.outputs[0], _SIMPLER[operation.type], operation.inputs)
            for operation in products:
                _rewrite_product(operation)
        rewritten = type(step).from_func_graph(step.graph, step.function_type, step._attrs)
    except Exception:
        return step
    shortcuts.REWRITTEN_STEP.uses += 1
    return rewritten


def _takes_matrices(operation: Any) -> bool:
    return all(each.dtype == tf.float32 and each.shape.rank == 2 and all(each.shape) for each in operation.inputs)


def _is_kernel_gradient(operation: Any) -> bool:
    """A dense layer's is `inputs.T @ errors`."""
    return operation.type == "MatMul" and operation.get_attr("transpose_a") and not operation.get_attr("transpose_b")


def _rewrite_product(operation: Any) -> None:
    errors = operation.inputs[1]
    if errors.shape[1] < _NARROW:  # XLA would compute an output layer's errors, and so the loss, anew for each use.
        _replace(errors, _barrier, [errors])
    if min(each.shape[1] for each in operation.inputs) > 1:  # XLA has a quick kernel for a product with a vector.
        _replace(operation.outputs[0], _product, operation.inputs)


def _product(left: Any, right: Any) -> Any:
    """Gives `left.T @ right`. XLA's quickest kernels need a transposed copy, which is made of the narrower matrix."""
    if right.shape[1] < left.shape[1]:
        return tf.transpose(_barrier(_product(right, left)))
    # Flattening makes XLA write the copy in row order at once.
    flat = _barrier(tf.reshape(tf.transpose(_barrier(left)), [-1]))
    return tf.raw_ops.MatMul(a=tf.reshape(flat, left.shape[::-1]), b=right)


def _barrier(x: Any) -> Any:
    """Gives `x`, and keeps XLA from merging what comes before it with what comes after."""
    from tensorflow.compiler.tf2xla.python import xla

    return xla.optimization_barrier(x)[0]


def _replace(old: Any, make: Callable[..., Any], inputs: Sequence[Any]) -> None:
    """Has all that takes the tensor `old` take `make(*inputs)` instead."""
    consumers = old.consumers()
    new = make(*inputs)
    for consumer in consumers:
        for position, tensor in enumerate(list(consumer.inputs)):
            if tensor is old:
                consumer._update_input(position, new)
