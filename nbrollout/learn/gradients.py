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
    minibatch and returns a dict of scalars; `update` returns their means. Only a new minibatch size compiles it again.
    If XLA can't compile the step, it runs as a plain graph.
    """
    import tensorflow as tf

    graphs: dict[Any, Any] = {}

    def trace(data: Any, size: int, jit: bool) -> Any:
        def specs(rows: int | None) -> Any:
            return tf.nest.map_structure(lambda part: tf.TensorSpec((rows, *part.shape[1:]), part.dtype), data)

        compiled = tf.function(step, jit_compile=jit, autograph=False).get_concrete_function(specs(size))

        # The loop stays outside XLA, which would compile it again for each amount of data.
        def loop(data: Any, rows: Any) -> Any:
            def body(at: Any, sums: Any) -> Any:
                figures = compiled(tf.nest.map_structure(lambda part: tf.gather(part, rows[at]), data))
                return at + 1, {name: sums[name] + tf.cast(figures[name], tf.float32) for name in sums}

            start = 0, dict.fromkeys(compiled.structured_outputs, 0.0)
            return tf.while_loop(lambda at, _: at < tf.shape(rows)[0], body, start, parallel_iterations=1)[1]

        graph = tf.function(loop, autograph=False)
        return graph.get_concrete_function(specs(None), tf.TensorSpec((None, size), tf.int32))

    def update(data: Any, rows: Any) -> dict[str, float]:
        nonlocal jit_compile
        data, rows = tf.nest.map_structure(np.asarray, data), np.asarray(rows, np.int32)
        for name, value in data.items() if isinstance(data, dict) else [("data", data)]:
            if not all(np.isfinite(part).all() for part in leaves_of(value)):
                raise FloatingPointError(f"There is NaN or infinity in {name}, so nothing was trained on this batch.")
        size = rows.shape[1]
        is_new = size not in graphs
        graph = trace(data, size, jit_compile) if is_new else graphs[size]
        try:
            sums = graph(tf.nest.map_structure(tf.constant, data), tf.constant(rows))
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not (is_new and jit_compile and "XLA" in error.message.upper()):
                raise
            warnings.warn("XLA can't compile this training step, so it runs as a plain graph.", RuntimeWarning, 2)
            jit_compile = False
            return update(data, rows)
        graphs[size] = graph
        return {name: float(total) / len(rows) for name, total in sums.items()}

    return update
