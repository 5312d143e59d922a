"""Keeps one network's `Architecture` in the notebook, and has it compiled again when more than its weights change."""

import dataclasses
import weakref
from typing import Any

import numpy as np

from nbrollout.policy.engines.base import Architecture, NetworkUse
from nbrollout.policy.engines.registry import engine_for
from nbrollout.policy.masks import observed_leaves
from nbrollout.spaces import FlatSpace, leaves_of

_failing_inputs: "weakref.WeakKeyDictionary[Any, list[np.ndarray]]" = weakref.WeakKeyDictionary()
"""Real inputs on which a pool saw LiteRT get a network wrong. Calling or saving that network then tests them too."""


class ArchitectureCache:
    """Holds the latest architecture of whichever network has one role in a head: the actor's, or the critic's."""

    def __init__(self, *, is_critic: bool, choice: str) -> None:
        self.name = "The critic" if is_critic else "The network"
        self.choice, self._is_critic = choice, is_critic
        self._latest: tuple[Any, Architecture] | None = None
        self._prepared: Any = None
        self._tested: list[np.ndarray] | None = None
        self._net: Any = None
        self._engine: Any = None
        self._structure: Any = None

    def prepare(self, net: Any) -> None:
        """Starts on the compilation before the spaces are known, while the workers are still starting."""
        self._prepared = engine_for(net).prepare(net, self.name, self.choice)

    def get(self, net: Any, observations: FlatSpace, state: Any, mask: str | None) -> Architecture:
        is_known = net is not None and self._net is not None and self._net() is net
        engine = self._engine if is_known else engine_for(net, "critic" if self._is_critic else "net")
        shapes = None if state is None else [part.shape for part in leaves_of(state)]
        mask_leaves = () if mask is None else observed_leaves(mask, observations)
        self._structure = engine.structure(net, self._structure)
        if self._latest is None or self._latest[0] != (self._structure, shapes, mask_leaves):
            prepared, self._prepared = self._prepared, None
            use = NetworkUse(self.name, self.choice, observations, state, self._is_critic, mask_leaves)
            architecture = engine.compile(net, use, prepared)
            # The structure is read again, because a Keras model builds itself when it is first called.
            self._structure = engine.structure(net, self._structure)
            self._latest, self._tested = ((self._structure, shapes, mask_leaves), architecture), None
        if not is_known:
            self._net, self._engine = weakref.ref(net), engine
        if self._latest[1].traced and (inputs := _failing_inputs.get(net)) is not None and inputs is not self._tested:
            self._tested = inputs
            self.check_on(inputs)
        return self._latest[1]

    def check_on(self, inputs: list[np.ndarray]) -> Architecture | None:
        """If the graph gets these inputs wrong, gives the architecture that replaces it, which runs in TensorFlow."""
        if self._latest is None or not (fault := self._latest[1].find_fault(inputs)):
            return None
        key, old = self._latest
        if (net := self._net()) is not None:
            self._tested = _failing_inputs[net] = inputs
        fault = f"on an observation of the latest batch, {fault}, so don't trust that batch or those before it"
        new = dataclasses.replace(old, engine="tensorflow", graph=None, litert_fault=fault, find_fault=lambda _: None)
        self._latest = key, new
        return new
