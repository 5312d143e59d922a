"""The engine for `torch.nn.Module`s, and so for Keras models on the torch backend. This doesn't import PyTorch."""

import sys
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from nbrollout.engines.base import Architecture, CompiledGraph, Differentiator, Engine, NetworkUse
from nbrollout.engines.onnx.graph import ONNX, OnnxGraph
from nbrollout.engines.tensorflow import networks
from nbrollout.engines.torch import modules
from nbrollout.engines.torch.optimizers import TrainingState
from nbrollout.engines.torch.runtime import TORCH
from nbrollout.platform import interrupts


class TorchEngine(Engine):
    """Exports a module to ONNX, unless the user asked for PyTorch.

    Stop waits until that is done, because the export puts stand-ins in the place of the module's own weights.
    """

    subject = "A PyTorch network"
    runtimes = ONNX, TORCH
    graph_types: ClassVar[Mapping[str, type[CompiledGraph]]] = {"onnx": OnnxGraph}

    def accepts(self, net: Any) -> bool:
        return modules.is_module(net)

    def trainable_weights(self, net: Any) -> list[Any]:
        return modules.trainable_parameters(net) if self.is_built(net) else []

    def named_weights(self, net: Any) -> list[tuple[str, Any]]:
        # A Keras model's are in Keras's order, so that its file loads on either backend.
        return networks.named_weights(net) if networks.is_keras_layer(net) else modules.named_tensors(net)

    def structure(self, net: Any, earlier: Any) -> object:
        from nbrollout.engines.torch.structure import structure_of

        modules.refuse_unusable(net)
        # An architecture holds on to its module, so no other can have the same id.
        return (id(net), structure_of(net), [each.requires_grad for each in net.parameters()])

    def compile(self, net: Any, use: NetworkUse, prepared: None) -> Architecture:
        with interrupts.put_off():
            from nbrollout.engines.torch import compiler

            return compiler.compile_module(net, use)

    def is_built(self, net: Any) -> bool:
        return modules.is_built(net)

    def layers(self, net: Any) -> list[Any]:
        return networks.keras_layers(net) or list(net.modules())

    def is_variable(self, candidate: Any) -> bool:
        return modules.is_tensor(candidate) or isinstance(candidate, TrainingState)

    def read(self, variable: Any) -> np.ndarray:
        return variable.read() if isinstance(variable, TrainingState) else modules.array_of(variable)

    def write(self, variable: Any, value: np.ndarray) -> None:
        if isinstance(variable, TrainingState):
            variable.write(value)
        else:
            variable.detach().copy_(sys.modules["torch"].tensor(value))

    def differentiator(self, net: Any) -> Differentiator:
        from nbrollout.engines.torch.losses import TorchDifferentiator

        return TorchDifferentiator(net)
