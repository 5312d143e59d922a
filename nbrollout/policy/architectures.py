"""Keeps one network's `Architecture`, and has its engine compile it again when more than its weights change."""

import dataclasses
import weakref
from typing import Any, NamedTuple

import numpy as np

from nbrollout.core.spaces import FlatSpace, leaves_of
from nbrollout.engines.base import Architecture, Engine, NetworkUse
from nbrollout.engines.matching import Path
from nbrollout.engines.registry import choosable_runtimes, engine_for
from nbrollout.policy.acting.masks import observed_leaves
from nbrollout.policy.normalization import RunningNorm, is_quantity
from nbrollout.serialization.identity import IdentityMap

FOR_LOSSES = "for losses"
"""The `choice` of a cache whose networks are differentiated, and so need no graph."""

_failing_inputs: IdentityMap[list[np.ndarray]] = IdentityMap()
"""Real inputs on which a pool saw a network's graph go wrong. Calling or saving that network then tests them too."""


class _Compiled(NamedTuple):
    """An architecture, and what it was compiled for."""

    architecture: Architecture
    structure: object
    circumstances: object
    unscaled: frozenset[Path]
    """The parts of the observation that the network needs as they are."""


class ArchitectureCache:
    """Holds the latest architecture of whichever network has one role in a head: the actor's, or the critic's."""

    def __init__(self, *, is_critic: bool, choice: str) -> None:
        """`choice` is a pool's `engine=` argument, or `FOR_LOSSES`."""
        self._name = "The critic" if is_critic else "The network"
        self._is_critic = is_critic
        self._wants_graph = choice != FOR_LOSSES and (choice == "auto" or choosable_runtimes()[choice].runs_graphs)
        self._latest: _Compiled | None = None
        self._prepared: tuple[Engine, object] | None = None
        self._tested: list[np.ndarray] | None = None
        self._net: weakref.ref[Any] | None = None
        self._engine: Engine | None = None
        self._structure: object = None

    def prepare(self, net: Any) -> None:
        """Starts on the compilation before the spaces are known, while the workers are still starting."""
        if self._wants_graph:
            engine = engine_for(net)
            self._prepared = engine, engine.prepare(net, self._name)

    def get(
        self, net: Any, observations: FlatSpace, state: Any, mask: str | None, normalize: RunningNorm | None
    ) -> Architecture:
        """It also tells `normalize` which parts of the observation this network needs as they are."""
        engine = self._engine
        if engine is None or net is None or self._net is None or self._net() is not net:
            engine = self._turn_to(net)
        state_shapes = None if state is None else [part.shape for part in leaves_of(state)]
        mask_leaves = () if mask is None else observed_leaves(mask, observations)
        circumstances = state_shapes, mask_leaves, normalize is None
        self._structure = engine.structure(net, self._structure)
        latest = self._latest
        if latest is None or (latest.structure, latest.circumstances) != (self._structure, circumstances):
            leaves = observations.leaves
            quantities = tuple(at for at, leaf in enumerate(leaves) if is_quantity(leaf) and at not in mask_leaves)
            to_scale = () if normalize is None else quantities
            use = NetworkUse(self._name, self._wants_graph, observations, state, self._is_critic, mask_leaves, to_scale)
            architecture = self._compile(engine, net, use)
            scaled = set(quantities).difference(architecture.indices)
            unscaled = frozenset(leaf.path for at, leaf in enumerate(leaves) if at not in scaled)
            latest = self._latest = _Compiled(architecture, self._structure, circumstances, unscaled)
        architecture = latest.architecture
        if normalize is not None:
            for at in architecture.mixed:
                normalize._refuse_mixed(self._name, observations.leaves[at])
            normalize._leave_unscaled(latest.unscaled)
        inputs = _failing_inputs.get(net) if architecture.find_fault else None
        if inputs is not None and inputs is not self._tested:
            self._tested = inputs
            return self.check_on(inputs) or architecture
        return architecture

    def check_on(self, inputs: list[np.ndarray]) -> Architecture | None:
        """If the graph gets these inputs wrong, gives the architecture that replaces it, which has no graph."""
        if self._latest is None:
            return None
        old = self._latest.architecture
        difference = old.find_fault(inputs) if old.find_fault else None
        if not difference:
            return None
        net = self._net() if self._net else None
        if net is not None:
            self._tested = _failing_inputs.put(net, inputs)
        reason = f"on an observation of the latest batch, {difference}, so that batch was left out"
        new = dataclasses.replace(old, graph=None, graph_fault=old.runtime.refusal(self._name, reason), find_fault=None)
        self._latest = self._latest._replace(architecture=new)
        return new

    def _turn_to(self, net: Any) -> Engine:
        engine = engine_for(net, "critic" if self._is_critic else "net")
        if engine is not self._engine:  # What one engine has worked out means nothing to another.
            self._latest = None
            self._structure = None
        self._engine = engine
        self._net = weakref.ref(net)
        return engine

    def _compile(self, engine: Engine, net: Any, use: NetworkUse) -> Architecture:
        prepared = self._prepared[1] if self._prepared and self._prepared[0] is engine else None
        self._prepared = None
        architecture = engine.compile(net, use, prepared)
        # The structure is read again, because a network may build itself when it is first called.
        self._structure = engine.structure(net, self._structure)
        self._tested = None
        return architecture
