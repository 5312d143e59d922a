"""Looks inside Keras models and `tf.Module`s, without importing TensorFlow.

Neither library has a public list of a layer's own parts in the order that saved files keep. If a private list goes
away, the same parts are found among the layer's attributes.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from nbrollout.core.spaces import leaves_of


def _is_instance(candidate: Any, module: str, class_name: str) -> bool:
    # Whoever has such an object has imported its library. Otherwise the empty tuple makes `isinstance` false.
    return isinstance(candidate, getattr(sys.modules.get(module), class_name, ()))


def is_keras_layer(candidate: Any) -> bool:
    return _is_instance(candidate, "keras", "Layer")


def is_generator(candidate: Any) -> bool:
    """Whether it is a generator of random numbers that keeps its place in the variable `state`."""
    kinds = ("keras.random", "SeedGenerator"), ("tensorflow.python.ops.stateful_random_ops", "Generator")
    return any(_is_instance(candidate, *kind) for kind in kinds)


def is_keras_variable(candidate: Any) -> bool:
    return _is_instance(candidate, "keras", "Variable")


def _is_module(candidate: Any) -> bool:
    return _is_instance(candidate, "tensorflow", "Module")


def is_model(candidate: Any) -> bool:
    """Whether it is a Keras layer or model, or a `tf.Module` that can be called."""
    return (_is_module(candidate) or is_keras_layer(candidate)) and callable(candidate)


def is_tf_function(candidate: Any) -> bool:
    # The class is asked, because the object may be any of the user's, with a `__getattr__` that raises.
    return hasattr(type(candidate), "get_concrete_function")


def is_tensorflow_network(candidate: Any) -> bool:
    return is_model(candidate) or is_tf_function(candidate)


def require_tensorflow_backend() -> None:
    """Call this before running Keras inside TensorFlow."""
    import keras

    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise ValueError(
            f'Keras is running on the backend "{backend}", and this needs "tensorflow". Set that as "backend" in '
            "~/.keras/keras.json, or in the environment variable KERAS_BACKEND, and restart the kernel."
        )


def declared_inputs(net: Any) -> Any:
    """The symbolic inputs of a Keras model that has them, nested as it takes them."""
    if _is_instance(net, "keras", "Function"):
        return net.input
    if _is_instance(net, "keras", "Sequential") and hasattr(net, "inputs"):
        return net.inputs[0]
    return None


def keras_layers(net: Any) -> list[Any]:
    """Every layer in a Keras model or a `tf.Module`, or in the models that a bare `tf.function` names."""
    if is_keras_layer(net):
        return _layer_and_all_inside(net)
    held = _layers_of_module(net) if _is_module(net) else []
    function = getattr(net, "python_function", None)
    if inspect.isfunction(function):
        named = inspect.getclosurevars(function)
        held += filter(is_model, (*named.nonlocals.values(), *named.globals.values()))
    return [found for part in held for found in keras_layers(part)]


def trainable_weights(net: Any) -> list[Any]:
    weights = getattr(net, "trainable_weights", None)
    if weights is not None:
        return list(weights)
    if not hasattr(net, "trainable_variables"):
        raise TypeError("A bare tf.function doesn't list its weights. Make it the __call__ of a tf.Module.")
    # tf.Module doesn't look inside Keras 3 layers.
    inside = [each for layer in _layers_of_module(net) for each in layer.trainable_weights]
    return _distinct([*net.trainable_variables, *inside])


def named_weights(net: Any) -> list[tuple[str, Any]]:
    """Empty for a bare `tf.function`, whose variables only a trace can find."""
    if is_keras_layer(net):
        named = [(each.path, each) for each in _own_weights(net)]
        # Keras doesn't list a plain `tf.Variable` that a layer holds, but the layer's output may depend on it.
        named += [(name, each) for name, each in vars(net).items() if _is_instance(each, "tensorflow", "Variable")]
        named += [pair for layer in _sublayers(net) for pair in named_weights(layer)]
    elif _is_module(net):
        named = [(each.name, each) for each in net.variables]
        named += [pair for layer in _layers_of_module(net) for pair in named_weights(layer)]
    else:
        return []
    return list({id(each): (name, each) for name, each in named}.values())


def _own_weights(layer: Any) -> list[Any]:
    """`layer.weights` has those of the layers inside too, and a model's moves a weight to the end when it is frozen."""
    try:
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    except AttributeError:
        weights = set(map(id, layer.weights))
        return _held_by(layer, lambda each: id(each) in weights)


def _sublayers(layer: Any) -> list[Any]:
    try:
        return list(layer._flatten_layers(include_self=False, recursive=False))
    except (AttributeError, TypeError):
        held = _held_by(layer, is_keras_layer)
    if _is_instance(layer, "keras", "Sequential"):
        # It also holds a functional model of the same layers, which isn't one of its parts.
        return [each for each in held if each in layer.layers or not _is_instance(each, "keras", "Function")]
    return held


def _layer_and_all_inside(layer: Any) -> list[Any]:
    """Each layer comes before those inside it. Checkpoints know a layer by its place here, so the order must stay."""
    found = {id(layer): layer}
    waiting = _sublayers(layer)[::-1]
    while waiting:
        each = waiting.pop()
        if id(each) not in found:
            found[id(each)] = each
            waiting += _sublayers(each)
    return list(found.values())


def _layers_of_module(module: Any) -> list[Any]:
    try:
        return list(module._flatten(predicate=is_keras_layer))
    except (AttributeError, TypeError):
        flatten = sys.modules["tensorflow"].nest.flatten
        values = [vars(each)[name] for each in (module, *module.submodules) for name in sorted(vars(each))]
        return _distinct([each for each in flatten(values) if is_keras_layer(each)])


def _held_by(layer: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """Keras makes its own lists before it sets any other attribute, so this has their order."""
    return _distinct([each for each in leaves_of(vars(layer)) if is_wanted(each)])


def _distinct(objects: list[Any]) -> list[Any]:
    return list({id(each): each for each in objects}.values())
