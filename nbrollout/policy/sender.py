"""Takes versions of a pool's policy in the notebook, and works out what a worker needs to get the latest."""

import dataclasses
import itertools
import pickle
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbrollout import saved_spaces, serialization, validation
from nbrollout.errors import WarnOnce
from nbrollout.policy import head_config, heads
from nbrollout.policy.callables import Unbatched
from nbrollout.policy.engines.base import Architecture
from nbrollout.policy.engines.registry import engine_for, is_bare_network
from nbrollout.policy.frozen import FrozenPolicy
from nbrollout.policy.head_config import HeadConfig
from nbrollout.policy.masks import MaskSpec, Random, mask_spec
from nbrollout.policy.network_sender import NetworkSender, NetworkVersion
from nbrollout.policy.receiver import PolicyUpdate
from nbrollout.policy.saved import SavedNetwork
from nbrollout.spaces import FlatSpace, leaves_of

_BATCHES_PER_CHECK = 64


def as_policy(policy: Any) -> Any:
    """Checks a pool's `policy` argument, and puts a bare network in a `Deterministic` head."""
    if is_bare_network(policy):
        return heads.Deterministic(policy)
    if isinstance(policy, type) and issubclass(policy, heads.Head):
        raise TypeError(f"The policy is the class {policy.__name__}. Give it a network: nbr.{policy.__name__}(net).")
    if policy is Random:
        raise TypeError("The policy is the class Random. Call it: nbr.Random().")
    if policy is None or isinstance(policy, heads.Head | Unbatched | Random) or callable(policy):
        return policy
    raise TypeError(
        f"policy must be None, a network, a head such as nbr.Categorical(net), or a function; not {policy!r:.80}."
    )


@dataclass(eq=False)
class PolicyVersion:
    """A policy at one moment: a head's settings and networks, or a function, or nothing for random actions."""

    number: int
    engine: str
    config: HeadConfig | None = None
    actor: NetworkVersion | None = None
    critic: NetworkVersion | None = None
    function: serialization.Snapshot | None = None
    mask: MaskSpec | None = None
    settings: bytes = b""
    """The config, or else the mask, in a form that can be compared."""

    @property
    def needs_tensorflow(self) -> bool:
        return self.engine == "tensorflow"

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a row's action is sure to be the same in any batch, and in any worker."""
        return self.function is None and not self.needs_tensorflow

    def joined_since(self, older: "PolicyVersion") -> list[bytes | None] | None:
        """The actor's and the critic's joined weights, where they are new; if that is all that differs from `older`."""
        if self.config is None or self.config is not older.config:
            return None
        weights: list[bytes | None] = []
        for new, old in ((self.actor, older.actor), (self.critic, older.critic)):
            if new is old:
                weights.append(None)
            elif new and old and new.joined and new.architecture is old.architecture:
                weights.append(new.joined)
            else:
                return None
        return weights

    def since(self, older: "PolicyVersion | None") -> PolicyUpdate:
        """What a worker that has `older` needs in order to have this version."""
        known = older or PolicyVersion(0, "")
        return PolicyUpdate(
            None if self.config is known.config else self.config,
            self.config is not None,
            self.actor.since(known.actor) if self.actor else None,
            self.critic.since(known.critic) if self.critic else None,
            has_critic=self.critic is not None,
            function=self.function.since(known.function) if self.function else None,
            has_function=self.function is not None,
            mask=self.mask,
        )


class _Configured(NamedTuple):
    """A head's config, and what it was made from."""

    config: HeadConfig
    architecture: Architecture
    inputs: list[Any]


_HeadParts = tuple[HeadConfig, NetworkVersion, NetworkVersion | None]
"""A head's config, its actor and its critic."""


class PolicySender:
    """Follows the policy of one pool, and makes a new `PolicyVersion` whenever it has changed."""

    def __init__(self, engine: str) -> None:
        self._engine = validation.choice("engine", engine, ("auto", "litert", "tensorflow"))
        self._actor, self._critic = (NetworkSender(is_critic=flag, choice=engine) for flag in (False, True))
        self._functions = serialization.Sender("policy")
        self._latest: PolicyVersion | None = None
        self._configured: _Configured | None = None
        self._numbers = itertools.count()
        self._net: Any = lambda: None
        self._actor_id = self._batches = 0
        self._warn_once = WarnOnce()

    def will_need_tensorflow(self, policy: Any) -> bool:
        """A first guess, for before the spaces are known. It raises if the policy can't be sent at all."""
        self._refuse_wrong_engine(policy)
        if isinstance(policy, heads.Head):
            return self._engine == "tensorflow"
        return (
            not isinstance(policy, FrozenPolicy | Random | None) and self._functions.snapshot(policy).needs_tensorflow
        )

    def begin_converting(self, policy: Any) -> None:
        if isinstance(policy, heads.Head):
            self._actor.architectures.prepare(policy.net)
            if policy.critic is not None and policy.critic is not policy.net:
                self._critic.architectures.prepare(policy.critic)

    def worker_imports(self, policy: Any) -> tuple[str, ...]:
        """The modules that workers may import while the notebook converts the policy's network."""
        gets_graph = isinstance(policy, heads.Head) and self._engine != "tensorflow"
        return engine_for(policy.net).worker_imports if gets_graph else ()

    def snapshot(
        self, policy: Any, observations: FlatSpace, actions: FlatSpace, *, for_candidates: bool = False
    ) -> PolicyVersion:
        """The policy as it is now, as `NetworkSender.snapshot` gives a network."""
        self._refuse_wrong_engine(policy)
        latest = self._latest
        config = actor = critic = function = mask = None
        if isinstance(policy, heads.Head):
            config, actor, critic = self._head(policy, observations, actions, for_candidates)
        elif isinstance(policy, FrozenPolicy):
            config, actor, critic = self._frozen(policy, observations, actions)
        elif isinstance(policy, Random):
            mask = mask_spec(policy.mask, observations, actions)
        elif policy is not None:
            function = self._functions.snapshot(policy)
            if latest and latest.function is not None and function.since(latest.function) is None:
                function = latest.function
        has_same_config = latest and config is not None and config is latest.config
        settings = latest.settings if latest and has_same_config else pickle.dumps(config or mask)
        if not (
            latest
            and settings == latest.settings
            and (actor is latest.actor and critic is latest.critic and function is latest.function)
        ):
            engine, mask = _engine_of(actor, critic, function), config.mask if config else mask
            latest = PolicyVersion(next(self._numbers), engine, config, actor, critic, function, mask, settings)
            self._latest = latest
        return latest

    def check_engine(self, observations: Any, state: Any, flat_space: FlatSpace) -> None:
        """Compares LiteRT with TensorFlow on a few real observations, at batch 1, 2, 4, 8, ..., then every 64th."""
        self._batches += 1
        is_due = self._batches.bit_count() == 1 or self._batches % _BATCHES_PER_CHECK == 0
        if not is_due or (version := self._latest) is None or version.engine != "litert":
            return
        if isinstance(self._net(), FrozenPolicy):  # There is no TensorFlow network to compare it with.
            return
        assert version.config is not None
        parts = [flat_space.part(observations, leaf, "observations") for leaf in flat_space.leaves]
        parts += [] if version.config.state is None or state is None else leaves_of(state)
        rows = _rows_to_check(parts)
        for at, scaling in enumerate(version.config.scalings or ()):
            rows[at] = scaling(rows[at])
        for sender, network in ((self._actor, version.actor), (self._critic, version.critic)):
            if network is not None:
                sender.check_on(rows)

    def _refuse_wrong_engine(self, policy: Any) -> None:
        if self._engine != "auto" and isinstance(policy, heads.Head):
            engine_for(policy.net).check_choice(self._engine)
        if self._engine == "litert" and not isinstance(policy, heads.Head | FrozenPolicy | Random | None):
            raise ValueError(
                'engine="litert" runs networks, and this policy is a function. Leave engine out, or put the network '
                "in a head such as nbr.Categorical(net)."
            )

    def _head(self, head: heads.Head, observations: FlatSpace, actions: FlatSpace, for_candidates: bool) -> _HeadParts:
        state = head_config.initial_state(head.state)
        actor = self._actor.snapshot(head.net, observations, state, head.mask, for_candidates=for_candidates)
        inputs, known, critic = head_config.inputs_of(head, state, observations), self._configured, None
        if known and known.architecture is actor.architecture and known.inputs == inputs:
            config = known.config
        else:
            config, assumptions = head_config.configure(head, actor.architecture, observations, actions)
            for text in assumptions:
                self._warn_once(text)
        if head.critic is not None and config.value_at is None:
            critic = self._critic.snapshot(head.critic, observations, state, head.mask)
            head_config.check_critic(critic.architecture)
        head.observation_space, head.action_space = observations.space, actions.space
        config = self._completed(config, head.net, critic)
        if not known or config is not known.config:
            self._configured = _Configured(config, actor.architecture, inputs)
        return config, actor, critic

    def _frozen(self, policy: FrozenPolicy, observations: FlatSpace, actions: FlatSpace) -> _HeadParts:
        if (latest := self._latest) and latest.config and latest.actor and self._net() is policy:
            return latest.config, latest.actor, latest.critic
        saved = policy._saved
        saved_spaces.check_fit(saved, observations.space, actions.space, "This policy", "the env")
        actor, critic = _version_of(saved.actor), _version_of(saved.critic) if saved.critic else None
        assert actor is not None
        if self._engine not in ("auto", actor.architecture.engine):
            raise ValueError(f'This FrozenPolicy can\'t run on engine="{self._engine}". Leave engine out.')
        if saved.critic and not critic:
            self._warn_once("LiteRT can't run this FrozenPolicy's critic, so its batches have no values.")
        config = dataclasses.replace(saved, action_space=actions.space).config()
        return self._completed(config, policy, critic), actor, critic

    def _completed(self, config: HeadConfig, net: Any, critic: NetworkVersion | None) -> HeadConfig:
        """The config with its `actor_id` and `critic_reads_state`. It is the same object if those were right."""
        if self._net() is not net:
            self._net, self._actor_id = weakref.ref(net), self._actor_id + 1
        actor_id = 0 if config.state is None else self._actor_id
        reads_state = critic is not None and critic.architecture.reads_state
        if config.actor_id == actor_id and config.critic_reads_state == reads_state:
            return config
        return dataclasses.replace(config, actor_id=actor_id, critic_reads_state=reads_state)


def _engine_of(actor: NetworkVersion | None, critic: NetworkVersion | None, function: Any) -> str:
    """The heaviest engine that any part of a policy needs."""
    engines = actor and actor.architecture.engine, critic and critic.architecture.engine
    if "tensorflow" in engines or (function is not None and function.needs_tensorflow):
        return "tensorflow"
    return "litert" if "litert" in engines else "python"


def _version_of(saved: SavedNetwork) -> NetworkVersion | None:
    if saved.graph is None:
        return None
    architecture = Architecture(saved.graph.engine, saved.outputs, saved.graph, reads_state=saved.reads_state)
    return NetworkVersion(architecture, tuple(saved.weights))


def _rows_to_check(parts: list[np.ndarray]) -> list[np.ndarray]:
    """Picks rows from `[steps, num_envs, ...]` arrays: the first, the last, and those that hold a float's extremes."""
    parts = [part.reshape(-1, *part.shape[2:]) for part in parts]
    chosen = {0, len(parts[0]) - 1}
    for part in parts:
        if part.dtype.kind == "f" and part.size:
            chosen |= {int(part.argmin()) // part[0].size, int(part.argmax()) // part[0].size}
    return [part[sorted(chosen)] for part in parts]
