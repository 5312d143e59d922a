"""TensorFlow as the runtime of a network that LiteRT can't run, or isn't asked to."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from nbrollout.engines.base import Network, Runtime

if TYPE_CHECKING:
    from nbrollout.engines.signatures import Signature

TENSORFLOW = Runtime("tensorflow", "TensorFlow", runs_graphs=False, needs_tensorflow=True)


@dataclass(frozen=True)
class TracingLoader:
    """The `ModelLoader` that traces a network once, with the signature that the notebook found for it."""

    runtime: ClassVar[Runtime] = TENSORFLOW
    signature: "Signature"

    def load(self, net: Any) -> Network:
        from nbrollout.engines.tensorflow import tracing

        return tracing.trace(net, self.signature, "The network").run
