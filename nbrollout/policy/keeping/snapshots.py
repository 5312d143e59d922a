"""Copies a head into a `SavedPolicy`, and puts one back into a head."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbrollout.core.spaces import FlatSpace, leaves_of
from nbrollout.engines.base import Network, NetworkOutput
from nbrollout.engines.loaded_graph import refuse_nan
from nbrollout.engines.registry import engine_for, rebuild_default_critic
from nbrollout.engines.weights import assign, is_variable, value_of
from nbrollout.files import saved_spaces
from nbrollout.platform import interrupts
from nbrollout.policy.acting.local_head import LocalHead
from nbrollout.policy.heads import config as head_config
from nbrollout.policy.heads.definition import HeadDefinition
from nbrollout.policy.heads.overrides import refuse_overrides
from nbrollout.policy.keeping.saved import NORM_FIELDS, SavedNetwork, SavedPolicy
from nbrollout.policy.normalization import RunningNorm, scalings

_COMPARED_ROWS = 8
_TOLERANCE = 1e-3
_TOLERANCE_ACROSS_MACHINES = 3e-2
"""A network without a graph may use 16-bit floats, which each kind of processor rounds in its own way."""


def capture(head: HeadDefinition, *, with_graphs: bool = True) -> SavedPolicy:
    """Without graphs it is enough for `restore`, and converts only a network whose outputs must be told apart."""
    # The spaces are copied by way of their records, which leaves out the user's subclasses.
    observations, actions = (saved_spaces.from_record(saved_spaces.to_record(e)) for e in head_config.spaces_of(head))
    settings = head._read_settings()
    value_at = None
    local = LocalHead.of(head)
    if with_graphs:
        refuse_overrides(head)
        value_at = local.actor(head)[0].value_at
        # How the outputs are read is stored, because the operations and names that told it aren't.
        settings = head_config.settled_settings(head, local.architecture(head), local.caller.actions)
    elif head.critic is head.net:
        value_at = head_config.value_position(head, local.architecture(head), local.caller.actions)
    actor = _capture_network(head, is_critic=False, with_graph=with_graphs)
    is_own_critic = value_at is not None and head.critic is head.net
    critic = None if is_own_critic else _capture_network(head, is_critic=True, with_graph=with_graphs)
    assert actor is not None
    if not with_graphs and not local.caller.actions.is_single:
        settings["output_order"] = _output_order(head)
    normalize = None
    if head.normalize is not None:
        normalize = RunningNorm()
        _copy_statistics(head.normalize, normalize)
    return SavedPolicy(
        kind=head._kind,
        settings=settings,
        observation_space=observations,
        action_space=actions,
        state=head_config.initial_state(head.state),
        normalize=normalize,
        actor=actor,
        critic=critic,
        value_at=value_at,
        env_normalizer=head._env_normalizer,
    )


def _capture_network(head: HeadDefinition, *, is_critic: bool, with_graph: bool) -> SavedNetwork | None:
    net = head.critic if is_critic else head.net
    if net is None:
        return None
    architecture = LocalHead.of(head).architecture(head, is_critic=is_critic) if with_graph else None
    named = _named_weights(head, is_critic=is_critic)
    saved = SavedNetwork(
        [name for name, _ in named],
        [value_of(each) for _, each in named],
        default_critic=engine_for(net).default_critic_arguments(net),
    )
    refuse_nan(saved.weights)
    if architecture is None:
        return saved
    if is_critic:
        head_config.check_critic(architecture)
    outputs = [NetworkOutput(output.shape, output.label, has_ties=output.has_ties) for output in architecture.outputs]
    saved = dataclasses.replace(saved, outputs=outputs, reads_state=architecture.reads_state)
    if architecture.graph is not None:
        return dataclasses.replace(saved, graph=architecture.graph.frozen(architecture.read_weights(net)))
    fault = architecture.graph_fault or f"Only {architecture.runtime.title} can run the network"
    example = _example(head, LocalHead.of(head).network(head, is_critic=is_critic))
    return dataclasses.replace(saved, graph_fault=fault, example=example)


def _example(head: HeadDefinition, network: Network) -> dict[str, list[np.ndarray]] | None:
    """Some inputs with the network's outputs for them. None if it draws random numbers, and so can't be compared."""
    inputs = _samples(LocalHead.of(head).caller.observations, head.normalize, head_config.initial_state(head.state))
    first = list(map(value_of, network(inputs)))
    second = list(map(value_of, network(inputs)))
    return {"inputs": inputs, "outputs": first} if _are_close(first, second, _TOLERANCE) else None


def _samples(observations: FlatSpace, normalize: RunningNorm | None, state: Any) -> list[np.ndarray]:
    """Inputs such as a network gets in use. Raw observations might saturate one that was trained on scaled ones."""
    rng = np.random.default_rng(0)
    samples = observations.moderate_samples(_COMPARED_ROWS)
    samples = [np.zeros(_COMPARED_ROWS) if part.dtype.hasobject else part for part in samples]
    for at, scaling in enumerate(scalings(normalize, observations) or ()):
        if scaling.mean is not None:
            samples[at] = rng.standard_normal(samples[at].shape, np.float32)
    parts = [] if state is None else leaves_of(state)
    return samples + [rng.uniform(-1, 1, (_COMPARED_ROWS, *part.shape)).astype(np.float32) for part in parts]


def load(head: HeadDefinition, saved: SavedPolicy, source: str) -> None:
    """As `restore`, but it also refuses a head that would then act otherwise than the saved policy, or than it says."""
    _check_chosen_settings(head, saved, source)
    _restore(head, saved, source, compares_outputs=True)
    # An env wrapper may have scaled what the old weights were trained on, but a file never holds such weights.
    head._env_normalizer = None


def restore(head: HeadDefinition, saved: SavedPolicy, source: str) -> None:
    """Checks everything first, so that a mismatch changes nothing. `source` names the file in errors."""
    _restore(head, saved, source, compares_outputs=False)


def _restore(head: HeadDefinition, saved: SavedPolicy, source: str, *, compares_outputs: bool) -> None:
    _check_head(head, saved, source)
    # The checks run on a shallow copy, which has the spaces and the critic that the head is about to get.
    draft = copy.copy(head)
    settings = _loaded_settings(head, saved)
    draft.mask = settings.get("mask", head.mask)
    if head.observation_space is None or head.action_space is None:
        draft.observation_space = saved.observation_space
        draft.action_space = saved.action_space
    observation_space, action_space = head_config.spaces_of(draft)
    saved_spaces.check_fit(saved, observation_space, action_space, f"The policy in {source}", "this head")
    if saved.value_at is not None and saved.critic is None:
        if not (head.critic is None or head.critic is head.net):
            raise ValueError(f"The network in {source} is its own critic, and this head has another. Pass critic=net.")
        draft.critic = head.net
    draft.normalize = None
    if saved.normalize is not None:
        draft.normalize = RunningNorm()  # It gets its own, because compiling a network may change its normaliser.
        _copy_statistics(saved.normalize, draft.normalize)
    if saved.critic is not None and head.critic is None:
        if saved.critic.default_critic is None:
            raise ValueError(
                f"The policy in {source} has a critic, and this head has none. Give it one of the same shape: critic=."
            )
        draft.critic = rebuild_default_critic(
            saved.critic.default_critic, saved.critic.weights, FlatSpace(observation_space), saved.state
        )
    pairs = _matched_weights(draft, saved.actor, source, is_critic=False)
    if saved.critic is not None:
        pairs += _matched_weights(draft, saved.critic, source, is_critic=True)
    if compares_outputs:
        _compare_outputs(draft, saved, pairs, source)
    vars(draft).update(settings)
    _compare_readings(draft, saved, source)
    for name, value in settings.items():
        own = getattr(head, name)
        if is_variable(own):
            pairs.append((own, _fitted(value, tuple(own.shape), name, source)))

    with interrupts.put_off():
        head.observation_space = draft.observation_space
        head.action_space = draft.action_space
        head.critic = draft.critic
        for variable, value in pairs:
            assign(variable, value)
        for name, value in settings.items():
            if not is_variable(getattr(head, name)):
                setattr(head, name, value)
        head.state = copy.deepcopy(saved.state)
        if saved.normalize is not None:
            head.normalize = head.normalize or RunningNorm()
            _copy_statistics(saved.normalize, head.normalize)


def has_same_weights(head: HeadDefinition, saved: SavedPolicy, source: str) -> bool:
    """Compares the actors' weights. It raises if the two policies are not of the same kind and shape."""
    _check_head(head, saved, source)
    saved_spaces.check_fit(saved, *head_config.spaces_of(head), f"The policy in {source}", "this head")
    pairs = _matched_weights(head, saved.actor, source, is_critic=False)
    return all(np.array_equal(value_of(variable), value) for variable, value in pairs)


def _check_head(head: HeadDefinition, saved: SavedPolicy, source: str) -> None:
    if saved.kind != head._kind:
        raise ValueError(f"The policy in {source} is an nbr.{saved.kind!s:.40}, and this head is an nbr.{head._kind}.")
    if saved.normalize is None and head.normalize is not None:
        raise ValueError(
            f"The policy in {source} was trained on raw observations, and this head has normalize=. Leave that out."
        )
    own = _state_shapes(head_config.initial_state(head.state))
    other = _state_shapes(saved.state)
    if own != other:
        raise ValueError(
            f"The policy in {source} has a recurrent state of shape {other}, and this head's state= has shape {own}."
        )


def _state_shapes(state: Any) -> list[tuple[int, ...]] | None:
    return None if state is None else [part.shape for part in leaves_of(state)]


def _named_weights(head: HeadDefinition, *, is_critic: bool) -> list[tuple[str, Any]]:
    net = head.critic if is_critic else head.net
    engine = engine_for(net)
    named = engine.named_weights(net)
    if not named or not engine.is_built(net):
        # A network may make its weights only when it is first called, which compiling it does.
        architecture = LocalHead.of(head).architecture(head, is_critic=is_critic)
        named = engine.named_weights(net) or list(architecture.found_weights)
    return named


def _matched_weights(
    head: HeadDefinition, saved: SavedNetwork, source: str, *, is_critic: bool
) -> list[tuple[Any, np.ndarray]]:
    owner = "the critic" if is_critic else "the network"
    return matched(_named_weights(head, is_critic=is_critic), saved.names, saved.weights, owner, source)


def matched(
    named: Sequence[tuple[str, Any]], saved_names: Sequence[str], values: Sequence[np.ndarray], owner: str, source: str
) -> list[tuple[Any, np.ndarray]]:
    """Pairs each of `owner`'s variables with its saved value, or raises a `ValueError` that names the first misfit."""
    advice = "Build it as it was when it was saved."
    for at, ((name, variable), saved_name, value) in enumerate(zip(named, saved_names, values)):
        shape = value.shape if variable.shape is None else tuple(variable.shape)
        if shape != value.shape:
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
    target._unscaled = frozenset()
    target._is_settled = target._knows_indices = source.count > 0


def _loaded_settings(head: HeadDefinition, saved: SavedPolicy) -> dict[str, Any]:
    """What the head's own attributes are to become."""
    trained = None if saved.actor.graph is None else saved.sampler().trainable_settings
    settings = {}
    for setting in head._SETTINGS:
        name = setting.name
        is_trained = None if trained is None else name in trained
        settings[name] = setting.loaded(saved.settings.get(name), getattr(head, name), is_trained=is_trained)
    return settings


def _check_chosen_settings(head: HeadDefinition, saved: SavedPolicy, source: str) -> None:
    """Refuses to replace a setting that the user has chosen, and that no training changes."""
    chosen = []
    for setting in [setting for setting in head._SETTINGS if setting.is_users_choice]:
        own = setting.read(getattr(head, setting.name))
        if own != setting.default and saved.settings.get(setting.name) is not None:
            chosen.append((setting.name, own, saved.settings[setting.name]))
    if head.normalize is not None and saved.normalize is not None:
        for name in ("clip", "epsilon"):
            if getattr(head.normalize, name) != getattr(RunningNorm(), name):
                chosen.append((name, getattr(head.normalize, name), getattr(saved.normalize, name)))
    for name, own, other in chosen:
        if own != other:
            raise ValueError(
                f"The policy in {source} has {name}={other}, and this head has {name}={own}. Leave that out to load "
                "the file; you can change it afterwards."
            )


def _compare_outputs(
    head: HeadDefinition, saved: SavedPolicy, pairs: list[tuple[Any, np.ndarray]], source: str
) -> None:
    """Tries the saved weights in the head's networks, and raises if those don't give what the saved graphs give."""
    local = LocalHead.of(head)
    for network, is_critic in ((saved.actor, False), (saved.critic, True)):
        if network is not None and network.graph is not None:
            inputs = _samples(local.caller.observations, saved.normalize, saved.state)
            network.graph.check_that_it_ends(inputs, source)
            expected = network.graph.load(network.weights)(inputs)
            tolerance = _TOLERANCE
        elif network is not None and network.example is not None:
            inputs = network.example["inputs"]
            expected = network.example["outputs"]
            tolerance = _TOLERANCE_ACROSS_MACHINES
        else:
            continue
        with _assigned(pairs):
            found = local.network(head, is_critic=is_critic)(inputs)
        if not _are_close(found, expected, tolerance):
            raise ValueError(
                f"The weights in {source} fit this {'critic' if is_critic else 'network'}, but it computes something "
                "else with them than the saved one did. Build it as it was when it was saved: compare its activations, "
                "its layers' settings, and any constant that is drawn at random. The head was left as it was."
            )


def _output_order(head: HeadDefinition) -> list[int] | None:
    local = LocalHead.of(head)
    return head_config.settled_settings(head, local.architecture(head), local.caller.actions).get("output_order")


def _compare_readings(head: HeadDefinition, saved: SavedPolicy, source: str) -> None:
    """Raises if an output would stand for something else than it did. Weights go by position, and outputs by name."""
    local = LocalHead.of(head)
    order = saved.settings.get("output_order")
    has_value_moved = saved.value_at is not None and saved.value_at != head_config.value_position(
        head, local.architecture(head), local.caller.actions
    )
    if has_value_moved or (order is not None and not np.array_equal(order, _output_order(head) or [])):
        labels = [output.label for output in local.architecture(head).outputs]
        raise ValueError(
            f"The weights in {source} fit this network, but its outputs {labels} are in another order than the saved "
            "one's, so that one would get another's weights. Order and name them as they were when it was saved. The "
            "head was left as it was."
        )


@contextlib.contextmanager
def _assigned(pairs: list[tuple[Any, np.ndarray]]) -> Iterator[None]:
    own = [value_of(variable) for variable, _ in pairs]
    try:
        for variable, value in pairs:
            assign(variable, value)
        yield
    finally:
        with interrupts.put_off():
            for (variable, _), value in zip(pairs, own):
                assign(variable, value)


def _are_close(ours: list[np.ndarray], theirs: list[np.ndarray], tolerance: float) -> bool:
    return [each.size for each in ours] == [each.size for each in theirs] and all(
        np.allclose(value_of(a).ravel(), b.ravel(), tolerance, tolerance, equal_nan=True) for a, b in zip(ours, theirs)
    )
