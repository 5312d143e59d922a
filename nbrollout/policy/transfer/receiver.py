"""A worker's copy of the policy, and the messages that update it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout import serialization
from nbrollout.core.spaces import FlatSpace, leaves_of
from nbrollout.core.task import WorkerStats
from nbrollout.engines.base import LoadedNetwork, Network
from nbrollout.engines.loaded_graph import LoadedGraph, WeightsUpdate
from nbrollout.engines.loaded_model import LoadedModel, ModelUpdate
from nbrollout.policy.acting import functions
from nbrollout.policy.acting.actors import Actor, RandomActor
from nbrollout.policy.acting.head_actor import CRITIC_ROWS, HeadActor
from nbrollout.policy.acting.masks import MaskSpec
from nbrollout.policy.acting.noise import EnvNoises
from nbrollout.policy.acting.own_state import PolicyState
from nbrollout.policy.heads.config import HeadConfig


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
    is_whole: bool
    """Whether it builds on no earlier one, as when the user has assigned a function. That then starts afresh."""
    mask: MaskSpec | None

    @property
    def is_heavy(self) -> bool:
        """Whether it brings more than new weights, so that applying it may take a slow import or a trace."""
        return self.function is not None or _is_heavy(self.actor) or _is_heavy(self.critic)


def _is_heavy(update: WeightsUpdate | ModelUpdate | None) -> bool:
    return update.graph is not None if isinstance(update, WeightsUpdate) else update is not None


class WorkerPolicy:
    """Holds the networks or the function that the notebook sent, and makes an `Actor` for each run of the step loop."""

    def __init__(self, observations: FlatSpace, actions: FlatSpace, rngs: PolicyState, stats: WorkerStats) -> None:
        self.config: HeadConfig | None = None
        self.mask: MaskSpec | None = None
        self.actor_network: LoadedNetwork | None = None
        self._critic_network: LoadedNetwork | None = None
        self._observations = observations
        self._actions = actions
        self._rngs = rngs
        self._stats = stats
        self._receiver: serialization.Receiver | None = None
        self._function: functions.FunctionPolicy | None = None

    def apply(self, update: PolicyUpdate) -> None:
        self.config = (update.config or self.config) if update.has_head else None
        self.mask = update.mask
        self.actor_network = self._updated(self.actor_network, update.actor) if update.has_head else None
        self._critic_network = self._updated(self._critic_network, update.critic) if update.has_critic else None
        if update.is_whole:
            self._rngs.restart_function()
        if not update.has_function:
            self._rngs.forget_function()
            self._receiver = None
            self._function = None
        elif update.function is not None:
            self._receiver = self._receiver or serialization.Receiver(self._rngs)
            if self._rngs.apply(self._receiver, update.function):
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
    def has_critic(self) -> bool:
        return self._critic_network is not None or (self.config is not None and self.config.value_at is not None)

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
            if not isinstance(copy.value, functions.Unbatched):
                self._wrapped(copy.value).refuse_if_for_one(count)

    def initial_state(self, count: int) -> list[np.ndarray]:
        parts = [] if self.config is None or self.config.state is None else leaves_of(self.config.state)
        return [np.repeat(part[None], count, 0) for part in parts]

    def actor(
        self,
        noises: EnvNoises,
        capacity: int,
        state: list[np.ndarray],
        *,
        deterministic: bool = False,
        network: Network | None = None,
        with_critic: bool = False,
        in_place: bool = False,
        in_compiled_loop: bool = False,
    ) -> Actor:
        if self._function is not None:
            return functions.FunctionActor(self._actions, noises, capacity, function=self._function)
        if self.config is None or self.actor_network is None:
            return RandomActor(self._actions, noises, capacity)
        critic = self._critic_network if with_critic else None
        if network is None:
            network = self.actor_network.network(capacity, len(noises), for_machine_code=in_place and in_compiled_loop)
        shape = (len(noises), *self._observations.leaves[0].shape)
        return HeadActor(
            self._actions,
            noises,
            capacity,
            config=self.config,
            network=network,
            critic=critic.network(capacity * len(noises) // CRITIC_ROWS + 2, CRITIC_ROWS) if critic else None,
            state=state,
            deterministic=deterministic,
            in_place=self.actor_network.in_place(network, shape) if in_place else None,
        )

    def _wrapped(self, policy: Any) -> functions.FunctionPolicy:
        return functions.FunctionPolicy(policy, self._observations, self._actions, self._stats)

    def _updated(
        self, loaded: LoadedNetwork | None, update: WeightsUpdate | ModelUpdate | None
    ) -> LoadedNetwork | None:
        if isinstance(update, WeightsUpdate):
            if update.graph is not None:
                loaded = LoadedGraph(update.graph, update.shapes, update.trainable)
            assert isinstance(loaded, LoadedGraph)
            loaded.apply(update)
        elif update is not None:
            if update.is_first:
                loaded = LoadedModel(self._rngs)
            assert isinstance(loaded, LoadedModel)
            loaded.apply(update)
        return loaded
