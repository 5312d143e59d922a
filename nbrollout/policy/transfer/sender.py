"""Takes versions of a pool's policy, and works out what a worker needs to get the latest."""

import copy
import dataclasses
import itertools
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbrollout import serialization
from nbrollout.core import validation
from nbrollout.core.spaces import FlatSpace, leaves_of
from nbrollout.engines import registry
from nbrollout.engines.base import PYTHON, Architecture, Runtime
from nbrollout.errors import WarnOnce
from nbrollout.files import saved_spaces
from nbrollout.policy.acting import functions
from nbrollout.policy.acting.functions import Unbatched
from nbrollout.policy.acting.masks import MaskSpec, Random, mask_spec
from nbrollout.policy.heads import config as head_config
from nbrollout.policy.heads.base import Head
from nbrollout.policy.heads.config import HeadConfig
from nbrollout.policy.heads.deterministic import Deterministic
from nbrollout.policy.heads.overrides import refuse_overrides
from nbrollout.policy.keeping.frozen import FrozenPolicy
from nbrollout.policy.keeping.saved import SavedNetwork
from nbrollout.policy.transfer.network_sender import NetworkSender, NetworkVersion
from nbrollout.policy.transfer.receiver import PolicyUpdate

_BATCHES_PER_CHECK = 64


def as_policy(policy: Any) -> Any:
    """Checks a pool's `policy` argument, and puts a bare network in a `Deterministic` head."""
    if registry.is_bare_network(policy):
        return Deterministic(policy)
    if isinstance(policy, type) and issubclass(policy, Head):
        raise TypeError(f"The policy is the class {policy.__name__}. Give it a network: nbr.{policy.__name__}(net).")
    if policy is Random:
        raise TypeError("The policy is the class Random. Call it: nbr.Random().")
    if isinstance(policy, Head | Unbatched | Random | FrozenPolicy):
        refuse_overrides(policy)
    if policy is None or isinstance(policy, Unbatched | Random) or callable(policy):
        return policy
    raise TypeError(
        f"policy must be None, a network, a head such as nbr.Categorical(net), or a function; not {policy!r:.80}."
    )


@dataclass(eq=False)
class PolicyVersion:
    """A policy at one moment: a head's settings and networks, or a function, or nothing for random actions."""

    number: int
    runtime: Runtime
    """The heaviest that any part of the policy needs."""
    config: HeadConfig | None = None
    actor: NetworkVersion | None = None
    critic: NetworkVersion | None = None
    function: serialization.Snapshot | None = None
    mask: MaskSpec | None = None
    settings: bytes = b""
    """The config, or else the mask, in a form that can be compared."""

    @property
    def engine(self) -> str:
        """What `pool.engine` reports."""
        return self.runtime.name

    @property
    def needs_tensorflow(self) -> bool:
        return self.runtime.needs_tensorflow

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a row's action is sure to be the same in any batch, and in any worker."""
        return self.function is None and self.runtime.runs_graphs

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
        known = older or PolicyVersion(0, PYTHON)
        return PolicyUpdate(
            config=None if self.config is known.config else self.config,
            has_head=self.config is not None,
            actor=self.actor.since(known.actor) if self.actor else None,
            critic=self.critic.since(known.critic) if self.critic else None,
            has_critic=self.critic is not None,
            function=self.function.since(known.function) if self.function else None,
            has_function=self.function is not None,
            is_whole=older is None,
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
        runtimes = registry.choosable_runtimes()
        validation.choice("engine", engine, ("auto", *runtimes))
        self._chosen = runtimes.get(engine)
        """The runtime that `engine=` names, or None for "auto"."""
        self._actor = NetworkSender(is_critic=False, choice=engine)
        self._critic = NetworkSender(is_critic=True, choice=engine)
        self._functions = serialization.Sender("policy")
        self._latest: PolicyVersion | None = None
        self._configured: _Configured | None = None
        self._numbers = itertools.count()
        self._net: Callable[[], object] = lambda: None
        self._actor_id = 0
        self._batches = 0
        self._warn_once = WarnOnce()

    def fork(self) -> "PolicySender":
        """A sender that goes on from this one's latest version and shares its conversions, but counts for itself."""
        fork = copy.copy(self)
        fork._actor = copy.copy(self._actor)
        fork._critic = copy.copy(self._critic)
        fork._functions = copy.copy(self._functions)
        fork._numbers = itertools.count(self._latest.number + 1 if self._latest else 0)
        return fork

    def will_need_tensorflow(self, policy: Any) -> bool:
        """A first guess, for before the spaces are known. It raises if the policy can't be sent at all."""
        self._refuse_wrong_engine(policy)
        if isinstance(policy, Head):
            return self._first_runtime(policy).needs_tensorflow
        if isinstance(policy, FrozenPolicy | Random | None):
            return False
        return self._functions.snapshot(policy).needs_tensorflow

    def begin_converting(self, policy: Any) -> None:
        if isinstance(policy, Head):
            self._actor.architectures.prepare(policy.net)
            if policy.critic is not None and policy.critic is not policy.net:
                self._critic.architectures.prepare(policy.critic)

    def worker_imports(self, policy: Any) -> tuple[str, ...]:
        """The modules that workers may import while the notebook converts the policy's network."""
        return self._first_runtime(policy).imports if isinstance(policy, Head) else ()

    def snapshot(
        self, policy: Any, observations: FlatSpace, actions: FlatSpace, *, for_candidates: bool = False
    ) -> PolicyVersion:
        """The policy as it is now, as `NetworkSender.snapshot` gives a network."""
        self._refuse_wrong_engine(policy)
        latest = self._latest
        config = actor = critic = function = mask = None
        if isinstance(policy, Head):
            config, actor, critic = self._head(policy, observations, actions, for_candidates)
        elif isinstance(policy, FrozenPolicy):
            config, actor, critic = self._frozen(policy, observations, actions)
        elif isinstance(policy, Random):
            mask = mask_spec(policy.mask, observations, actions)
        elif policy is not None:
            function = self._functions.snapshot(policy)
            mask = mask_spec(functions.mask_name(policy), observations, actions)
            if latest and latest.function is not None and function.since(latest.function) is None:
                function = latest.function
        if latest and config is not None and config is latest.config:
            settings = latest.settings
        else:
            settings = pickle.dumps(config or mask)
        has_same_parts = latest and actor is latest.actor and critic is latest.critic and function is latest.function
        if latest and has_same_parts and settings == latest.settings:
            return latest
        self._latest = PolicyVersion(
            next(self._numbers),
            _heaviest_runtime(actor, critic, function),
            config=config,
            actor=actor,
            critic=critic,
            function=function,
            mask=config.mask if config else mask,
            settings=settings,
        )
        return self._latest

    def check_engine(self, observations: Any, state: Any, flat_space: FlatSpace) -> bool:
        """Compares graphs with their networks on a few real observations, at batch 1, 2, 4, 8, ..., then every 64th.

        False means that the batch is wrong, and must be collected again. Workers then get the network itself.
        """
        self._batches += 1
        is_due = self._batches.bit_count() == 1 or self._batches % _BATCHES_PER_CHECK == 0
        version = self._latest
        if not is_due or version is None or version.config is None:
            return True
        pairs = (self._actor, version.actor), (self._critic, version.critic)
        senders = [sender for sender, network in pairs if network and network.architecture.find_fault]
        if not senders:
            return True
        parts = [flat_space.part(observations, leaf, "observations") for leaf in flat_space.leaves]
        parts += [] if version.config.state is None or state is None else leaves_of(state)
        rows = _rows_to_check(parts)
        for at, scaling in enumerate(version.config.scalings or ()):
            rows[at] = scaling(rows[at])
        verdicts = [sender.check_on(rows) for sender in senders]
        return all(verdicts)

    def _first_runtime(self, head: Head) -> Runtime:
        """The one that will run the head's network, unless its graph turns out to have a fault."""
        return self._chosen or registry.engine_for(head.net).runtimes[0]

    def _refuse_wrong_engine(self, policy: Any) -> None:
        chosen = self._chosen
        if chosen is None or isinstance(policy, FrozenPolicy | Random | None):
            return
        if isinstance(policy, Head):
            engine = registry.engine_for(policy.net)
            if chosen not in engine.runtimes:
                titles = " or ".join(each.title for each in engine.runtimes)
                raise ValueError(f'{engine.subject} runs in {titles}, not on engine="{chosen.name}". Leave engine out.')
        elif chosen.runs_graphs:
            raise ValueError(
                f'engine="{chosen.name}" runs networks, and this policy is a function. Leave engine out, or put the '
                "network in a head such as nbr.Categorical(net)."
            )

    def _head(self, head: Head, observations: FlatSpace, actions: FlatSpace, for_candidates: bool) -> _HeadParts:
        state = head_config.initial_state(head.state)
        actor = self._actor.snapshot(head.net, head, observations, state, for_candidates=for_candidates)
        critic = None
        if head.critic is not None and head.critic is not head.net:
            critic = self._critic.snapshot(head.critic, head, observations, state)
        inputs = head_config.inputs_of(head, state, observations)
        known = self._configured
        if known and known.architecture is actor.architecture and known.inputs == inputs:
            config = known.config
        else:
            refuse_overrides(head)
            config = head_config.configure(head, actor.architecture, observations, actions)
        if head.critic is head.net and config.value_at is None:
            critic = self._critic.snapshot(head.critic, head, observations, state)
        if critic is not None:
            head_config.check_critic(critic.architecture)
        head.observation_space = observations.space
        head.action_space = actions.space
        config = self._completed(config, head.net, critic)
        if not known or config is not known.config:
            self._configured = _Configured(config, actor.architecture, inputs)
        return config, actor, critic

    def _frozen(self, policy: FrozenPolicy, observations: FlatSpace, actions: FlatSpace) -> _HeadParts:
        latest = self._latest
        if latest and latest.config and latest.actor and self._net() is policy:
            return latest.config, latest.actor, latest.critic
        policy._check_runnable()
        saved = policy._saved
        saved_spaces.check_fit(saved, observations.space, actions.space, "This policy", "the env")
        actor = _version_of(saved.actor)
        critic = _version_of(saved.critic) if saved.critic else None
        assert actor is not None
        if self._chosen is not None and self._chosen != actor.architecture.runtime:
            raise ValueError(f'This FrozenPolicy can\'t run on engine="{self._chosen.name}". Leave engine out.')
        if saved.critic and not critic:
            self._warn_once("This FrozenPolicy's critic has no graph, so its batches have no values.")
        config = dataclasses.replace(saved, action_space=actions.space).config()
        return self._completed(config, policy, critic), actor, critic

    def _completed(self, config: HeadConfig, net: Any, critic: NetworkVersion | None) -> HeadConfig:
        """The config with its `actor_id` and `critic_reads_state`. It is the same object if those were right."""
        if self._net() is not net:
            self._net = weakref.ref(net)
            self._actor_id += 1
        actor_id = 0 if config.state is None else self._actor_id
        reads_state = critic is not None and critic.architecture.reads_state
        if config.actor_id == actor_id and config.critic_reads_state == reads_state:
            return config
        return dataclasses.replace(config, actor_id=actor_id, critic_reads_state=reads_state)


def _heaviest_runtime(
    actor: NetworkVersion | None, critic: NetworkVersion | None, function: serialization.Snapshot | None
) -> Runtime:
    if function is not None:
        return registry.runtime_of_function(function)
    if actor is None:
        return PYTHON
    if critic is None:
        return actor.architecture.runtime
    return max(actor.architecture.runtime, critic.architecture.runtime, key=_heaviness)


def _heaviness(runtime: Runtime) -> tuple[bool, bool, bool]:
    return runtime.needs_tensorflow, not runtime.runs_graphs, runtime.name != PYTHON.name


def _version_of(saved: SavedNetwork) -> NetworkVersion | None:
    if saved.graph is None:
        return None
    architecture = Architecture(saved.outputs, saved.graph, reads_state=saved.reads_state)
    return NetworkVersion(architecture, tuple(saved.weights))


def _rows_to_check(parts: list[np.ndarray]) -> list[np.ndarray]:
    """Picks rows from `[steps, num_envs, ...]` arrays: the first, the last, and those that hold a float's extremes."""
    parts = [part.reshape(-1, *part.shape[2:]) for part in parts]
    chosen = {0, len(parts[0]) - 1}
    for part in parts:
        if part.dtype.kind == "f" and part.size:
            chosen |= {int(part.argmin()) // part[0].size, int(part.argmax()) // part[0].size}
    return [part[sorted(chosen)] for part in parts]
