"""A worker's copy of the policy, and the messages that update it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout import serialization
from nbrollout.policy import callables
from nbrollout.policy.actors import CRITIC_ROWS, Actor, HeadActor, RandomActor
from nbrollout.policy.engines.base import LoadedNetwork, Network
from nbrollout.policy.engines.loaded_graph import LoadedGraph, WeightsUpdate
from nbrollout.policy.engines.tensorflow.signatures import Signature
from nbrollout.policy.head_config import HeadConfig
from nbrollout.policy.masks import MaskSpec
from nbrollout.policy.noise import Noise
from nbrollout.spaces import FlatSpace, leaves_of
from nbrollout.task import WorkerStats


@dataclass(frozen=True)
class ModelUpdate:
    """The notebook's message about a network that runs in TensorFlow: a change to the model itself."""

    update: serialization.Update | None
    signature: Signature
    is_first: bool


@dataclass(frozen=True)
class PolicyUpdate:
    """The notebook's message about the policy. A part that is None is unchanged, or doesn't exist."""

    config: HeadConfig | None
    has_head: bool
    actor: WeightsUpdate | ModelUpdate | None
    critic: WeightsUpdate | ModelUpdate | None
    has_critic: bool
    function: serialization.Update | None
    has_function: bool
    mask: MaskSpec | None

    @property
    def is_heavy(self) -> bool:
        """Whether it brings more than new weights, so that applying it may take a slow import or a trace."""
        parts = (self.actor, self.critic, self.function)
        return any(each is not None and getattr(each, "graph", True) is not None for each in parts)


class WorkerPolicy:
    """Holds the networks or the function that the notebook sent, and makes an `Actor` for each run of the step loop."""

    def __init__(
        self, observations: FlatSpace, actions: FlatSpace, rngs: serialization.RngRegistry, stats: WorkerStats
    ) -> None:
        self.config: HeadConfig | None = None
        self.mask: MaskSpec | None = None
        self.actor_network: LoadedNetwork | None = None
        self._critic_network: LoadedNetwork | None = None
        self._observations, self._actions, self._rngs, self._stats = observations, actions, rngs, stats
        self._receiver: serialization.Receiver | None = None
        self._function: callables.FunctionPolicy | None = None

    def apply(self, update: PolicyUpdate) -> None:
        self.config, self.mask = (update.config or self.config) if update.has_head else None, update.mask
        self.actor_network = self._updated(self.actor_network, update.actor) if update.has_head else None
        self._critic_network = self._updated(self._critic_network, update.critic) if update.has_critic else None
        if not update.has_function:
            self._receiver = self._function = None
        elif update.function is not None:
            self._receiver = self._receiver or serialization.Receiver(self._rngs)
            if self._receiver.apply(update.function):
                self._function = self._wrapped(self._receiver.value)

    def set_weights(self, actor: bytes | None, critic: bytes | None) -> None:
        """Takes the joined weights of each network that has new ones."""
        for loaded, weights in ((self.actor_network, actor), (self._critic_network, critic)):
            if weights is not None:
                assert isinstance(loaded, LoadedGraph)
                loaded.set_joined(weights)

    def load(self) -> None:
        """Loads the networks now, so that the time for that isn't counted as part of the first step."""
        for loaded in (self.actor_network, self._critic_network):
            if loaded is not None:
                loaded.network(0, 0)

    @property
    def is_function(self) -> bool:
        return self._function is not None

    @property
    def is_batch_invariant(self) -> bool:
        """Whether an env's action is the same in a batch of any size, so that the envs may be stepped in groups."""
        networks = [loaded for loaded in (self.actor_network, self._critic_network) if loaded is not None]
        return not self.is_function and all(loaded.is_batch_invariant for loaded in networks)

    def probe(self, update: PolicyUpdate, count: int) -> None:
        """Refuses a new function that is written for one observation, if `count` envs would hide that mistake."""
        is_ambiguous = count > 1 and any(leaf.shape[:1] == (count,) for leaf in self._observations.leaves)
        if update.function is not None and is_ambiguous:
            copy = serialization.Receiver(None)
            copy.apply(update.function)
            if not isinstance(copy.value, callables.Unbatched):
                self._wrapped(copy.value).refuse_if_for_one(count)

    def initial_state(self, count: int) -> list[np.ndarray]:
        parts = [] if self.config is None or self.config.state is None else leaves_of(self.config.state)
        return [np.repeat(part[None], count, 0) for part in parts]

    def actor(
        self,
        noises: Sequence[Noise],
        capacity: int,
        state: list[np.ndarray],
        *,
        deterministic: bool = False,
        network: Network | None = None,
        with_critic: bool = False,
    ) -> Actor:
        if self._function is not None:
            return callables.FunctionActor(self._actions, noises, capacity, function=self._function)
        if self.config is None or self.actor_network is None:
            return RandomActor(self._actions, noises, capacity)
        critic = self._critic_network if with_critic else None
        return HeadActor(
            self._actions,
            noises,
            capacity,
            config=self.config,
            network=network or self.actor_network.network(capacity, len(noises)),
            critic=critic.network(capacity * len(noises) // CRITIC_ROWS + 2, CRITIC_ROWS) if critic else None,
            state=state,
            deterministic=deterministic,
        )

    def _wrapped(self, policy: Any) -> callables.FunctionPolicy:
        return callables.FunctionPolicy(policy, self._observations, self._actions, self._stats)

    def _updated(self, loaded: Any, update: WeightsUpdate | ModelUpdate | None) -> Any:
        if isinstance(update, WeightsUpdate) and update.graph is not None:
            loaded = LoadedGraph(update.graph, update.shapes, update.trainable)
        elif isinstance(update, ModelUpdate) and update.is_first:
            from nbrollout.policy.engines.tensorflow.worker import LoadedModel

            loaded = LoadedModel(self._rngs, self._stats)
        if update is not None:
            loaded.apply(update)
        return loaded
