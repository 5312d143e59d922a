"""Checks that a head, its network and the spaces fit, and gathers what a worker needs in order to act for it."""

import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace, map_nested
from nbrollout.engines.base import Architecture
from nbrollout.engines.weights import value_of
from nbrollout.policy.acting.masks import MaskSpec, checked_name, mask_spec
from nbrollout.policy.heads import readings
from nbrollout.policy.heads.definition import HeadDefinition
from nbrollout.policy.heads.samplers import Sampler
from nbrollout.policy.normalization import Scaling, scalings


@dataclass(frozen=True)
class HeadConfig:
    """Everything about a head that a worker needs besides its networks, as it was at one moment."""

    sampler: Sampler
    scalings: Sequence[Scaling] | None
    state: Any
    """The initial state of one env, nested as the user gave it."""
    mask: MaskSpec | None
    value_at: int | None
    """If the network is its own critic, which of its outputs is the value."""
    actor_id: int = 0
    """Changes when the head gets another network. The envs' recurrent states are then reset, being the old one's."""
    critic_reads_state: bool = False


def initial_state(state: Any) -> Any:
    """Checks a head's `state=`, and gives it as float32 arrays in the same nesting."""
    if state is None:
        return None
    if isinstance(state, list | tuple) and all(np.isscalar(each) for each in state):
        state = np.asarray(state)

    def checked(part: Any) -> np.ndarray:
        array = value_of(part)
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise TypeError(f"state must be one env's initial state, such as np.zeros(32); not {state!r:.80}.")
        return array.astype(np.float32)

    return map_nested(checked, state)


def spaces_of(head: HeadDefinition) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    if head.observation_space is None or head.action_space is None:
        raise ValueError(
            "This head doesn't know its spaces yet. Make a pool with it first, or set its observation_space and "
            "action_space."
        )
    return head.observation_space, head.action_space


def inputs_of(head: HeadDefinition, state: Any, observations: FlatSpace) -> list[Any]:
    """All that `configure` reads of a head, in a form that is quick to compare. `state` is from `initial_state`."""
    values = [*head._read_settings().values(), checked_name(head.mask), state, scalings(head.normalize, observations)]
    return [type(head), head.critic is head.net, *[each if each is None else pickle.dumps(each) for each in values]]


def configure(
    head: HeadDefinition, architecture: Architecture, observations: FlatSpace, actions: FlatSpace
) -> HeadConfig:
    """Checks a head against its compiled network and the spaces."""
    sampler = sampler_of(head, architecture, actions)
    mask = checked_mask(head.mask, sampler, observations, actions)
    value_at = value_position(head, architecture, actions)
    return HeadConfig(sampler, scalings(head.normalize, observations), initial_state(head.state), mask, value_at)


def sampler_of(head: HeadDefinition, architecture: Architecture, actions: FlatSpace) -> Sampler:
    return head._sampler(settled_settings(head, architecture, actions), _action_outputs(head, architecture, actions))


def settled_settings(head: HeadDefinition, architecture: Architecture, actions: FlatSpace) -> dict[str, Any]:
    """The head's settings, with how its network's outputs are read. A saved policy keeps this, and so never guesses."""
    settings = head._read_settings()
    return settings | head._settle(settings, _action_outputs(head, architecture, actions))


def value_position(head: HeadDefinition, architecture: Architecture, actions: FlatSpace) -> int | None:
    """The index of the value among the outputs of the head's own network, if it gives one."""
    state = initial_state(head.state)
    return readings.value_position(architecture.outputs, state, actions, is_own_critic=head.critic is head.net)


def _action_outputs(head: HeadDefinition, architecture: Architecture, actions: FlatSpace) -> readings.ActionOutputs:
    value_at = value_position(head, architecture, actions)
    state = initial_state(head.state)
    return readings.ActionOutputs(type(head).__name__, architecture.outputs, value_at, state, actions)


def checked_mask(name: Any, sampler: Sampler, observations: FlatSpace, actions: FlatSpace) -> MaskSpec | None:
    mask = mask_spec(name, observations, actions)
    if mask is not None and sampler.ruled_out is None:
        raise ValueError(
            f"With mask=, the network must give a score for each of the {mask.width} actions, not the action itself."
        )
    return mask


def check_critic(architecture: Architecture) -> None:
    shape = architecture.outputs[0].shape
    if math.prod(shape) != 1:
        raise ValueError(f"The critic's output has shape {(None, *shape)}, but a value needs (None, 1).")
    if at := readings.named_value(architecture.outputs):
        raise ValueError(
            f"The critic's first output would be read as the value, and not {architecture.outputs[at].label!r}. Give a "
            "critic one output, or pass the head's own network as critic=."
        )
