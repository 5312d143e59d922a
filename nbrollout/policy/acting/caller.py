"""Chooses actions for observations that are passed by hand, as in `policy(observation)` or an opponent's move."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace, Leaf, has_nan, leaves_of, map_nested
from nbrollout.engines.base import Network
from nbrollout.errors import WarnOnce
from nbrollout.policy.acting.head_actor import HeadActor
from nbrollout.policy.acting.masks import as_flat_mask, missing_mask
from nbrollout.policy.acting.noise import SharedNoise
from nbrollout.policy.heads.config import HeadConfig
from nbrollout.policy.heads.samplers import Choices


class NetworkReading(NamedTuple):
    """What a head's network gives for some observations, as its sampler gets it."""

    lead: tuple[int, ...]
    """The sizes of the observations' leading axes."""
    output: np.ndarray
    """It has a row for each observation, and is masked and checked."""
    value: np.ndarray | None
    """A number for each row, if the network is its own critic."""
    state: Any
    """The new recurrent state, in the form in which a call takes it, or None."""


class PolicyCaller:
    """What `policy(observation)` runs. It checks what it is given, and has the workers' actor take one step."""

    def __init__(self, observations: FlatSpace, actions: FlatSpace) -> None:
        self.observations = observations
        self.actions = actions
        self._clip = actions.clipper()
        self._choices = [Choices.of(leaf.space) for leaf in actions.leaves]
        self._lock = threading.Lock()  # A LiteRT interpreter has one set of buffers.
        self._warn_once = WarnOnce()

    def __call__(
        self,
        config: HeadConfig,
        network: Network,
        observation: Any,
        deterministic: bool,
        mask: Any,
        state: Any,
        rng: Any = np.random,
    ) -> Any:
        """By default it samples from NumPy's global generator, which `np.random.seed` and a pool's seed both set."""
        lead, rows = self._rows(observation)
        actor = self._actor(config, network, lead, state, None if deterministic else rng)
        actor.masks = self._masks(config, observation, mask, lead)
        with self._lock:
            parts = actor.act(rows, 0)
        action = self.actions.nest([_with_lead(part, lead) for part in self._clip(parts)])
        return action if config.state is None else (action, _nested_state(config, actor, lead))

    def read(self, config: HeadConfig, network: Network, observation: Any, mask: Any, state: Any) -> NetworkReading:
        """Does all that a call does before it samples."""
        lead, rows = self._rows(observation)
        actor = self._actor(config, network, lead, state, None)
        actor.masks = self._masks(config, observation, mask, lead)
        with self._lock:
            output = actor.read(rows, 0)
        value = actor.own_values[0].reshape(-1) if actor.own_values else None
        return NetworkReading(lead, output, value, _nested_state(config, actor, lead))

    def probabilities(
        self, config: HeadConfig, network: Network, observation: Any, mask: Any, state: Any
    ) -> np.ndarray:
        space = self.actions.space
        if not isinstance(space, spaces.Discrete):
            raise ValueError(
                f"probabilities is for Discrete actions, but the action space is {space}. A head that samples gives "
                "the chance of any action by log_prob(observations, actions)."
            )
        lead, output, _, _ = self.read(config, network, observation, mask, state)
        chances = config.sampler.describe(output)[0].probabilities
        if chances is None:  # The network gives the action itself.
            (taken,) = config.sampler.choose(output, None)
            chances = (taken[:, None] == space.start + np.arange(space.n)).astype(np.float64)
        return _with_lead(chances, lead)

    def values(self, config: HeadConfig, critic: Network, observation: Any, state: Any) -> np.ndarray:
        """A separate critic's value of each observation. It is given `state` if `config.critic_reads_state`."""
        lead, rows = self._rows(observation)
        if config.scalings:
            rows = [scaling(part) for scaling, part in zip(config.scalings, rows)]
        before = _state_rows(config.state, state, lead) if config.critic_reads_state else []
        with self._lock:
            return np.asarray(critic(rows + before)[0], np.float32).reshape(lead)

    def _actor(self, config: HeadConfig, network: Network, lead: tuple[int, ...], state: Any, rng: Any) -> HeadActor:
        """An actor for one step. Without `rng`, it takes the likeliest action."""
        return HeadActor(
            self.actions,
            SharedNoise(rng, math.prod(lead)),
            1,
            config=config,
            network=network,
            state=_state_rows(config.state, state, lead),
            deterministic=rng is None,
        )

    def _masks(self, config: HeadConfig, observation: Any, mask: Any, lead: tuple[int, ...]) -> np.ndarray | None:
        """The checked mask as the actor takes it, with the shape `[1, rows, actions]`."""
        if mask is None:
            if config.mask is None:
                return None
            if not config.mask.is_observed:
                raise missing_mask(config.mask.name)
            mask = observation[config.mask.name]
        sampler = config.sampler
        if sampler.ruled_out is None:
            raise ValueError(
                "mask= is for a policy that picks among Discrete or MultiDiscrete actions by their scores."
            )
        sizes = [size for choices in self._choices if choices for size in choices.sizes]
        allowed = as_flat_mask(mask, (*lead, sum(sizes)), "mask").reshape(-1, sum(sizes))
        if allowed.dtype != bool and not ((allowed == 0) | (allowed == 1)).all():
            raise ValueError(f"mask must hold 1 for each legal action and 0 for the others, not {mask!r:.80}.")
        if len(sizes) == 1:
            has_action = allowed.any(1)
        else:
            has_action = ~sampler.has_no_action(np.where(allowed, 1.0, sampler.ruled_out))
        if not has_action.all():
            raise ValueError("mask allows no action. Don't ask for an action in a state that has none.")
        return allowed[None]

    def _rows(self, observation: Any) -> tuple[tuple[int, ...], list[np.ndarray]]:
        """The sizes of the observation's leading axes, which are none for a single one, and its leaves as rows."""
        space = self.observations
        parts = {
            at: _array(space.part(observation, leaf, "observation"), leaf)
            for at, leaf in enumerate(space.leaves)
            if not leaf.is_ragged
        }
        at, first = next(iter(parts.items()))
        lead = first.shape[: max(0, first.ndim - len(space.leaves[at].shape))]
        count = math.prod(lead)
        if not count:
            raise ValueError("This batch holds no observation, so there is no action to choose.")
        rows = [
            leaf.fit(parts[at], "observation", lead).reshape(count, *leaf.shape) if at in parts else np.empty(count)
            for at, leaf in enumerate(space.leaves)
        ]
        if any(map(has_nan, parts.values())):
            self._warn_once("The policy was given an observation that holds NaN, so its action may mean nothing.")
        return lead, rows


def _array(part: Any, leaf: Leaf) -> np.ndarray:
    if isinstance(part, tuple) and len(part) == 2 and isinstance(part[1], dict):
        raise TypeError("The policy takes an observation, and was given (observation, info). Unpack env.reset().")
    try:
        return np.asarray(part)
    except ValueError:
        raise ValueError(f"{leaf.name('observation')} is no array of {leaf.space}: it is {part!r:.80}.") from None


def _with_lead(rows: np.ndarray, lead: tuple[int, ...]) -> Any:
    return rows.reshape(*lead, *rows.shape[1:]) if lead else rows[0]


def _state_rows(initial: Any, state: Any, lead: tuple[int, ...]) -> list[np.ndarray]:
    if initial is None:
        if state is not None:
            raise ValueError("This policy isn't recurrent, so it takes no state. Leave state out.")
        return []
    own = leaves_of(initial)
    count = math.prod(lead)
    if state is None:
        return [np.repeat(part[None], count, 0) for part in own]
    parts = [
        np.asarray(part, np.float32) for part in ([state] if isinstance(initial, np.ndarray) else leaves_of(state))
    ]
    given = [part.shape for part in parts]
    needed = [lead + part.shape for part in own]
    if given != needed:
        raise ValueError(
            f"state has shape {given}, but these observations need {needed}. Pass the state that the last call "
            "returned, or None at the start of an episode."
        )
    return [part.reshape(count, *each.shape) for part, each in zip(parts, own)]


def _nested_state(config: HeadConfig, actor: HeadActor, lead: tuple[int, ...]) -> Any:
    if config.state is None:
        return None
    parts = iter(actor.state)
    return map_nested(lambda _: _with_lead(next(parts), lead), config.state)
