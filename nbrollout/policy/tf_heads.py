"""Runs a head's networks in the notebook's TensorFlow, on exactly the inputs that the workers would give them."""

import contextlib
import math
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from nbrollout.policy import head_config, masks, normalization, samplers, tf_distributions
from nbrollout.policy.architectures import ArchitectureCache
from nbrollout.policy.engines.base import Architecture
from nbrollout.policy.engines.registry import engine_for
from nbrollout.policy.tf_distributions import check_same_rows, rows_of
from nbrollout.spaces import FlatSpace, leaves_of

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
        _NormVariables.of(head.normalize, FlatSpace(head.observation_space))
    if role == "critic":
        return [head.normalize, None if head.critic is None else _architecture(head, role, head.critic)]
    settings = [getattr(head, name, None) for name in ("log_std", "epsilon", "from_logits", "mask")]
    return [head.normalize, _architecture(head, role, head.net), *map(_Setting, settings)]


class _Setting:
    """A head's setting as it was at one moment. A variable is compared by identity, and anything else by value."""

    def __init__(self, value: Any) -> None:
        self._variable = value if hasattr(value, "assign") else None
        self._value = value.trainable if hasattr(value, "assign") else pickle.dumps(np.asarray(value))

    def __eq__(self, other: Any) -> bool:
        return self._variable is other._variable and bool(self._value == other._value)


@tf.autograph.experimental.do_not_convert
def distribution(head: Any, observations: Any, state: Any, mask: Any) -> tf_distributions.Distribution:
    with tf.init_scope():
        architecture, sampler = _architecture_and_sampler(head)
        _note_use(head, "network")
    outputs, lead = _run(head, architecture, observations, state)
    widths = [math.prod(each.shape) for each in architecture.outputs[: len(outputs) - len(_state_shapes(head))]]
    output = tf.concat([tf.reshape(each, [-1, width]) for each, width in zip(outputs, widths)], 1)
    if mask is not None or head.mask is not None:
        output = _masked(head, sampler, output, lead, observations, mask)
    if isinstance(sampler, samplers.CategoricalSampler):
        return tf_distributions.Discrete(lead, sampler.choices, output, from_logits=sampler.from_logits)
    if isinstance(sampler, samplers.EpsilonSampler):
        epsilon, allowed = _tensor(head.epsilon), tf.cast(output > -np.inf, tf.float32)
        chances = epsilon * allowed / tf.reduce_sum(allowed, 1, keepdims=True)
        chances += (1 - epsilon) * tf.one_hot(tf.argmax(output, 1), output.shape[1])
        return tf_distributions.Discrete(lead, sampler.choices, chances, from_logits=False)
    assert isinstance(sampler, samplers.GaussianSampler)
    mean, log_std = tf.split(output, 2, 1) if sampler.log_std is None else (output, _tensor(head.log_std))
    if sampler.bounds is None:
        return tf_distributions.Normal(lead, sampler.shape, mean, log_std)
    return tf_distributions.SquashedNormal(lead, sampler.shape, mean, log_std, sampler.bounds)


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
def value(head: Any, observations: Any, state: Any) -> Any:
    if head.critic is None:
        raise ValueError("This head has no critic. Give it one: critic=, or policy.critic = ...")
    with tf.init_scope():
        architecture = _architecture(head, "critic", head.critic)
        _note_use(head, "critic")
    head_config.check_critic(architecture)
    outputs, lead = _run(head, architecture, observations, state)
    return tf.reshape(outputs[0], lead)


def reads_log_std(head: Any) -> bool:
    """Whether it is a Gaussian whose network leaves the log-std to `head.log_std`."""
    return getattr(_architecture_and_sampler(head)[1], "log_std", None) is not None


def _architecture_and_sampler(head: Any) -> tuple[Architecture, samplers.Sampler]:
    architecture = _architecture(head, "network", head.net)
    outputs = architecture.outputs[: len(architecture.outputs) - len(_state_shapes(head))]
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


def _state_shapes(head: Any) -> list[tuple[int, ...]]:
    with tf.init_scope():
        return [] if head.state is None else [part.shape for part in leaves_of(head_config.initial_state(head.state))]


def _run(head: Any, architecture: Architecture, observations: Any, state: Any) -> tuple[list[Any], list[Any]]:
    """The network's outputs with one leading axis, and the sizes of the observations' leading axes."""
    flat_space, feeds = FlatSpace(head.observation_space), architecture.traced.signature.feeds
    given = {
        at: (flat_space.part(observations, leaf, "observations"), leaf.shape, leaf.name("observations"))
        for at, leaf in enumerate(flat_space.leaves)
        if any(feed.source == at for feed in feeds)
    }
    if architecture.reads_state:
        shapes, parts = _state_shapes(head), [] if state is None else leaves_of(state)
        if len(parts) != len(shapes):
            raise ValueError('This head is recurrent, so it needs each row\'s state: state=batch.extras["state"].')
        given |= {at: (*pair, "state") for at, pair in enumerate(zip(parts, shapes), len(flat_space.leaves))}
    statistics = {} if head.normalize is None else _NormVariables.of(head.normalize, flat_space).variables
    tensors, leads = [], []
    for feed in feeds:
        part, shape, name = given[feed.source]
        offset, numbers = statistics.get(feed.source, (None, None))
        rows, lead = rows_of(part, shape, name, feed.dtype if offset is None else offset.dtype)
        leads.append(lead)
        check_same_rows(name, lead, leads[0])
        if offset is not None:
            mean, factor, clip = tf.unstack(numbers)
            rows = (tf.cast(rows - offset, tf.float32) - mean) * factor
            rows = tf.cast(tf.minimum(tf.maximum(rows, -clip), clip), feed.dtype)
        tensors.append(tf.reshape(rows, [-1, *feed.shape]))
    # Inside a training step, the network is traced again with that step's batch size. With an unknown size, XLA would
    # compile its gradient again for every minibatch.
    function = architecture.traced.inline if tf.inside_function() else architecture.traced.function
    return [tf.cast(output, tf.float32) for output in function(*tensors)], leads[0]


def _tensor(setting: Any) -> Any:
    is_variable = hasattr(setting, "numpy")
    return tf.reshape(tf.cast(setting if is_variable else np.asarray(setting), tf.float32), [-1])


class _NormVariables:
    """Keeps a `RunningNorm`'s numbers in variables, so that a traced function sees later updates to them."""

    def __init__(self, flat_space: FlatSpace) -> None:
        self._flat_space = flat_space
        self.variables = {
            number: (
                tf.Variable(np.zeros(leaf.shape, np.promote_types(leaf.dtype, np.float32)), trainable=False),
                tf.Variable(tf.zeros((3, *leaf.shape)), trainable=False),
            )
            for number, leaf in enumerate(flat_space.leaves)
            if leaf.dtype.kind == "f" or leaf.dtype == np.uint8
        }
        """For each leaf that is scaled: the offset, in the leaf's own precision; and the mean, factor and clip."""

    @classmethod
    def of(cls, source: normalization.RunningNorm, flat_space: FlatSpace) -> "_NormVariables":
        listeners = normalization.listeners.setdefault(source, {})
        key = tuple((leaf.path, leaf.shape, leaf.dtype) for leaf in flat_space.leaves)
        with tf.init_scope():
            if key not in listeners:
                # A tf.function refuses new variables after its first trace, but only sees those made on its thread.
                with ThreadPoolExecutor(1) as elsewhere:
                    listeners[key] = elsewhere.submit(cls, flat_space).result()
            listeners[key]._assign(normalization.scalings(source, flat_space))
        return listeners[key]

    def __call__(self, source: normalization.RunningNorm) -> None:
        try:
            self._assign(normalization.scalings(source, self._flat_space))
        except (TypeError, ValueError):
            # The statistics are half set, or are for another space. NaN keeps a loss from using them unnoticed.
            for _, variable in self.variables.values():
                variable.assign(tf.fill(variable.shape, np.nan))

    def _assign(self, scalings: Sequence[normalization.Scaling] | None) -> None:
        for number, (offset, variable) in self.variables.items():
            shift, values = np.zeros(offset.shape, offset.dtype.name), np.empty(variable.shape, np.float32)
            values[0], values[1], values[2] = 0, 1, np.inf
            if scalings and (scaling := scalings[number]).mean is not None:
                values[0], values[1] = scaling.mean, scaling.factor
                values[2] = np.inf if scaling.clip is None else scaling.clip
                if scaling.offset is not None:
                    shift[...] = scaling.offset
                    values[0] += scaling.offset - shift
            offset.assign(shift)
            variable.assign(values)
