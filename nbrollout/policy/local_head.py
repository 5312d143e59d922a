"""Runs a head's networks in the process that holds the head, usually the notebook, for calling and saving it."""

import operator
import weakref
from typing import Any

import numpy as np

from nbrollout.errors import WarnOnce
from nbrollout.policy import head_config
from nbrollout.policy.architectures import ArchitectureCache
from nbrollout.policy.caller import PolicyCaller
from nbrollout.policy.engines.base import Architecture, Network, has_same_bits
from nbrollout.policy.engines.loaded_graph import refuse_nan
from nbrollout.policy.head_config import HeadConfig
from nbrollout.spaces import FlatSpace

# These are kept here and not on the heads, so that a head can still be copied or sent to a worker.
_local_heads: "weakref.WeakKeyDictionary[Any, LocalHead]" = weakref.WeakKeyDictionary()


class LocalHead:
    """One head's compiled networks. They are checked against the head at every use, so they are never out of date."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        self.caller = PolicyCaller(FlatSpace(observation_space), FlatSpace(action_space))
        self._caches = {is_critic: ArchitectureCache(is_critic=is_critic, choice="auto") for is_critic in (False, True)}
        self._loaded: tuple[Architecture, list[np.ndarray], Network] | None = None
        self._warn_once = WarnOnce()

    @classmethod
    def of(cls, head: Any) -> "LocalHead":
        spaces, local = head_config.spaces_of(head), _local_heads.get(head)
        if local is None or not all(
            map(operator.is_, spaces, (local.caller.observations.space, local.caller.actions.space))
        ):
            local = _local_heads[head] = cls(*spaces)
        return local

    def architecture(self, head: Any, *, is_critic: bool = False) -> Architecture:
        net, state = head.critic if is_critic else head.net, head_config.initial_state(head.state)
        return self._caches[is_critic].get(net, self.caller.observations, state, head.mask)

    def actor(self, head: Any) -> tuple[HeadConfig, Network]:
        """The head's settings and its network, as they are now."""
        architecture = self.architecture(head)
        config, assumptions = head_config.configure(head, architecture, self.caller.observations, self.caller.actions)
        for text in filter(None, [architecture.assumption, *assumptions]):
            self._warn_once(text)
        if architecture.graph is None:
            return config, architecture.traced.run
        weights, loaded = list(architecture.read_weights(head.net)), self._loaded
        if loaded is None or loaded[0] is not architecture or not all(map(has_same_bits, loaded[1], weights)):
            refuse_nan(weights)
            loaded = self._loaded = architecture, weights, architecture.graph.load(weights)
        return config, loaded[2]
