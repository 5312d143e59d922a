"""Lists the variables that a learner trains by gradients."""

from typing import Any

import numpy as np

from nbrollout.policy.engines.numpy_mlp import NumpyMLP
from nbrollout.policy.head_config import read_log_std
from nbrollout.policy.networks import trainable_weights


def trainable_variables(policy: Any, *networks: Any) -> list[Any]:
    """The trainable variables of a head's network, its `log_std`, and any further networks; each once.

    A `log_std` that is a number or an array becomes a variable first, with one entry per action dimension.
    """
    import keras

    from nbrollout.policy import tf_heads

    if any(isinstance(each, NumpyMLP) for each in networks):
        raise TypeError("The critic is a NumpyMLP, which gives no gradients. Use a Keras model, or leave it out.")
    found = [weight for net in (policy.net, *networks) for weight in trainable_weights(net)]
    if tf_heads.reads_log_std(policy):
        if not hasattr(policy.log_std, "assign"):
            start = np.resize(read_log_std(policy.log_std), policy.action_space.shape)
            policy.log_std = keras.Variable(start, dtype="float32", name="log_std")
        found += [policy.log_std] * policy.log_std.trainable
    return list({id(each): each for each in found}.values())
