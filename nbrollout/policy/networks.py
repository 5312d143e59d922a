"""What counts as a network, and where each kind keeps its weights."""

import inspect
import sys
from typing import Any

import numpy as np

from nbrollout.policy.engines.numpy_mlp import NumpyMLP

_NETWORK_TYPES = (("keras", "Layer"), ("tensorflow", "Module"))
FOR_TORCH = (
    "To use PyTorch, make the policy a function from a NumPy batch of observations to NumPy actions, such as: "
    "lambda observations: net(torch.as_tensor(observations, dtype=torch.float32)).argmax(1).numpy()"
)


def is_network(candidate: Any) -> bool:
    # Whoever has one of these has imported its library.
    kinds = [getattr(sys.modules.get(module), name, NumpyMLP) for module, name in _NETWORK_TYPES]
    return isinstance(candidate, (NumpyMLP, *kinds)) and callable(candidate)


def is_torch_module(candidate: Any) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("torch.nn"), "Module", ()))


def require_tensorflow_backend() -> None:
    """For whatever is about to run Keras inside TensorFlow."""
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(
            f'Keras is running on the backend "{backend}", and nbrollout needs "tensorflow". Set that as "backend" in '
            "~/.keras/keras.json, or in the environment variable KERAS_BACKEND, and restart the kernel."
        )


def keras_layers(net: Any) -> list[Any]:
    """Those in a Keras model or a `tf.Module`, and those that a bare `tf.function` names."""
    layer = getattr(sys.modules.get("keras"), "Layer", ())
    if isinstance(net, layer):
        return list(net._flatten_layers())
    if hasattr(net, "_flatten"):
        held = list(net._flatten(predicate=lambda part: isinstance(part, layer)))
    elif inspect.isfunction(function := getattr(net, "python_function", None)):
        named = inspect.getclosurevars(function)
        held = [part for part in (*named.nonlocals.values(), *named.globals.values()) if is_network(part)]
    else:
        held = []
    return [found for part in held for found in keras_layers(part)]


def checked_network(name: str, candidate: Any) -> Any:
    if not (is_network(candidate) or hasattr(candidate, "get_concrete_function")):
        if is_torch_module(candidate):
            raise TypeError(f"{name} is a torch.nn.Module, and a head takes Keras, tf.Module or NumpyMLP. {FOR_TORCH}")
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
