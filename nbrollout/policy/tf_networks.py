"""Runs a head's network or critic in the notebook's TensorFlow, on exactly the inputs that a worker would give it."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nbrollout.policy import head_config, normalization
from nbrollout.policy.engines.base import Architecture
from nbrollout.policy.tf_distributions import check_same_rows, rows_of
from nbrollout.spaces import FlatSpace, leaves_of

_MAX_UNROLLED_STEPS = 32
"""In a graph, a longer sequence becomes a loop, which compiles faster but runs more slowly."""


class NetworkRun(NamedTuple):
    """What a network gave. Its tensors have the observations' leading axes, whose sizes are `lead`, merged into one."""

    action_outputs: list[tuple[Any, tuple[int, ...]]]
    """Each output that is neither the value nor the state, with the shape of one row of it."""
    value: Any
    """None unless the network is its own critic."""
    states: Any
    """The recurrent state that each row started from. These keep their leading axes."""
    lead: list[Any]


def run_network(
    head: Any, architecture: Architecture, observations: Any, state: Any, first: Any = None, *, is_critic: bool = False
) -> NetworkRun:
    """With `first`, the observations are `[steps, num_envs]`, and the state is carried from each step to the next."""
    with tf.init_scope():
        initial = [] if head.state is None else leaves_of(head_config.initial_state(head.state))
        value_at = None if is_critic else head_config.value_position(head, architecture)
    flat_space, feeds = FlatSpace(head.observation_space), architecture.traced.signature.feeds
    inputs, lead = _observation_rows(head, flat_space, feeds, observations)
    # Inside a training step, the network is traced again with that step's batch size. With an unknown size, XLA would
    # compile its gradient again for every minibatch.
    function = architecture.traced.inline if tf.inside_function() else architecture.traced.function

    def call(rows: dict[int, Any], memory: list[Any]) -> list[Any]:
        sources = rows | dict(enumerate(memory, len(flat_space.leaves)))
        tensors = [tf.reshape(tf.cast(sources[feed.source], feed.dtype), [-1, *feed.shape]) for feed in feeds]
        return [tf.cast(output, tf.float32) for output in function(*tensors)]

    kept = [at for at in range(len(architecture.outputs)) if at != value_at]
    state_at = [] if is_critic else kept[len(kept) - len(initial) :]
    parts = [] if state is None or not architecture.reads_state else leaves_of(state)
    if architecture.reads_state and len(parts) != len(initial):
        raise ValueError('This head is recurrent, so it needs each row\'s state: state=batch.extras["state"].')
    given = [rows_of(part, each.shape, "state", tf.float32) for part, each in zip(parts, initial)]
    if first is not None and parts:
        outputs, parts = _unrolled(call, inputs, lead, given, initial, first, state_at)
    else:
        for _, state_lead in given:
            check_same_rows("state", state_lead, lead)
        outputs = call(inputs, [rows for rows, _ in given])
    own = [(outputs[at], architecture.outputs[at].shape) for at in kept if at not in state_at]
    return NetworkRun(own, None if value_at is None else outputs[value_at], parts, lead)


def _observation_rows(
    head: Any, flat_space: FlatSpace, feeds: Any, observations: Any
) -> tuple[dict[int, Any], list[Any]]:
    """The normalised leaves that the network takes, by index, with one leading axis; and the sizes that those had."""
    statistics = {} if head.normalize is None else NormVariables.of(head.normalize, flat_space).variables
    found, leads = {}, []
    for feed in (feed for feed in feeds if feed.source < len(flat_space.leaves)):
        leaf = flat_space.leaves[feed.source]
        part, name = flat_space.part(observations, leaf, "observations"), leaf.name("observations")
        offset, numbers = statistics.get(feed.source, (None, None))
        rows, lead = rows_of(part, leaf.shape, name, feed.dtype if offset is None else offset.dtype)
        leads.append(lead)
        check_same_rows(name, lead, leads[0])
        if offset is not None:
            mean, factor, clip = tf.unstack(numbers)
            rows = (tf.cast(rows - offset, tf.float32) - mean) * factor
            rows = tf.minimum(tf.maximum(rows, -clip), clip)
        found[feed.source] = rows
    return found, leads[0]


def _unrolled(
    call: Callable[[dict[int, Any], list[Any]], list[Any]],
    inputs: dict[int, Any],
    lead: list[Any],
    given: list[tuple[Any, list[Any]]],
    initial: Sequence[np.ndarray],
    first: Any,
    state_at: list[int],
) -> tuple[list[Any], list[Any]]:
    """Runs the steps in order. It returns the outputs of all rows, and the state that each started from."""
    if len(lead) != 2:
        raise ValueError(
            f"With first=, the observations must be [steps, num_envs, ...], and not have {len(lead)} leading axes."
        )
    flags, first_lead = rows_of(first, (), "first", tf.bool)
    check_same_rows("first", first_lead, lead)
    steps, envs = lead
    memory = []
    for rows, state_lead in given:  # Of a whole `extras["state"]`, only the first step's is used.
        check_same_rows("state", state_lead, lead[-max(1, len(state_lead)) :])
        memory.append(rows[:envs])
    # The state that was given already allows for an episode that begins in the first step.
    resets = tf.logical_and(tf.reshape(flags, lead), tf.range(steps)[:, None] > 0)
    by_step = {at: tf.reshape(rows, [*lead, *rows.shape[1:]]) for at, rows in inputs.items()}

    def step(memory: list[Any], row: tuple[dict[int, Any], Any]) -> tuple[list[Any], list[Any]]:
        before = [tf.where(tf.reshape(row[1], [-1] + [1] * each.ndim), each, old) for each, old in zip(initial, memory)]
        outputs = call(row[0], before)
        return [tf.reshape(outputs[at], tf.shape(old)) for at, old in zip(state_at, before)], outputs + before

    if isinstance(steps, int) and (steps <= _MAX_UNROLLED_STEPS or not tf.inside_function()):
        results, each_step = [], {at: tf.unstack(part) for at, part in by_step.items()}
        for t, is_reset in enumerate(tf.unstack(resets)):
            memory, result = step(memory, ({at: parts[t] for at, parts in each_step.items()}, is_reset))
            results.append(result)
        stacked = [tf.stack(each) for each in zip(*results)]
    else:
        shapes = step(memory, tf.nest.map_structure(lambda part: part[0], (by_step, resets)))[1]
        stacked = tf.scan(lambda last, row: step(last[0], row), (by_step, resets), (memory, shapes))[1]
    count = len(stacked) - len(initial)
    return [tf.reshape(each, [-1, math.prod(each.shape[2:])]) for each in stacked[:count]], stacked[count:]


class NormVariables:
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
    def of(cls, source: normalization.RunningNorm, flat_space: FlatSpace) -> "NormVariables":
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
