"""The engine for Keras models, `tf.Module`s and `tf.function`s. Importing this module doesn't import TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from nbrollout.core.spaces import FlatSpace
from nbrollout.core.task import WorkerStats
from nbrollout.engines import signatures
from nbrollout.engines.base import Architecture, CompiledGraph, Differentiator, Engine, NetworkUse
from nbrollout.engines.litert.graph import LITERT, LiteGraph
from nbrollout.engines.tensorflow import default_critic, networks
from nbrollout.engines.tensorflow.runtime import TENSORFLOW
from nbrollout.engines.tensorflow.watched import WatchedFingerprint
from nbrollout.platform import interrupts


class TensorFlowEngine(Engine):
    """Traces a network, and converts it to LiteRT unless the user asked for TensorFlow.

    Stop waits until that is done: an interrupt inside a trace can be lost in one of TensorFlow's finalisers, or leave
    one of its imports half done.
    """

    subject = "A TensorFlow network"
    runtimes = LITERT, TENSORFLOW
    graph_types: ClassVar[Mapping[str, type[CompiledGraph]]] = {"litert": LiteGraph}

    def accepts(self, net: Any) -> bool:
        return networks.is_tensorflow_network(net)

    def trainable_weights(self, net: Any) -> list[Any]:
        return networks.trainable_weights(net)

    def named_weights(self, net: Any) -> list[tuple[str, Any]]:
        return networks.named_weights(net)

    def structure(self, net: Any, earlier: Any) -> WatchedFingerprint:
        return earlier.refreshed(net) if isinstance(earlier, WatchedFingerprint) else WatchedFingerprint(net)

    def compile(self, net: Any, use: NetworkUse, prepared: Any) -> Architecture:
        if networks.keras_layers(net):
            networks.require_tensorflow_backend()
        with interrupts.put_off():
            from nbrollout.engines.tensorflow import compiler

            return compiler.compile_network(net, use, prepared)

    def prepare(self, net: Any, name: str) -> object:
        if (signature := signatures.own_signature(net)) is None:
            return None
        with interrupts.put_off():
            from nbrollout.engines.tensorflow import compiler

            return compiler.convert_early(net, signature, name)

    def is_built(self, net: Any) -> bool:
        return bool(getattr(net, "built", True))

    def layers(self, net: Any) -> list[Any]:
        if not networks.is_model(net):
            return []
        return networks.keras_layers(net) if networks.is_keras_layer(net) else [net, *networks.keras_layers(net)]

    def is_variable(self, candidate: Any) -> bool:
        # Keras's variables and those of a distribution strategy have no public base class in common.
        return hasattr(candidate, "assign") and hasattr(candidate, "numpy")

    def read(self, variable: Any) -> np.ndarray:
        return np.array(variable.numpy())

    def write(self, variable: Any, value: np.ndarray) -> None:
        variable.assign(value.astype(getattr(variable.dtype, "name", variable.dtype)))

    def differentiator(self, net: Any) -> Differentiator:
        from nbrollout.engines.tensorflow.losses import DIFFERENTIATOR

        return DIFFERENTIATOR

    def is_function(self, net: Any) -> bool:
        return networks.is_tf_function(net)

    def on_arrays(self, function: Any, space: FlatSpace, stats: WorkerStats, *, batched: bool) -> Callable[[Any], Any]:
        from nbrollout.engines.tensorflow.functions import with_fixed_signature

        return with_fixed_signature(function, space, stats, batched=batched)

    def default_critic_arguments(self, net: Any) -> dict[str, Any] | None:
        return default_critic.arguments_of(net)

    def rebuild_default_critic(
        self, arguments: dict[str, Any], weights: Sequence[np.ndarray], space: FlatSpace, state: Any
    ) -> Any:
        return default_critic.rebuild(arguments, weights, space, state)
