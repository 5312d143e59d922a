"""Runs the user's own model or `tf.function` in a worker's TensorFlow."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from nbrollout import serialization
from nbrollout.policy.engines.base import Network, NetworkChooser, assign_flat
from nbrollout.policy.engines.tensorflow import tracing
from nbrollout.policy.engines.tensorflow.networks import trainable_weights
from nbrollout.policy.engines.tensorflow.signatures import Signature
from nbrollout.spaces import FlatSpace
from nbrollout.task import WorkerStats


class LoadedModel:
    """The `LoadedNetwork` for a network that LiteRT can't run: a copy of the model, traced once in the worker."""

    max_candidates = 1
    is_batch_invariant = False

    def __init__(self, rngs: serialization.RngRegistry, stats: WorkerStats) -> None:
        self._receiver, self._stats = serialization.Receiver(rngs), stats
        self._signature: Signature | None = None
        self._network: Network

    def apply(self, update: Any) -> None:
        rebuilt = update.update is not None and self._receiver.apply(update.update)
        if rebuilt or update.signature != self._signature:
            self._signature = update.signature
            self._network = tracing.trace(self._receiver.value, update.signature, "The network").run

    def network(self, calls: int, rows: int) -> Network:
        return self._network

    @contextlib.contextmanager
    def candidates(self, rows: np.ndarray) -> Iterator[NetworkChooser]:
        weights = trainable_weights(self._receiver.value)
        own = [weight.numpy() for weight in weights]
        try:
            assign_flat(weights, rows[0])
            yield lambda owners: self._network
        finally:
            for weight, value in zip(weights, own):
                weight.assign(value)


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
