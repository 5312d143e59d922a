"""The notebook's `Engine` for Keras models, `tf.Module`s and `tf.function`s. It imports TensorFlow only to compile."""

from typing import Any

from nbrollout import serialization
from nbrollout.platform import interrupts
from nbrollout.policy.engines.base import Architecture, NetworkUse
from nbrollout.policy.engines.tensorflow import networks, signatures


class TensorFlowEngine:
    """Traces a network, and converts it to LiteRT unless the user asked for TensorFlow.

    Stop waits until that is done: an interrupt inside a trace can be lost in one of TensorFlow's finalisers, or leave
    one of its imports half done.
    """

    is_differentiable = True
    worker_imports: tuple[str, ...] = ("ai_edge_litert.interpreter",)
    trainable_weights = staticmethod(networks.trainable_weights)
    named_weights = staticmethod(networks.named_weights)

    def accepts(self, net: Any) -> bool:
        return networks.is_model(net) or hasattr(net, "get_concrete_function")

    def check_choice(self, choice: str) -> None:
        """Every choice can run such a network."""

    def structure(self, net: Any, earlier: Any) -> Any:
        is_watched = isinstance(earlier, serialization.WatchedFingerprint)
        return earlier.refreshed(net) if is_watched else serialization.WatchedFingerprint(net)

    def prepare(self, net: Any, name: str, choice: str) -> Any:
        if choice == "tensorflow" or (signature := signatures.own_signature(net)) is None:
            return None
        with interrupts.put_off():
            from nbrollout.policy.engines.tensorflow import compiler

            return compiler.convert_early(net, signature, name)

    def compile(self, net: Any, use: NetworkUse, prepared: Any) -> Architecture:
        if networks.keras_layers(net):
            networks.require_tensorflow_backend()
        with interrupts.put_off():
            from nbrollout.policy.engines.tensorflow import compiler

            return compiler.compile_network(net, use, prepared)
