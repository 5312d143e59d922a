"""A head's distribution, action values and values as differentiable tensors, for losses in the notebook."""

import contextlib
import math
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from nbrollout.policy import head_config, masks, samplers, tf_distributions
from nbrollout.policy.architectures import ArchitectureCache
from nbrollout.policy.engines.base import Architecture
from nbrollout.policy.engines.registry import engine_for
from nbrollout.policy.tf_distributions import check_same_rows, rows_of
from nbrollout.policy.tf_networks import NetworkRun, NormVariables, run_network
from nbrollout.spaces import FlatSpace

# Traced networks are kept here and not on the heads, so that a head can still be copied or sent to a worker.
_networks: weakref.WeakKeyDictionary[Any, dict[str, ArchitectureCache]] = weakref.WeakKeyDictionary()
_in_use: ContextVar[dict[tuple[Any, str], Any] | None] = ContextVar("in_use", default=None)


@contextlib.contextmanager
def watching() -> Iterator[Callable[[], bool]]:
    """Notes which heads are used while a function is traced in this block.

    It yields a function that says whether one of them has since changed in a way that the trace doesn't follow.
    """
    constants: dict[tuple[Any, str], Any] = {}
    previous = _in_use.set(constants)
    try:
        yield lambda: any(_constants(head, role) != then for (head, role), then in constants.items())
        constants.update({use: _constants(*use) for use in constants})
    finally:
        _in_use.reset(previous)


def _note_use(head: Any, role: str) -> None:
    if (constants := _in_use.get()) is not None:
        constants[head, role] = None


def _constants(head: Any, role: str) -> list[Any]:
    """What a traced graph has fixed about a head's network or critic. The values of variables aren't part of it."""
    if head.normalize is not None:  # This also catches up with statistics that were edited in place.
        NormVariables.of(head.normalize, FlatSpace(head.observation_space))
    if role == "critic":
        return [head.normalize, None if head.critic is None else _architecture(head, role, head.critic)]
    if role == "epsilon":  # It is apart from the other settings, because action values don't depend on it.
        return [_Setting(head.epsilon)]
    settings = [getattr(head, name, None) for name in ("log_std", "from_logits", "mask")]
    return [head.normalize, head.critic is head.net, _architecture(head, role, head.net), *map(_Setting, settings)]


class _Setting:
    """A head's setting as it was at one moment. A variable is compared by identity, and anything else by value."""

    def __init__(self, value: Any) -> None:
        self._variable = value if hasattr(value, "assign") else None
        self._value = value.trainable if hasattr(value, "assign") else pickle.dumps(np.asarray(value))

    def __eq__(self, other: Any) -> bool:
        return self._variable is other._variable and bool(self._value == other._value)


@tf.autograph.experimental.do_not_convert
def distribution(head: Any, observations: Any, state: Any, mask: Any, first: Any) -> tf_distributions.Distribution:
    sampler, output, run = _scores(head, observations, state, mask, first)
    found, lead = _distribution_of(head, sampler, output, run.lead), run.lead
    found._value = lambda: tf.reshape(_value(head, observations, run), lead)
    return found


def _distribution_of(head: Any, sampler: samplers.Sampler, output: Any, lead: Any) -> tf_distributions.Distribution:
    if isinstance(sampler, samplers.CategoricalSampler):
        return tf_distributions.Discrete(lead, sampler.choices, output, from_logits=sampler.from_logits)
    if isinstance(sampler, samplers.EpsilonSampler):
        with tf.init_scope():
            _note_use(head, "epsilon")
        epsilon, allowed = _tensor(head.epsilon), tf.cast(output > -np.inf, tf.float32)
        chances = epsilon * allowed / tf.reduce_sum(allowed, 1, keepdims=True)
        chances += (1 - epsilon) * tf.one_hot(tf.argmax(output, 1), output.shape[1])
        return tf_distributions.Discrete(lead, sampler.choices, chances, from_logits=False)
    assert isinstance(sampler, samplers.GaussianSampler)
    mean, log_std = tf.split(output, 2, 1) if sampler.log_std is None else (output, _tensor(head.log_std))
    if sampler.bounds is None:
        return tf_distributions.Normal(lead, sampler.shape, mean, log_std)
    return tf_distributions.SquashedNormal(lead, sampler.shape, mean, log_std, sampler.bounds)


@tf.autograph.experimental.do_not_convert
def action_values(head: Any, observations: Any, state: Any, mask: Any, first: Any) -> Any:
    _, output, run = _scores(head, observations, state, mask, first)
    return tf.reshape(output, [*run.lead, output.shape[1]])


def _scores(
    head: Any, observations: Any, state: Any, mask: Any, first: Any
) -> tuple[samplers.Sampler, Any, NetworkRun]:
    """The head's sampler, the masked output that it would be given, and the run of the network behind that."""
    with tf.init_scope():
        architecture, sampler = _architecture_and_sampler(head)
        _note_use(head, "network")
    run = run_network(head, architecture, observations, state, first)
    output = tf.concat([tf.reshape(each, [-1, math.prod(shape)]) for each, shape in run.action_outputs], 1)
    if mask is not None or head.mask is not None:
        output = _masked(head, sampler, output, run.lead, observations, mask)
    return sampler, output, run


def _masked(head: Any, sampler: samplers.Sampler, output: Any, lead: Any, observations: Any, mask: Any) -> Any:
    if sampler.ruled_out is None:
        raise ValueError("mask= is for a head that picks among Discrete or MultiDiscrete actions.")
    if mask is None:
        if not masks.observed_leaves(head.mask, FlatSpace(head.observation_space)):
            raise masks.missing_mask(head.mask)
        mask = observations[head.mask]
    if isinstance(mask, tuple) and all(len(np.shape(part)) > len(lead) for part in mask):
        mask = tf.concat([tf.cast(part, tf.float32) for part in mask], -1)
    rows, mask_lead = rows_of(mask, output.shape[1:], "mask", tf.float32)
    check_same_rows("mask", mask_lead, lead)
    # An episode's last state may allow nothing. It is left unmasked, so that a loss which ignores it stays finite.
    is_legal = tf.logical_or(tf.not_equal(rows, 0.0), tf.reduce_all(tf.equal(rows, 0.0), 1, keepdims=True))
    return tf.where(is_legal, output, sampler.ruled_out)


@tf.autograph.experimental.do_not_convert
def value(head: Any, observations: Any, state: Any, first: Any) -> Any:
    if head.critic is not head.net and first is None:
        run = run_network(head, _critic(head), observations, state, is_critic=True)
        return tf.reshape(run.action_outputs[0][0], run.lead)
    with tf.init_scope():
        architecture = _architecture(head, "network", head.net)
        _note_use(head, "network")
    run = run_network(head, architecture, observations, state, first)
    return tf.reshape(_value(head, observations, run), run.lead)


def _value(head: Any, observations: Any, run: NetworkRun) -> Any:
    """The values that go with a run of the head's network. A critic that takes the state gets that run's."""
    if run.value is not None:
        return run.value
    return run_network(head, _critic(head), observations, run.states, is_critic=True).action_outputs[0][0]


def _critic(head: Any) -> Architecture:
    if head.critic is None:
        raise ValueError("This head has no critic. Give it one: critic=, or policy.critic = ...")
    with tf.init_scope():
        architecture = _architecture(head, "critic", head.critic)
        _note_use(head, "critic")
    head_config.check_critic(architecture)
    return architecture


def reads_log_std(head: Any) -> bool:
    """Whether it is a Gaussian whose network leaves the log-std to `head.log_std`."""
    return "log_std" in head._SETTINGS and getattr(_architecture_and_sampler(head)[1], "log_std", None) is not None


def _architecture_and_sampler(head: Any) -> tuple[Architecture, samplers.Sampler]:
    architecture = _architecture(head, "network", head.net)
    value_at = head_config.value_position(head, architecture)
    outputs = head_config.action_outputs(architecture.outputs, value_at, head_config.initial_state(head.state))
    factory = head_config.SamplerFactory(type(head).__name__, outputs, FlatSpace(head.action_space))
    return architecture, factory.make(head._KIND, head_config.read_settings(head))


def _architecture(head: Any, role: str, net: Any) -> Architecture:
    if not engine_for(net, "critic" if role == "critic" else "net").is_differentiable:
        raise TypeError(
            f"The {role} is a {type(net).__name__}, which TensorFlow can't differentiate. Use a Keras model."
        )
    observation_space, _ = head_config.spaces_of(head)
    caches = _networks.setdefault(head, {})
    if role not in caches:
        caches[role] = ArchitectureCache(is_critic=role == "critic", choice="tensorflow")
    return caches[role].get(net, FlatSpace(observation_space), head_config.initial_state(head.state), head.mask)


def _tensor(setting: Any) -> Any:
    is_variable = hasattr(setting, "numpy")
    return tf.reshape(tf.cast(setting if is_variable else np.asarray(setting), tf.float32), [-1])
