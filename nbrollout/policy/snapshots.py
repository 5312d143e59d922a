"""Copies a head into a `SavedPolicy`, and puts one back into a head, in the notebook."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbrollout import saved_spaces
from nbrollout.errors import warn
from nbrollout.platform import interrupts
from nbrollout.policy import default_critic, head_config
from nbrollout.policy.engines.base import NetworkOutput, assign, value_of
from nbrollout.policy.engines.loaded_graph import refuse_nan
from nbrollout.policy.engines.registry import engine_for
from nbrollout.policy.local_head import LocalHead
from nbrollout.policy.normalization import RunningNorm
from nbrollout.policy.samplers import CategoricalSampler
from nbrollout.policy.saved import NORM_FIELDS, SavedNetwork, SavedPolicy
from nbrollout.spaces import FlatSpace, leaves_of


def capture(head: Any, *, with_graphs: bool = True) -> SavedPolicy:
    """Without graphs it takes no conversion, and is enough for `restore`."""
    observations, actions = (saved_spaces.from_record(saved_spaces.to_record(e)) for e in head_config.spaces_of(head))
    settings = head_config.read_settings(head)
    if with_graphs:
        # What the sampler made of the network's graph is stored, because the graph's operations aren't.
        sampler = LocalHead.of(head).actor(head)[0].sampler
        if isinstance(sampler, CategoricalSampler):
            settings["from_logits"] = sampler.from_logits
    value_at = (
        head_config.value_position(head, LocalHead.of(head).architecture(head)) if head.critic is head.net else None
    )
    actor = _capture_network(head, False, with_graphs)
    critic = _capture_network(head, True, with_graphs) if value_at is None else None
    assert actor is not None
    normalize = None
    if head.normalize is not None:
        normalize = RunningNorm()
        _copy_statistics(head.normalize, normalize)
    state = head_config.initial_state(head.state)
    return SavedPolicy(head._KIND, settings, observations, actions, state, normalize, actor, critic, value_at)


def _capture_network(head: Any, is_critic: bool, with_graph: bool) -> SavedNetwork | None:
    if (net := head.critic if is_critic else head.net) is None:
        return None
    architecture = LocalHead.of(head).architecture(head, is_critic=is_critic) if with_graph else None
    named = _named_weights(head, is_critic)
    saved = SavedNetwork(
        [name for name, _ in named],
        [value_of(each) for _, each in named],
        default_critic=default_critic.arguments_of(net),
    )
    refuse_nan(saved.weights)
    if architecture is None:
        return saved
    if is_critic:
        head_config.check_critic(architecture)
    return dataclasses.replace(
        saved,
        graph=architecture.graph and architecture.graph.frozen(architecture.read_weights(net)),
        outputs=[NetworkOutput(output.shape, output.name, has_ties=output.has_ties) for output in architecture.outputs],
        reads_state=architecture.reads_state,
        litert_fault=architecture.litert_fault,
    )


def restore(head: Any, saved: SavedPolicy, source: str) -> None:
    """Checks everything first, so that a mismatch changes nothing. `source` names the file in errors."""
    _check_head(head, saved, source)
    # The checks run on a shallow copy, which has the spaces and the critic that the head is about to get.
    draft, settings = copy.copy(head), head_config.settings_from(saved.settings, head._SETTINGS)
    if "mask" in settings:  # A head that names a mask keeps it, so that loading never lets it make illegal moves.
        draft.mask = settings["mask"] = head.mask or settings["mask"]
    if head.observation_space is None or head.action_space is None:
        draft.observation_space, draft.action_space = saved.observation_space, saved.action_space
    saved_spaces.check_fit(saved, draft.observation_space, draft.action_space, f"The policy in {source}", "this head")
    if saved.value_at is not None:
        if not (head.critic is None or head.critic is head.net):
            raise ValueError(f"The network in {source} is its own critic, and this head has another. Pass critic=net.")
        draft.critic = head.net
    if saved.critic is not None and head.critic is None:
        if saved.critic.default_critic is None:
            raise ValueError(
                f"The policy in {source} has a critic, and this head has none. Give it one of the same shape: critic=."
            )
        draft.critic = default_critic.rebuild(draft.observation_space, saved.state, saved.critic)
    pairs = _matched_weights(draft, saved.actor, source, is_critic=False)
    pairs += _matched_weights(draft, saved.critic, source, is_critic=True) if saved.critic else []
    for name, value in settings.items():
        if hasattr(own := getattr(head, name), "assign"):
            pairs.append((own, _fitted(value, tuple(own.shape), name, source)))

    with interrupts.put_off():
        head.observation_space, head.action_space, head.critic = (
            draft.observation_space,
            draft.action_space,
            draft.critic,
        )
        for variable, value in pairs:
            assign(variable, value)
        for name, value in settings.items():
            if not hasattr(getattr(head, name), "assign"):
                setattr(head, name, value)
        head.state = copy.deepcopy(saved.state)
        if saved.normalize is not None:
            head.normalize = head.normalize or RunningNorm()
            _copy_statistics(saved.normalize, head.normalize)
    if saved.actor.graph is not None and _computes_something_else(head, saved):
        warn(
            f"The weights of {source} fit this network, but it gives other outputs with them than the saved one did. "
            "Compare the two networks' activations and other settings."
        )


def has_same_weights(head: Any, saved: SavedPolicy, source: str) -> bool:
    """Compares the actors' weights. It raises if the two policies are not of the same kind and shape."""
    _check_head(head, saved, source)
    saved_spaces.check_fit(saved, head.observation_space, head.action_space, f"The policy in {source}", "this head")
    pairs = _matched_weights(head, saved.actor, source, is_critic=False)
    return all(np.array_equal(value_of(variable), value) for variable, value in pairs)


def _check_head(head: Any, saved: SavedPolicy, source: str) -> None:
    if saved.kind != head._KIND:
        raise ValueError(f"The policy in {source} is an nbr.{saved.kind!s:.40}, and this head is an nbr.{head._KIND}.")
    if saved.normalize is None and head.normalize is not None:
        raise ValueError(
            f"The policy in {source} was trained on raw observations, and this head has normalize=. Leave that out."
        )
    own, other = (
        None if state is None else [part.shape for part in leaves_of(state)]
        for state in (head_config.initial_state(head.state), saved.state)
    )
    if own != other:
        raise ValueError(
            f"The policy in {source} has a recurrent state of shape {other}, and this head's state= has shape {own}."
        )


def _named_weights(head: Any, is_critic: bool) -> list[tuple[str, Any]]:
    net = head.critic if is_critic else head.net
    engine = engine_for(net)
    # A Keras model or a tf.Module may make its weights only when it is first called, which compiling it does.
    if not (named := engine.named_weights(net)) or not getattr(net, "built", True):
        traced = LocalHead.of(head).architecture(head, is_critic=is_critic).traced
        named = engine.named_weights(net) or [(each.name, each) for each in traced.variables]
    return named


def _matched_weights(head: Any, saved: SavedNetwork, source: str, *, is_critic: bool) -> list[tuple[Any, np.ndarray]]:
    owner = "the critic" if is_critic else "the network"
    return matched(_named_weights(head, is_critic), saved.names, saved.weights, owner, source)


def matched(
    named: Sequence[tuple[str, Any]], saved_names: Sequence[str], values: Sequence[np.ndarray], owner: str, source: str
) -> list[tuple[Any, np.ndarray]]:
    """Pairs each of `owner`'s variables with its saved value, or raises a `ValueError` that names the first misfit."""
    advice = "Build it as it was when it was saved."
    for at, ((name, variable), saved_name, value) in enumerate(zip(named, saved_names, values)):
        if (shape := tuple(variable.shape)) != value.shape:
            raise ValueError(
                f"Weight {at} of {owner}, {name!r}, has shape {shape}, but in {source} it is {saved_name!r:.80} of "
                f"shape {value.shape}. {advice}"
            )
    if len(named) > len(values):
        raise ValueError(f"The weight {named[len(values)][0]!r} of {owner} is not in {source}. {advice}")
    if len(named) < len(values):
        raise ValueError(f"The weight {saved_names[len(named)]!r:.80} in {source} is missing from {owner}. {advice}")
    return [(variable, value) for (_, variable), value in zip(named, values)]


def _fitted(value: Any, shape: tuple[int, ...], name: str, source: str) -> np.ndarray:
    flat = np.ravel(value)
    if flat.size != np.prod(shape) and (flat != flat[0]).any():
        raise ValueError(f"The variable {name} has shape {shape}, but in {source} it has shape {np.shape(value)}.")
    return np.resize(flat, shape)


def _copy_statistics(source: RunningNorm, target: RunningNorm) -> None:
    for name in NORM_FIELDS:
        setattr(target, name, copy.deepcopy(getattr(source, name)))


def _computes_something_else(head: Any, saved: SavedPolicy) -> bool:
    assert saved.actor.graph is not None
    samples = FlatSpace(head.observation_space).moderate_samples(4)
    samples += [] if saved.state is None else [np.repeat(part[None], 4, 0) for part in leaves_of(saved.state)]
    ours, theirs = LocalHead.of(head).actor(head)[1](samples), saved.actor.graph.load(saved.actor.weights)(samples)
    return len(ours) != len(theirs) or not all(
        a.size == b.size and np.allclose(a.ravel(), b.ravel(), 1e-2, 1e-3, equal_nan=True) for a, b in zip(ours, theirs)
    )
