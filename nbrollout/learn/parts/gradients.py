"""Lists the variables that a learner trains by gradients, and clips those gradients."""

from collections.abc import Sequence
from typing import Any

from nbrollout.engines.registry import engine_for
from nbrollout.engines.tensorflow.networks import is_tensorflow_network
from nbrollout.engines.weights import is_trainable, is_variable
from nbrollout.policy.heads.base import Head
from nbrollout.policy.heads.losses import sampler_of


def trainable_variables(policy: Head, *networks: Any) -> list[Any]:
    """Lists what an optimizer should train.

    If the head's `log_std` is a number or an array, it is first replaced by a variable with an entry per dimension.

    Args:
        policy: A head that has been in a pool.
        *networks: Further networks to train, such as `policy.critic`.

    Returns:
        The trainable variables of the head's network, of the further networks, and its `log_std`. Each is listed once.

    Raises:
        TypeError: One of the networks gives no gradients.
    """
    import keras

    for net in networks:
        if not is_tensorflow_network(net):
            kind = type(net).__name__
            raise TypeError(f"The critic is a {kind}, which gives no gradients. Use a Keras model, or leave it out.")
    found = [weight for net in (policy.net, *networks) for weight in engine_for(net).trainable_weights(net)]
    for name, start in sampler_of(policy).trainable_settings.items():
        if not is_variable(getattr(policy, name)):
            setattr(policy, name, keras.Variable(start, dtype="float32", name=name))
        if is_trainable(getattr(policy, name)):
            found.append(getattr(policy, name))
    return list({id(each): each for each in found}.values())


def clipped(gradients: Sequence[Any], max_norm: Any) -> list[Any]:
    """Unlike `tf.clip_by_global_norm`, this takes dense gradients of mixed dtypes, and no gradient at all."""
    import tensorflow as tf

    squares = [tf.reduce_sum(tf.square(tf.cast(each, tf.float32))) for each in gradients if each is not None]
    scale = tf.minimum(1.0, max_norm / tf.sqrt(sum(squares, 0.0)))
    return [None if each is None else each * tf.cast(scale, each.dtype) for each in gradients]
