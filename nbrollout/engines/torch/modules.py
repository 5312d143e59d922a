"""Looks inside a `torch.nn.Module`, and runs it without leaving a trace. Importing this doesn't import PyTorch."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbrollout.engines.tensorflow.networks import is_keras_layer


def is_module(candidate: Any) -> bool:
    # Whoever has a module has imported PyTorch. Otherwise the empty tuple makes `isinstance` false.
    return isinstance(candidate, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_tensor(candidate: Any) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("torch"), "Tensor", ()))


def uncompiled(net: Any) -> Any:
    """The module inside a result of `torch.compile`, which would compile again for every trial."""
    return vars(net)["_modules"].get("_orig_mod", net)


def refuse_unusable(net: Any) -> None:
    torch = sys.modules["torch"]
    if isinstance(net, torch.jit.ScriptModule):
        raise TypeError("TorchScript hides what a module does. Pass the module as it was before torch.jit.")
    if type(net).forward is torch.nn.Module.forward and "forward" not in vars(net):
        parts = ", ".join(name for name, _ in net.named_children())
        raise TypeError(
            f"{type(net).__name__} has no forward. Write one that returns the logits or the mean; or pass its parts "
            f"({parts}), as in nbr.Categorical(agent.actor, critic=agent.critic)."
        )


def named_tensors(net: Any) -> list[tuple[str, Any]]:
    """Every parameter and then every buffer. One that several layers share comes once."""
    return [*net.named_parameters(), *net.named_buffers()]


def trainable_parameters(net: Any) -> list[Any]:
    if is_keras_layer(net):
        return [each.value for each in net.trainable_weights]
    return [each for each in net.parameters() if each.requires_grad]


def is_built(net: Any) -> bool:
    """False while a lazy layer waits for its first input."""
    if is_keras_layer(net):
        return bool(net.built)
    return not any(sys.modules["torch"].nn.parameter.is_lazy(each) for _, each in named_tensors(net))


def device_of(net: Any) -> Any:
    return next(net.parameters(), sys.modules["torch"].empty(0)).device


def array_of(tensor: Any) -> np.ndarray:
    """A copy of a tensor's numbers. NumPy has no bfloat16, so that is widened."""
    if tensor.dtype is sys.modules["torch"].bfloat16:
        tensor = tensor.float()
    return tensor.numpy(force=True).copy()


@contextlib.contextmanager
def at_inference(net: Any) -> Iterator[None]:
    """Puts the module in `eval` mode for a block, and then gives each of its layers its own mode back."""
    modes = [(layer, layer.training) for layer in net.modules()]
    try:
        net.eval()
        for layer, was_training in modes:
            # cuDNN gives no gradients in `eval` mode, and without dropout the mode changes nothing else.
            if isinstance(layer, sys.modules["torch"].nn.RNNBase) and not layer.dropout:
                layer.training = was_training
        yield
    finally:
        net.train(modes[0][1])  # A layer may do more in `train` than set its flag.
        for layer, was_training in modes:
            vars(layer)["training"] = was_training
