"""Takes versions of one network, and works out what a worker needs to go from one to the next."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout import serialization
from nbrollout.core.spaces import FlatSpace
from nbrollout.engines.base import Architecture, has_same_bits
from nbrollout.engines.loaded_graph import WeightsUpdate
from nbrollout.engines.loaded_model import ModelUpdate
from nbrollout.errors import WarnOnce
from nbrollout.policy.architectures import ArchitectureCache
from nbrollout.policy.heads.base import Head


@dataclass(eq=False)
class NetworkVersion:
    """A network at one moment: the weights for its graph; or, if it has no graph, a snapshot of the model itself."""

    architecture: Architecture
    weights: tuple[np.ndarray, ...] = ()
    model: serialization.Snapshot | None = None
    joined: bytes | None = None
    """If the architecture has `read_joined`, this takes the place of `weights`."""

    def since(self, older: "NetworkVersion | None") -> WeightsUpdate | ModelUpdate | None:
        """What a worker that has `older` needs in order to have this version; None if that is nothing."""
        architecture = self.architecture
        if older is self:
            return None
        if self.model is not None:
            assert architecture.loader is not None
            known = older.model if older else None
            return ModelUpdate(self.model.since(known), architecture.loader, is_first=known is None)
        if older is None or older.architecture is not architecture:
            changed = self.joined or dict(enumerate(self.weights))
            return WeightsUpdate(architecture.graph, changed, architecture.shapes, architecture.trainable)
        changed = {at: new for at, (new, old) in enumerate(zip(self.weights, older.weights)) if new is not old}
        return WeightsUpdate(None, self.joined or changed, (), ())


class NetworkSender:
    """Follows the actor's network or the critic for one pool, and tells the user once if it isn't run as expected."""

    def __init__(self, *, is_critic: bool, choice: str) -> None:
        self.architectures = ArchitectureCache(is_critic=is_critic, choice=choice)
        self._choice = choice
        self._models = serialization.Sender("critic" if is_critic else "network")
        self._latest: NetworkVersion | None = None
        self._warn_once = WarnOnce()

    def snapshot(
        self, net: Any, head: Head, observations: FlatSpace, state: Any, *, for_candidates: bool = False
    ) -> NetworkVersion:
        """The network as it is now. If nothing has changed, this is the same object as last time.

        With `for_candidates`, it may have old values for the trainable weights, which the candidates replace.
        """
        architecture = self.architectures.get(net, observations, state, head.mask, head.normalize)
        self._report(architecture)
        latest = self._latest if self._latest and self._latest.architecture is architecture else None
        if for_candidates and latest and architecture.is_all_trainable:
            return latest
        if architecture.graph is None:
            model = self._models.snapshot(net)
            version = NetworkVersion(architecture, model=model)
            is_same = latest is not None and model.since(latest.model) is None
        elif architecture.read_joined is not None:
            version = NetworkVersion(architecture, joined=architecture.read_joined())
            is_same = latest is not None and version.joined == latest.joined
        else:
            weights = tuple(architecture.read_weights(net))
            if latest:  # An unchanged weight keeps its old array, so that `since` can compare by identity.
                weights = tuple(old if has_same_bits(old, new) else new for old, new in zip(latest.weights, weights))
            version = NetworkVersion(architecture, weights)
            is_same = latest is not None and all(new is old for new, old in zip(weights, latest.weights))
        self._latest = latest if latest and is_same else version
        return self._latest

    def check_on(self, inputs: list[np.ndarray]) -> bool:
        """Whether the graph gets these inputs right. If it doesn't, workers get the network itself from now on."""
        if replacement := self.architectures.check_on(inputs):
            self._report(replacement)
        return replacement is None

    def _report(self, architecture: Architecture) -> None:
        if architecture.graph_fault is None:
            return
        runtime = architecture.runtime
        if self._choice != "auto":
            raise ValueError(f'{architecture.graph_fault}. Use engine="auto" or engine="{runtime.name}".')
        self._warn_once(
            f"{architecture.graph_fault}. Workers will run it in {runtime.title}, which is slower; "
            f'engine="{runtime.name}" says so up front.'
        )
