"""Runs a head's networks in the notebook's TensorFlow, fed exactly as the workers feed them."""

import math
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from nbrollout.policy import distributions, norm, plan, sampling
from nbrollout.policy.distributions import check_same_rows, rows_of
from nbrollout.policy.mlp import NumpyMLP
from nbrollout.policy.networks import Architecture, NetworkSender
from nbrollout.spaces import Layout, leaves_of

# Beside the heads and not in them, so that a head can still be copied, or sent to a worker.
_networks: weakref.WeakKeyDictionary[Any, dict[str, NetworkSender]] = weakref.WeakKeyDictionary()


@tf.autograph.experimental.do_not_convert
def distribution(head: Any, observations: Any, state: Any) -> distributions.Distribution:
    with tf.init_scope():
        architecture, sampler = _settled(head)
    outputs, lead = _run(head, architecture, observations, state)
    widths = map(math.prod, architecture.outputs[: len(outputs) - len(_state_shapes(head))])
    output = tf.concat([tf.reshape(each, [-1, width]) for each, width in zip(outputs, widths)], 1)
    if isinstance(sampler, sampling.CategoricalSampler):
        return distributions.Discrete(lead, sampler.choices, output, from_logits=sampler.from_logits)
    if isinstance(sampler, sampling.EpsilonSampler):
        epsilon, count = _tensor(head.epsilon), output.shape[1]
        chances = epsilon / count + (1 - epsilon) * tf.one_hot(tf.argmax(output, 1), count)
        return distributions.Discrete(lead, sampler.choices, chances, from_logits=False)
    assert isinstance(sampler, sampling.GaussianSampler)
    mean, log_std = tf.split(output, 2, 1) if sampler.log_std is None else (output, _tensor(head.log_std))
    if sampler.bounds is None:
        return distributions.Normal(lead, sampler.shape, mean, log_std)
    return distributions.SquashedNormal(lead, sampler.shape, mean, log_std, sampler.bounds)


@tf.autograph.experimental.do_not_convert
def value(head: Any, observations: Any, state: Any) -> Any:
    if head.critic is None:
        raise ValueError("This head has no critic. Give it one: critic=, or policy.critic = ...")
    with tf.init_scope():
        architecture = _architecture(head, "critic", head.critic)
    if math.prod(shape := architecture.outputs[0]) != 1:
        raise ValueError(f"The critic's output has shape {(None, *shape)}, but a value needs (None, 1).")
    outputs, lead = _run(head, architecture, observations, state)
    return tf.reshape(outputs[0], lead)


def reads_log_std(head: Any) -> bool:
    """Whether it is a Gaussian whose network leaves the log-std to `head.log_std`."""
    return getattr(_settled(head)[1], "log_std", None) is not None


def _settled(head: Any) -> tuple[Architecture, sampling.Sampler]:
    architecture = _architecture(head, "network", head.net)
    outputs = architecture.outputs[: len(architecture.outputs) - len(_state_shapes(head))]
    return architecture, plan.sampler_for(head, outputs, architecture.softmax, Layout(head.action_space))


def _architecture(head: Any, role: str, net: Any) -> Architecture:
    if isinstance(net, NumpyMLP):
        raise TypeError(f"The {role} is a NumpyMLP, which TensorFlow can't differentiate. Use a Keras model.")
    if head.observation_space is None or head.action_space is None:
        raise ValueError(
            "This head doesn't know its spaces yet. Make a pool with it first, or set its observation_space and "
            "action_space."
        )
    senders = _networks.setdefault(head, {})
    if role not in senders:
        senders[role] = NetworkSender(f"The {role}", "tensorflow")
    return senders[role].architecture(
        net, Layout(head.observation_space), plan.initial_state(head.state), is_critic=role == "critic"
    )


def _state_shapes(head: Any) -> list[tuple[int, ...]]:
    with tf.init_scope():
        return [] if head.state is None else [part.shape for part in leaves_of(plan.initial_state(head.state))]


def _run(head: Any, architecture: Architecture, observations: Any, state: Any) -> tuple[list[Any], list[Any]]:
    """The network's outputs with one leading axis, and the sizes of the observations' leading axes."""
    layout, feeds = Layout(head.observation_space), architecture.traced.signature.feeds
    given = [(layout._part(observations, e, "observations"), e.shape, e.name("observations")) for e in layout.leaves]
    if architecture.reads_state:
        shapes, parts = _state_shapes(head), [] if state is None else leaves_of(state)
        if len(parts) != len(shapes):
            raise ValueError('This head is recurrent, so it needs each row\'s state: state=batch.extras["state"].')
        given += [(part, shape, "state") for part, shape in zip(parts, shapes)]
    statistics = {} if head.normalize is None else _Statistics.of(head.normalize, layout).variables
    tensors, leads = [], []
    for feed in feeds:
        part, shape, name = given[feed.source]
        rows, lead = rows_of(part, shape, name, tf.float32 if feed.source in statistics else feed.dtype)
        leads.append(lead)
        check_same_rows(name, lead, leads[0])
        if feed.source in statistics:
            mean, factor, clip = tf.unstack(statistics[feed.source])
            rows = tf.cast(tf.minimum(tf.maximum((rows - mean) * factor, -clip), clip), feed.dtype)
        tensors.append(tf.reshape(rows, [-1, *feed.shape]))
    function = architecture.traced.function
    return [tf.cast(output, tf.float32) for output in function(*tensors)], leads[0]


def _tensor(setting: Any) -> Any:
    is_variable = hasattr(setting, "numpy")
    return tf.reshape(tf.cast(setting if is_variable else np.asarray(setting), tf.float32), [-1])


class _Statistics:
    """A `RunningNorm`'s numbers in variables. As constants, they would stay as they were when a function was traced."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.variables = {
            number: tf.Variable(tf.zeros((3, *leaf.shape)), trainable=False)
            for number, leaf in enumerate(layout.leaves)
            if leaf.dtype.kind == "f" or leaf.dtype == np.uint8
        }

    @classmethod
    def of(cls, source: norm.RunningNorm, layout: Layout) -> "_Statistics":
        followers = norm.followers.setdefault(source, {})
        key = tuple((leaf.path, leaf.shape, leaf.dtype) for leaf in layout.leaves)
        with tf.init_scope():
            if key not in followers:
                # On this thread, a tf.function would take the variables for its own, and refuse them after one trace.
                with ThreadPoolExecutor(1) as elsewhere:
                    followers[key] = elsewhere.submit(cls, layout).result()
            followers[key]._assign(norm.scalings(source, layout))
        return followers[key]

    def __call__(self, source: norm.RunningNorm) -> None:
        try:
            self._assign(norm.scalings(source, self._layout))
        except (TypeError, ValueError):  # Half set, or set for another space. The next assignment may mend it.
            for variable in self.variables.values():
                variable.assign(tf.fill(variable.shape, np.nan))

    def _assign(self, scalings: Sequence[norm.Scaling] | None) -> None:
        for number, variable in self.variables.items():
            values = np.empty(variable.shape, np.float32)
            values[0], values[1], values[2] = 0, 1, np.inf
            if scalings and (scaling := scalings[number]).mean is not None:
                values[0], values[1] = scaling.mean, scaling.factor
                values[2] = np.inf if scaling.clip is None else scaling.clip
            variable.assign(values)
