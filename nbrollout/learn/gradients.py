"""What the learners that follow gradients share."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from nbrollout.policy.mlp import NumpyMLP
from nbrollout.policy.plan import read_log_std
from nbrollout.policy.weights import trainable_weights
from nbrollout.spaces import leaves_of


def trainable_variables(policy: Any, *networks: Any) -> list[Any]:
    """The trainable variables of a head's network, its `log_std`, and any further networks; each once.

    A `log_std` that is a number or an array becomes a variable first, with one entry per action dimension.
    """
    import keras

    from nbrollout.policy import differentiable

    if any(isinstance(each, NumpyMLP) for each in networks):
        raise TypeError("The critic is a NumpyMLP, which gives no gradients. Use a Keras model, or leave it out.")
    found = [weight for net in (policy.net, *networks) for weight in trainable_weights(net)]
    if differentiable.reads_log_std(policy):
        if not hasattr(policy.log_std, "assign"):
            start = np.resize(read_log_std(policy.log_std), policy.action_space.shape)
            policy.log_std = keras.Variable(start, dtype="float32", name="log_std")
        found += [policy.log_std] * policy.log_std.trainable
    return list({id(each): each for each in found}.values())


def compile_steps(
    step: Callable[[Any], dict[str, Any]], *, jit_compile: bool = True
) -> Callable[..., dict[str, float]]:
    """Makes `update(data, rows)`, which runs `step` once for each row of `rows`, all in one `tf.function`.

    `data` is a nest of arrays, and `rows[i]` lists the indices into them that make up minibatch `i`. `step` takes a
    minibatch and returns a dict of scalars; `update` returns their means. It is compiled again only for a new minibatch
    size, or for more data than before. If XLA can't compile the step, it runs as a plain graph.
    """
    import tensorflow as tf

    from nbrollout.policy import tracing

    each = tf.nest.map_structure
    graphs: dict[int, Any] = {}
    room: dict[int, tuple[int, int]] = {}

    def trace(data: Any, size: int, jit: bool) -> Any:
        def specs(rows: int | None) -> Any:
            return each(lambda part: tf.TensorSpec((rows, *part.shape[1:]), part.dtype), data)

        traced = tf.function(step, jit_compile=jit, autograph=False).get_concrete_function(specs(size))
        # With the loop inside XLA too, a small network's steps take half the time; a convolution's, 40 times as long.
        if jit and not any("Conv" in kind for kind in tracing.operation_kinds(traced)):
            room[size] = 0, 0

        def loop(data: Any, rows: Any, count: Any) -> Any:
            def body(at: Any, sums: Any) -> Any:
                figures = traced(each(lambda part: tf.gather(part, rows[at]), data))
                return at + 1, {name: sums[name] + tf.cast(figures[name], tf.float32) for name in sums}

            start = 0, dict.fromkeys(traced.structured_outputs, 0.0)
            return tf.while_loop(lambda at, _: at < count, body, start, parallel_iterations=1)[1]

        inputs = specs(None), tf.TensorSpec((None, size), tf.int32), tf.TensorSpec((), tf.int32)
        return tf.function(loop, jit_compile=size in room, autograph=False).get_concrete_function(*inputs)

    def padded(part: np.ndarray, length: int) -> Any:
        missing = length - len(part)
        return tf.constant(np.pad(part, [(0, missing), *[(0, 0)] * (part.ndim - 1)]) if missing > 0 else part)

    def update(data: Any, rows: Any) -> dict[str, float]:
        nonlocal jit_compile
        data, rows = each(np.asarray, data), np.asarray(rows, np.int32)
        length = _checked_length(data, rows)
        count, size = rows.shape
        is_new = size not in graphs
        graph = trace(data, size, jit_compile) if is_new else graphs[size]
        if size in room:  # XLA compiles for each shape, so less data is padded to the most so far.
            room[size] = _grown(room[size][0], length), _grown(room[size][1], count)
        most_data, most_rows = room.get(size, (0, 0))
        try:
            sums = graph(each(lambda part: padded(part, most_data), data), padded(rows, most_rows), tf.constant(count))
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not (is_new and jit_compile and "XLA" in error.message.upper()):
                raise
            warnings.warn("XLA can't compile this training step, so it runs as a plain graph.", RuntimeWarning, 2)
            jit_compile = False
            room.pop(size, None)
            return update(data, rows)
        graphs[size] = graph
        return {name: float(total) / count for name, total in sums.items()}

    return update


def _grown(had: int, needed: int) -> int:
    return had if needed <= had else max(needed, 2 * had)


def _checked_length(data: Any, rows: np.ndarray) -> int:
    """The length of the longest array. Under XLA, an index past the end would raise nothing and read another row."""
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"rows has shape {rows.shape}, but needs a row of indices for each minibatch.")
    lowest, highest = rows.min(), rows.max()
    for name, value in data.items() if isinstance(data, dict) else [("data", data)]:
        for part in leaves_of(value):
            if lowest < 0 or not part.ndim or highest >= len(part):
                raise ValueError(f"rows holds indices from {lowest} to {highest}, but {name} has shape {part.shape}.")
            if not np.isfinite(part).all():
                raise FloatingPointError(f"There is NaN or infinity in {name}, so nothing was trained on this batch.")
    return max(map(len, leaves_of(data)))
