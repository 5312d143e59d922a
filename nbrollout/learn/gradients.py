"""Lists the variables that a learner in the notebook trains by gradients."""

from typing import Any

import numpy as np

from nbrollout.policy.engines.registry import engine_for
from nbrollout.policy.head_config import read_log_std


def trainable_variables(policy: Any, *networks: Any) -> list[Any]:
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

    from nbrollout.policy import tf_heads

    for net in networks:
        if not engine_for(net, "critic").is_differentiable:
            kind = type(net).__name__
            raise TypeError(f"The critic is a {kind}, which gives no gradients. Use a Keras model, or leave it out.")
    found = [weight for net in (policy.net, *networks) for weight in engine_for(net).trainable_weights(net)]
    if tf_heads.reads_log_std(policy):
        if not hasattr(policy.log_std, "assign"):
            start = np.resize(read_log_std(policy.log_std), policy.action_space.shape)
            policy.log_std = keras.Variable(start, dtype="float32", name="log_std")
        found += [policy.log_std] * policy.log_std.trainable
    return list({id(each): each for each in found}.values())
