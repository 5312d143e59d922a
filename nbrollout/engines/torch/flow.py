"""Follows the tensors of one call of a module, to tell what its outputs mean and which inputs it needs unscaled."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from nbrollout.core.spaces import Leaf, leaves_of
from nbrollout.engines.base import NetworkOutput
from nbrollout.engines.matching import paths_of
from nbrollout.engines.torch import modules
from nbrollout.engines.torch.calling import ModuleCall


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASSES_ON = _names("view reshape flatten squeeze unsqueeze contiguous clone detach to float double expand expand_as")
_ELEMENTWISE = _names("mul add sub rsub div truediv clamp clip maximum minimum where masked_fill pow getitem cat")
_TAKES_PARTS = _names("getitem split chunk unbind narrow select index_select tensor_split")
_MATCHES = _names("eq ne bool to type isin logical_not")
_MAKES_FEATURES = _names(
    "linear bilinear matmul mm bmm addmm einsum conv1d conv2d conv3d lstm gru rnn_tanh rnn_relu lstm_cell gru_cell "
    "rnn_tanh_cell rnn_relu_cell multi_head_attention_forward"
)
_BLENDS = _names("mean sqrt rsqrt exp tanh sigmoid softplus sin cos batch_norm layer_norm")
"""After one of these a float is no id or flag."""
_IGNORES_VALUES = _names("zeros_like ones_like full_like empty_like new_zeros new_ones new_full isnan isfinite isinf")
_LOOKS_UP = _names("embedding embedding_bag one_hot")


@dataclass(eq=False)
class _Operation:
    """The operation that last wrote a tensor."""

    name: str
    inputs: Sequence["_Operation"]
    tensor: torch.Tensor
    label: str = ""
    """The attribute that holds the layer or the parameter from which it comes."""

    @property
    def origin(self) -> "_Operation":
        return self.inputs[0].origin if self.name in _PASSES_ON and self.inputs else self

    def nearby(self, depth: int = 5) -> Iterator["_Operation"]:
        """This step, and those from which only simple arithmetic leads to it."""
        origin = self.origin
        yield origin
        for each in origin.inputs if depth and origin.name in _ELEMENTWISE else ():
            yield from each.nearby(depth - 1)


class Flow(TorchFunctionMode):
    """The steps of one call of a module."""

    def __init__(self, net: Any, call: ModuleCall, samples: Sequence[np.ndarray]) -> None:
        super().__init__()
        self._steps: list[_Operation] = []
        self._latest = {id(each): _Operation("", (), each, name) for name, each in net.named_parameters(recurse=False)}
        tensors = call.tensors(samples, modules.device_of(net))
        self._inputs = [self._step_of(each) for each in tensors]
        self._typed: set[int] = set()
        """The ids of the tensors whose type `forward` has asked for."""
        with contextlib.ExitStack() as stack:
            for name, layer in _outermost_last(modules.uncompiled(net)):
                stack.callback(layer.register_forward_hook(self._labeller(name)).remove)
            with self:
                forward = call.bound(net, tensors)
            self._typed.clear()
            with torch.no_grad(), modules.at_inference(net), self:
                result = forward()
        self._paths = paths_of(result)
        self._outputs = [self._step_of(each) for each in leaves_of(result)]
        self._labels = list(getattr(result, "_fields", None) or _keras_names(net, self._paths))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [self._step_of(each) for each in leaves_of([args, kwargs]) if modules.is_tensor(each)]
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        if name == "is_floating_point" or func == torch.Tensor.dtype.__get__:
            self._typed.add(id(args[0]))
        for tensor in filter(modules.is_tensor, leaves_of(args[0] if name == "setitem" else result)):
            step = _Operation(name, inputs, tensor)
            self._steps.append(step)
            self._latest[id(tensor)] = step
        return result

    def _step_of(self, tensor: torch.Tensor) -> _Operation:
        return self._latest.setdefault(id(tensor), _Operation("", (), tensor))

    def _labeller(self, name: str) -> Callable[..., None]:
        def label(layer: Any, arguments: Any, result: Any) -> None:
            if modules.is_tensor(result):
                self._step_of(result).origin.label = name

        return label

    def typed_inputs(self) -> list[int]:
        """The feeds whose type `forward` asks for, as in `x / 255 if x.dtype == torch.uint8 else x`."""
        return [at for at, each in enumerate(self._inputs) if id(each.tensor) in self._typed]

    def outputs(self, samples: Sequence[np.ndarray]) -> list[NetworkOutput]:
        """Describes each output. `samples` are what the module gave for some observations."""
        found = []
        for at, (step, sample) in enumerate(zip(self._outputs, samples)):
            origin = step.origin
            is_squashed = any(each.name in ("sigmoid", "hardsigmoid") for each in step.nearby())
            is_a_share = not np.any((sample < 0) | (sample > 1))
            positive = [each.name for each in step.nearby() if each.name in ("softplus", "exp", "sigmoid")]
            output = NetworkOutput(
                sample.shape[1:],
                self._labels[at] if len(self._labels) == len(samples) else _label(step),
                is_probability=_is_softmax(step),
                is_bounded=any(each.name == "softmax" for each in step.nearby()) or (is_squashed and is_a_share),
                last_operation=origin.name.capitalize(),
                made_positive_by=positive[0].capitalize() if positive and not np.any(sample < 0) else "",
                sample=sample,
                path=self._paths[at],
            )
            found.append(output)
        return found

    def exact_inputs(self, leaves: Mapping[int, Leaf]) -> tuple[list[int], list[int]]:
        """Those of these feeds that are looked up or compared; and those of them that hold quantities too."""
        exact = []
        mixed = []
        for at, leaf in leaves.items():
            box = leaf.space
            may_be_flags = bool((box.low >= 0).all() and (box.high <= 1).all())
            uses = self._uses(self._inputs[at], is_float=leaf.dtype.kind == "f", may_be_flags=may_be_flags)
            # This is a mask that is applied by arithmetic, as in `logits + log(legal)`.
            is_mask = may_be_flags and bool(leaf.path) and "output" in uses
            if is_mask or uses & {"exact", "exact in part"}:
                exact.append(at)
            is_small = (box.low >= -1).all() and (box.high <= 1).all()
            if uses - {"output"} == {"exact in part", "features"} and math.prod(leaf.shape) > 1 and not is_small:
                mixed.append(at)
        return exact, mixed

    def _uses(self, start: _Operation, *, is_float: bool, may_be_flags: bool) -> set[str]:
        uses = set()
        is_part = {start: False}
        """The steps that the input's values reach, and for each whether only a slice of them does."""
        for step in self._steps:
            reached = [is_part[each] for each in step.inputs if each in is_part]
            if not reached or step.name in _IGNORES_VALUES:
                continue
            # A float's threshold, as in a leaky ReLU, serves as well for the scaled value, unless the float is a flag.
            minds_order = may_be_flags or not is_float
            is_test = step.tensor.dtype is torch.bool and (minds_order or step.name in _MATCHES)
            is_cast = step.tensor.dtype is not torch.bool and not step.tensor.is_floating_point()
            is_division = minds_order and step.name in ("floordiv", "floor_divide", "mod", "remainder")
            if is_test or is_cast or is_division or step.name in _LOOKS_UP:
                uses.add("exact in part" if all(reached) else "exact")
            elif step.name in _MAKES_FEATURES or (is_float and step.name in _BLENDS):
                uses.add("features")
            elif step.tensor.is_floating_point():
                is_part[step] = all(reached) or step.name in _TAKES_PARTS
        return uses | {"output" for each in self._outputs if each in is_part}


def _outermost_last(net: Any) -> list[tuple[str, Any]]:
    """The layers that are attributes of the module or of its parts. An outer one returns later, so its name stays."""
    named = [(name.rpartition(".")[2], layer) for name, layer in net.named_modules()]
    return [(name, layer) for name, layer in named if name and not name.isdigit()]


def _keras_names(net: Any, paths: Sequence[Any]) -> list[str]:
    by_path = dict(zip(sorted(paths), getattr(net, "output_names", None) or ()))
    return [by_path[path] for path in paths if path in by_path]


def _label(step: _Operation) -> str:
    origin = step.origin
    if not origin.label and origin.name in ("clamp", "clip", "tanh") and origin.inputs:
        return _label(origin.inputs[0])
    return origin.label


def _is_softmax(step: _Operation) -> bool:
    origin = step.origin
    if origin.name == "cat":
        return all(map(_is_softmax, origin.inputs))
    return origin.name == "softmax" or (origin.name == "exp" and origin.inputs[0].origin.name == "log_softmax")
