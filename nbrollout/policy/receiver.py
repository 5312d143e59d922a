"""A worker's copy of the policy."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout import serialization
from nbrollout.policy import callables
from nbrollout.policy.actors import Actor, HeadActor, RandomActor
from nbrollout.policy.engines.base import (
    CompiledGraph,
    LoadedNetwork,
    ModelUpdate,
    Network,
    WeightLayout,
    WeightsUpdate,
)
from nbrollout.policy.head_config import HeadConfig
from nbrollout.policy.noise import Noise
from nbrollout.spaces import FlatSpace, leaves_of
from nbrollout.task import WorkerStats

_CANDIDATE_BYTES = 16 << 20


@dataclass(frozen=True)
class PolicyUpdate:
    """A part that is None hasn't changed, or isn't there."""

    config: HeadConfig | None
    actor: WeightsUpdate | ModelUpdate | None
    critic: WeightsUpdate | ModelUpdate | None
    has_critic: bool
    function: serialization.Update | None
    has_function: bool

    @property
    def is_heavy(self) -> bool:
        """Whether it may take an import or a trace."""
        parts = (self.actor, self.critic, self.function)
        return any(each is not None and getattr(each, "program", True) is not None for each in parts)


class _WeightsSlot:
    def __init__(self, program: CompiledGraph) -> None:
        self._program = program
        self._weights: dict[int, np.ndarray] = {}
        self._trainable: WeightLayout = ()
        self._network: Network | None = None
        self.most_candidates = 1

    def apply(self, update: WeightsUpdate) -> None:
        self._weights |= update.changed
        self._trainable, self._network = update.trainable, None
        self.most_candidates = max(1, _CANDIDATE_BYTES // max(1, sum(each.nbytes for each in self._weights.values())))

    @property
    def network(self) -> Network:
        if self._network is None:
            # On some CPUs, LiteRT's activations turn NaN into a number.
            if any(each.dtype.kind == "f" and np.isnan(each.max(initial=0)) for each in self._weights.values()):
                raise FloatingPointError("The network's weights hold NaN. A learning rate that is too high does that.")
            self._network = self._program.load(list(self._weights.values()))
        return self._network

    @contextlib.contextmanager
    def candidates(self, rows: np.ndarray) -> Iterator[Callable[[Sequence[int]], Network]]:
        yield self._program.load_many([self._with(row) for row in rows])

    def _with(self, row: np.ndarray) -> list[np.ndarray]:
        weights, start = list(self._weights.values()), 0
        for number, size in self._trainable:
            if number is not None:
                weights[number] = np.asarray(row[start : start + size], weights[number].dtype).reshape(
                    weights[number].shape
                )
            start += size
        return weights


class WorkerPolicy:
    def __init__(
        self, observations: FlatSpace, actions: FlatSpace, rngs: serialization.RngRegistry, stats: WorkerStats
    ) -> None:
        self.config: HeadConfig | None = None
        self.slot: LoadedNetwork | None = None
        self._critic: LoadedNetwork | None = None
        self._observations, self._actions, self._rngs, self._stats = observations, actions, rngs, stats
        self._receiver: serialization.Receiver | None = None
        self._function: callables.FunctionPolicy | None = None

    def apply(self, update: PolicyUpdate) -> None:
        self.config = update.config
        self.slot = self._updated(self.slot, update.actor) if update.config else None
        self._critic = self._updated(self._critic, update.critic) if update.has_critic else None
        if not update.has_function:
            self._receiver = self._function = None
        elif update.function is not None:
            self._receiver = self._receiver or serialization.Receiver(self._rngs)
            if self._receiver.apply(update.function):
                self._function = self._wrapped(self._receiver.value)

    def load(self) -> None:
        """Does now what the first step would otherwise have to."""
        for slot in (self.slot, self._critic):
            _ = slot and slot.network

    @property
    def is_function(self) -> bool:
        return self._function is not None

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a row's action is the same in any batch, and small batches are cheap."""
        slots = [slot for slot in (self.slot, self._critic) if slot is not None]
        return not self.is_function and all(isinstance(slot, _WeightsSlot) for slot in slots)

    def probe(self, update: PolicyUpdate, count: int) -> None:
        """Refuses a new function that is written for one observation, where using it wouldn't show that."""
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
        most_steps: int,
        state: list[np.ndarray],
        *,
        deterministic: bool = False,
        network: Network | None = None,
        with_critic: bool = False,
    ) -> Actor:
        if self._function is not None:
            return callables.CallableActor(self._actions, noises, most_steps, function=self._function)
        if self.config is None or self.slot is None:
            return RandomActor(self._actions, noises, most_steps)
        return HeadActor(
            self._actions,
            noises,
            most_steps,
            config=self.config,
            network=network or self.slot.network,
            critic=self._critic.network if self._critic and with_critic else None,
            state=state,
            deterministic=deterministic,
        )

    def _wrapped(self, policy: Any) -> callables.FunctionPolicy:
        return callables.FunctionPolicy(policy, self._observations, self._actions, self._stats)

    def _updated(self, slot: Any, update: WeightsUpdate | ModelUpdate | None) -> Any:
        if isinstance(update, WeightsUpdate) and update.program is not None:
            slot = _WeightsSlot(update.program)
        elif isinstance(update, ModelUpdate) and update.is_first:
            from nbrollout.policy.engines.tf_worker import LoadedModel

            slot = LoadedModel(self._rngs, self._stats)
        if update is not None:
            slot.apply(update)
        return slot
