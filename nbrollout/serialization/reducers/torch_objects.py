"""Lets a tensor from a GPU reach a worker that has none."""

import sys
from typing import Any

from nbrollout.serialization.context import DumpContext, Reduction
from nbrollout.serialization.reducers import stdlib


def reduce_tensor(context: DumpContext, tensor: Any) -> Reduction:
    if tensor.device.type in ("cpu", "meta"):
        return stdlib.reduce_instance(context, tensor)
    is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
    return on_device_if_there, (tensor.detach().cpu(), tensor.device.type, tensor.requires_grad, is_parameter)


def on_device_if_there(values: Any, device: str, requires_grad: bool, is_parameter: bool) -> Any:
    torch = sys.modules["torch"]
    if torch.get_device_module(device).is_available():
        values = values.to(device)
    return torch.nn.Parameter(values, requires_grad) if is_parameter else values.requires_grad_(requires_grad)
