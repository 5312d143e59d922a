"""Runs a head's networks in the process that holds the head, usually the notebook, for calling and saving it."""

import weakref
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace
from nbrollout.engines.base import Architecture, Network, has_same_bits
from nbrollout.engines.loaded_graph import refuse_nan
from nbrollout.policy.acting.caller import PolicyCaller
from nbrollout.policy.architectures import ArchitectureCache
from nbrollout.policy.heads import config as head_config
from nbrollout.policy.heads.config import HeadConfig
from nbrollout.policy.heads.definition import HeadDefinition
from nbrollout.policy.normalization import is_quantity

# These are kept here and not on the heads, so that a head can still be copied or sent to a worker.
_local_heads: "weakref.WeakKeyDictionary[HeadDefinition, LocalHead]" = weakref.WeakKeyDictionary()


class _LocalNetwork(NamedTuple):
    """A network that is ready to run, and what it was loaded from."""

    run: Network
    architecture: Architecture
    weights: list[np.ndarray]
    """What its graph was loaded with."""
    net: Any
    """The user's network, if it runs without a graph."""


class LocalHead:
    """One head's compiled networks. They are checked against the head at every use, so they are never out of date."""

    def __init__(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
        self.caller = PolicyCaller(FlatSpace(observation_space), FlatSpace(action_space))
        self._caches = {is_critic: ArchitectureCache(is_critic=is_critic, choice="auto") for is_critic in (False, True)}
        self._loaded: dict[bool, _LocalNetwork] = {}
        """Like `_caches`, this is by whether the network is the critic."""
        self._has_counts = any(is_quantity(e) and e.dtype.kind != "f" for e in self.caller.observations.leaves)

    @classmethod
    def of(cls, head: HeadDefinition) -> "LocalHead":
        observation_space, action_space = head_config.spaces_of(head)
        local = _local_heads.get(head)
        if (
            local is None
            or local.caller.observations.space is not observation_space
            or local.caller.actions.space is not action_space
        ):
            local = _local_heads[head] = cls(observation_space, action_space)
        return local

    def architecture(self, head: HeadDefinition, *, is_critic: bool = False) -> Architecture:
        net = head.critic if is_critic else head.net
        state = head_config.initial_state(head.state)
        return self._caches[is_critic].get(net, self.caller.observations, state, head.mask, head.normalize)

    def actor(self, head: HeadDefinition) -> tuple[HeadConfig, Network]:
        """The head's settings and its network, as they are now."""
        # A part that the critic uses as an index mustn't be scaled for the actor either, and only compiling the critic
        # tells. That takes time, and floats are rarely indices, so for them it is done only for a new normaliser.
        asks_critic = head.normalize is not None and (self._has_counts or not head.normalize._knows_indices)
        architecture = self.architecture(head)
        if asks_critic and head.critic is not None and head.critic is not head.net:
            self.architecture(head, is_critic=True)
        config = head_config.configure(head, architecture, self.caller.observations, self.caller.actions)
        return config, self._loaded_network(head.net, architecture, is_critic=False)

    def network(self, head: HeadDefinition, *, is_critic: bool) -> Network:
        net = head.critic if is_critic else head.net
        return self._loaded_network(net, self.architecture(head, is_critic=is_critic), is_critic=is_critic)

    def _loaded_network(self, net: Any, architecture: Architecture, *, is_critic: bool) -> Network:
        known = self._loaded.get(is_critic)
        if known is not None and known.architecture is not architecture:
            known = None
        if architecture.graph is None:
            assert architecture.loader is not None
            if known is None or known.net is not net:
                known = _LocalNetwork(architecture.loader.load(net), architecture, [], net)
        else:
            weights = list(architecture.read_weights(net))
            if known is None or not all(map(has_same_bits, known.weights, weights)):
                refuse_nan(weights)
                known = _LocalNetwork(architecture.graph.load(weights), architecture, weights, None)
        self._loaded[is_critic] = known
        return known.run
