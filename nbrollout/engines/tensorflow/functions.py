"""Runs a policy that is a `tf.function` on a worker's NumPy arrays."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nbrollout.core.spaces import FlatSpace
from nbrollout.core.task import WorkerStats


def with_fixed_signature(
    function: Any, flat_space: FlatSpace, stats: WorkerStats, *, batched: bool
) -> Callable[[Any], Any]:
    """Wraps a `tf.function` so that it is traced once for all batch sizes, unless its code needs to know the size."""
    traces: dict[int | None, Any] = {}
    declared = function.input_signature

    def trace(*lead: int | None) -> Any:
        with stats.slow_section():
            specs = [tf.TensorSpec(lead + leaf.shape, leaf.dtype) for leaf in flat_space.leaves]
            try:
                return function.get_concrete_function(flat_space.nest(specs))
            except (TypeError, ValueError, tf.errors.InvalidArgumentError):
                if all(spec.dtype != tf.float64 for spec in specs):
                    raise
            # MuJoCo's observations are float64 and most code has float32 weights, so it tries again with float32.
            specs = [
                tf.TensorSpec(spec.shape, tf.float32 if spec.dtype == tf.float64 else spec.dtype) for spec in specs
            ]
            return function.get_concrete_function(flat_space.nest(specs))

    def call(observations: Any) -> Any:
        count = len(tf.nest.flatten(observations)[0]) if batched else 0
        if not traces:
            if declared is not None:
                with stats.slow_section():
                    traces[None] = function.get_concrete_function()
            elif not batched:
                traces[None] = trace()
            else:
                with contextlib.suppress(Exception):
                    traces[None] = trace(None)
        if None not in traces and count not in traces:
            traces[count] = trace(count)
        concrete = traces.get(None) or traces[count]
        specs = tf.nest.flatten(concrete.structured_input_signature[0][0])
        tensors = [tf.constant(part, spec.dtype) for part, spec in zip(tf.nest.flatten(observations), specs)]
        result = concrete(tf.nest.pack_sequence_as(concrete.structured_input_signature[0][0], tensors))
        return tf.nest.map_structure(lambda part: part.numpy() if isinstance(part, tf.Tensor) else part, result)

    return call
