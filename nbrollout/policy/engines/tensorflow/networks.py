"""Looks inside Keras models and `tf.Module`s, in the notebook or a worker, without importing TensorFlow."""

import inspect
import sys
from typing import Any


def is_keras_layer(candidate: Any) -> bool:
    # Whoever has a Keras layer has imported Keras. Otherwise the empty tuple makes `isinstance` false.
    return isinstance(candidate, getattr(sys.modules.get("keras"), "Layer", ()))


def is_model(candidate: Any) -> bool:
    """Whether it is a Keras layer or model, or a `tf.Module` that can be called."""
    is_module = isinstance(candidate, getattr(sys.modules.get("tensorflow"), "Module", ()))
    return (is_module or is_keras_layer(candidate)) and callable(candidate)


def require_tensorflow_backend() -> None:
    """Call this before running Keras inside TensorFlow."""
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(
            f'Keras is running on the backend "{backend}", and nbrollout needs "tensorflow". Set that as "backend" in '
            "~/.keras/keras.json, or in the environment variable KERAS_BACKEND, and restart the kernel."
        )


def keras_layers(net: Any) -> list[Any]:
    """Every layer in a Keras model or a `tf.Module`, or in the models that a bare `tf.function` names."""
    if is_keras_layer(net):
        return list(net._flatten_layers())
    held = _layers_of_module(net) if hasattr(net, "_flatten") else []
    if inspect.isfunction(function := getattr(net, "python_function", None)):
        named = inspect.getclosurevars(function)
        held += filter(is_model, (*named.nonlocals.values(), *named.globals.values()))
    return [found for part in held for found in keras_layers(part)]


def trainable_weights(net: Any) -> list[Any]:
    if (weights := getattr(net, "trainable_weights", None)) is not None:
        return list(weights)
    if not hasattr(net, "trainable_variables"):
        raise TypeError("A bare tf.function doesn't list its weights. Make it the __call__ of a tf.Module.")
    # tf.Module doesn't look inside Keras 3 layers.
    inside = [each for layer in _layers_of_module(net) for each in layer.trainable_weights]
    return list({id(each): each for each in [*net.trainable_variables, *inside]}.values())


def named_weights(net: Any) -> list[tuple[str, Any]]:
    """Empty for a bare `tf.function`, whose variables only a trace can find."""
    if is_keras_layer(net):
        # `net.weights` would move a weight toward the end when it is frozen.
        named = [(each.path, each) for each in (*net._trainable_variables, *net._non_trainable_variables)]
        # Keras doesn't list a plain `tf.Variable` that a layer holds, but the layer's output may depend on it.
        tf_variable = getattr(sys.modules.get("tensorflow"), "Variable", ())
        named += [(name, each) for name, each in vars(net).items() if isinstance(each, tf_variable)]
        named += [pair for layer in net._flatten_layers(False, recursive=False) for pair in named_weights(layer)]
    elif hasattr(net, "_flatten"):
        named = [(each.name, each) for each in net.variables]
        named += [pair for layer in _layers_of_module(net) for pair in named_weights(layer)]
    else:
        return []
    return list({id(each): (name, each) for name, each in named}.values())


def _layers_of_module(module: Any) -> list[Any]:
    return list(module._flatten(predicate=is_keras_layer))
