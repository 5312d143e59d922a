"""The losses that a network's Keras layers add as they run, by `add_loss` or by an activity regularizer."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nbrollout.engines.base import Architecture, NetworkCall
from nbrollout.engines.tensorflow.losses import run_as
from nbrollout.engines.tensorflow.networks import keras_layers
from nbrollout.engines.tensorflow.tracing import traced_of


def were_added(net: Any) -> bool:
    """Whether the network's last call added a loss."""
    return bool(_held_losses(keras_layers(net)))


def _held_losses(layers: list[Any]) -> list[Any]:
    try:
        return [loss for layer in {id(each): each for each in layers}.values() for loss in layer._losses]
    except AttributeError:
        # The public list also has the losses of the layers inside, and ends with one for each regularized weight.
        found: dict[int, Any] = {}
        for layer in layers:
            losses = layer.losses
            regularized = [weight for weight in layer.trainable_weights if weight.regularizer is not None]
            found |= {id(loss): loss for loss in losses[: len(losses) - len(regularized)]}
        return list(found.values())


def call_on_zeros(architecture: Architecture) -> None:
    """Calls the network in Python, so that `were_added` tells of it even if no loss has run it."""
    feeds = traced_of(architecture).signature.feeds
    _in_python(architecture)(*[tf.zeros((1, *feed.shape), feed.dtype) for feed in feeds])


def total(net: Any, architecture: Architecture, call: NetworkCall) -> Any:
    """Runs the network once more, on all rows at once, and sums what its layers add.

    The losses that the layers hold from the last call won't do: they are those of a sequence's last step only, and
    may belong to an inner graph, where this one can't read them.
    """
    layers = keras_layers(net)

    def outputs_and_total(*tensors: Any) -> tuple[list[Any], Any]:
        for layer in layers:
            # Keras itself clears the layers that are called, so this matters only for those that the call skips.
            getattr(layer, "_clear_losses", lambda: None)()
        outputs = _in_python(architecture)(*tensors)
        losses = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in _held_losses(layers)]
        return outputs, sum(losses, tf.zeros(()))

    # The trace is a tf.function only if the network's own code needs AutoGraph.
    needs_autograph = tf.inside_function() and hasattr(traced_of(architecture).inline, "python_function")
    run = tf.function(outputs_and_total) if needs_autograph else outputs_and_total
    totals = []

    def forward(*tensors: Any) -> list[Any]:
        outputs, added = run(*tensors)
        totals.append(added)
        return list(outputs)

    run_as(forward, architecture, call)
    return totals[0]


def _in_python(architecture: Architecture) -> Callable[..., list[Any]]:
    inline = traced_of(architecture).inline
    return getattr(inline, "python_function", inline)
