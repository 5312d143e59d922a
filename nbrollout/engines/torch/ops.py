"""The `TensorOps` of PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nbrollout.engines.tensorflow.networks import is_keras_variable


class TorchOps:
    """Most are PyTorch's own functions under the names that heads use. What they make is on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def tensor(self, value: Any, dtype: str = "float32") -> Any:
        if dtype == "float64" and self._device.type == "mps":  # Apple's GPUs have no float64.
            dtype = "float32"
        if is_keras_variable(value):  # On the torch backend, it holds a parameter.
            value = value.value
        if not isinstance(value, torch.Tensor):
            # This copies it, since PyTorch takes no array that is read-only or runs backwards.
            value = torch.from_numpy(np.array(value, dtype, order="C"))
        return value.to(self._device, getattr(torch, dtype))

    def rows_of(self, value: Any, shape: Sequence[int], name: str, dtype: str) -> tuple[Any, list[Any]]:
        tensor = self.tensor(value, dtype)
        lead = tensor.ndim - len(shape)
        if lead < 0 or tensor.shape[lead:] != tuple(shape):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but must end in {tuple(shape)}, as one from the pool does."
            )
        return tensor.reshape(-1, *shape), list(tensor.shape[:lead])

    def check_same_rows(self, name: str, sizes: Sequence[Any], expected: Sequence[Any]) -> None:
        if list(sizes) != list(expected):
            raise ValueError(
                f"The leading axes of {name} are {tuple(sizes)}, but the observations' are {tuple(expected)}."
            )

    def maximum(self, x: Any, y: Any) -> Any:
        return torch.maximum(x, self._like(y, x))

    def clip(self, x: Any, low: Any, high: Any) -> Any:
        return torch.clamp(x, self._like(low, x), self._like(high, x))

    def _like(self, value: Any, other: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(value, dtype=other.dtype, device=self._device)

    def log_softmax(self, x: Any) -> Any:
        return torch.log_softmax(x, -1)

    def one_hot(self, indices: Any, count: int) -> Any:
        return torch.nn.functional.one_hot(indices, count).float()

    reshape = staticmethod(torch.reshape)
    concat = staticmethod(torch.cat)
    where = staticmethod(torch.where)
    equal = staticmethod(torch.eq)
    exp = staticmethod(torch.exp)
    log = staticmethod(torch.log)
    abs = staticmethod(torch.abs)
    square = staticmethod(torch.square)
    tanh = staticmethod(torch.tanh)
    atanh = staticmethod(torch.atanh)
    softplus = staticmethod(torch.nn.functional.softplus)
    sum = staticmethod(torch.sum)
    any = staticmethod(torch.any)
    all = staticmethod(torch.all)
    argmax = staticmethod(torch.argmax)
    zeros_like = staticmethod(torch.zeros_like)
