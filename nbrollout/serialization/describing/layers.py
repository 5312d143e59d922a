"""Lists what makes a Keras or PyTorch layer the network that it is. It imports neither library."""

import sys
from typing import Any

import numpy as np

from nbrollout.serialization.introspection import instance_variables

# These attributes are left out, because they can differ between two copies of the same network.
_BOOKKEEPING = frozenset(
    {"name", "output_names", "built", "build", "call", "quantize", "call_signature_parameters", "supports_jit"}
    # These decide only the starting weights, or what dropout drops.
    | {"seed", "seed_generator"}
    # This is PyTorch's mode, which a Keras layer has on that backend.
    | {"training"}
    # `compile` and `fit` set these, and no learner reads them.
    | {"compiled", "optimizer", "loss", "history", "jit_compile", "run_eagerly", "steps_per_execution"}
    | {"stop_training", "stop_evaluating", "stop_predicting", "train_function", "test_function", "predict_function"}
)


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether `value` is a `module.name`. It imports nothing: a library that isn't loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_keras_object(value: object) -> bool:
    return is_instance(value, "keras", "Operation") or is_instance(value, "keras", "Initializer")


def is_torch_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module") and not is_keras_object(value)


def is_library_object(value: object) -> bool:
    """Whether most of its attributes are a library's, which `attributes_of` sorts out."""
    return is_keras_object(value) or is_torch_module(value)


def is_variable(value: object) -> bool:
    kinds = ("keras", "Variable"), ("tensorflow", "Variable"), ("torch.nn", "Parameter")
    return any(is_instance(value, *kind) for kind in kinds)


def trainable_flag(weight: Any) -> str:
    """The name of the attribute that says whether a variable is trained."""
    return "requires_grad" if is_instance(weight, "torch", "Tensor") else "trainable"


def attributes_of(layer: Any) -> dict[str, Any]:
    """The attributes of a layer, an operation or an initializer, with its inner layers, weights and graph."""
    if is_torch_module(layer):
        return _attributes_of_module(layer)
    found = {name: value for name, value in instance_variables(layer).items() if name not in _BOOKKEEPING}
    if is_instance(layer, "keras", "Initializer"):  # An array here is a starting weight.
        return {name: value for name, value in found.items() if isinstance(value, int | float | str)}
    if is_instance(layer, "keras", "Layer"):
        found["trainable"] = layer.trainable
        found["dtype"] = layer.dtype_policy.name
        found["layers"] = list(layer._flatten_layers(include_self=False, recursive=False))
        found["own weights"] = [*layer._trainable_variables, *layer._non_trainable_variables]
    if hasattr(layer, "_nodes_by_depth"):
        found["graph"] = _graph_of(layer)
    elif is_instance(layer, "keras", "Sequential"):
        found["layers"] = layer.layers  # It also holds a functional model of the same layers.
    return found


def _attributes_of_module(module: Any) -> dict[str, Any]:
    found = {name: value for name, value in instance_variables(module).items() if name != "training"}
    found |= dict(module.named_children())
    found["own weights"] = list(module.parameters(recurse=False))
    found["buffers"] = dict(module.named_buffers(recurse=False))
    return found


def frozen_weights(layer: Any) -> list[np.ndarray | None]:
    """The weights of a frozen layer of Keras's own, such as a pretrained one.

    A weight that still has its random first value is given as None. Such a weight differs in each kernel, so describing
    it would make two runs of the same cell look like different experiments.
    """
    initializers = [each for each in instance_variables(layer).values() if is_instance(each, "keras", "Initializer")]
    if not is_instance(layer, "keras", "Layer") or layer.trainable or not initializers:
        return []
    # An initializer with a whole number as its seed gives the same values at every call.
    random = [each for each in initializers if isinstance(getattr(each, "seed", None), int)]
    values = [weight.numpy() for weight in (*layer._trainable_variables, *layer._non_trainable_variables)]
    return [None if any(_has_drawn(each, value) for each in random) else value for value in values]


def _has_drawn(initializer: Any, value: np.ndarray) -> bool:
    """Whether `value` is exactly what this initializer gives for its shape."""
    try:
        return bool(np.array_equal(initializer(value.shape, value.dtype.name), value))
    except ValueError:  # The initializer belongs to another weight, and can't fill this shape.
        return False


def _graph_of(model: Any) -> list[dict[str, Any]]:
    """Each call in a functional model, with its constant arguments and where its tensors come from."""
    import keras

    nodes = [node for depth in sorted(model._nodes_by_depth, reverse=True) for node in model._nodes_by_depth[depth]]
    names = {
        id(tensor): f"output {at} of step {step}"
        for step, node in enumerate(nodes)
        for at, tensor in enumerate(node.outputs)
    }

    def named(nest: object) -> list[object]:
        return [names.get(id(each), each) for each in keras.tree.flatten(nest)]

    steps = [
        {"operation": node.operation, "arguments": named([node.arguments.args, node.arguments.kwargs])}
        for node in nodes
    ]
    return [*steps, {"outputs": named(model.outputs)}]
