"""What counts as a network, and where each kind keeps its weights."""

import sys
from typing import Any

import numpy as np

from nbrollout.policy.mlp import NumpyMLP

_NETWORK_TYPES = (("keras", "Layer"), ("tensorflow", "Module"))


def is_network(candidate: Any) -> bool:
    # Whoever has one of these has imported its library.
    kinds = [getattr(sys.modules.get(module), name, NumpyMLP) for module, name in _NETWORK_TYPES]
    return isinstance(candidate, (NumpyMLP, *kinds)) and callable(candidate)


def checked_network(name: str, candidate: Any) -> Any:
    if not (is_network(candidate) or hasattr(candidate, "get_concrete_function")):
        raise TypeError(
            f"{name} must be a Keras model, a tf.Module with __call__, or an nbr.NumpyMLP; not {candidate!r:.80}. "
            "A function that chooses actions itself needs no head: pass it as the policy."
        )
    return candidate


def trainable_weights(net: Any) -> list[Any]:
    """In the order of a flat vector."""
    if isinstance(net, NumpyMLP):
        return net.weights
    if hasattr(net, "trainable_weights"):
        return list(net.trainable_weights)
    if not hasattr(net, "trainable_variables"):
        raise TypeError("A bare tf.function doesn't list its weights. Make it the __call__ of a tf.Module.")
    # tf.Module doesn't look inside Keras 3 layers.
    layer = getattr(sys.modules.get("keras"), "Layer", ())
    inside = [
        each for part in net._flatten(predicate=lambda x: isinstance(x, layer)) for each in part.trainable_weights
    ]
    return list({id(each): each for each in [*net.trainable_variables, *inside]}.values())


def assign(weights: list[Any], parts: list[np.ndarray]) -> None:
    for weight, part in zip(weights, parts):
        if isinstance(weight, np.ndarray):
            weight[...] = part.reshape(weight.shape)
        else:
            weight.assign(part.reshape(weight.shape).astype(getattr(weight.dtype, "name", weight.dtype)))
