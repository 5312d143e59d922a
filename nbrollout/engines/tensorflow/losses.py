"""Runs a head's network or critic for a loss in TensorFlow, on exactly the inputs that a worker would give it."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from nbrollout.core.spaces import FlatSpace
from nbrollout.engines import scaling
from nbrollout.engines.base import Architecture, Differentiator, NetworkCall, NetworkInput, NetworkRun
from nbrollout.engines.scaling import Scaling, ScalingSource
from nbrollout.engines.tensorflow.ops import TensorFlowOps, check_same_rows, reshape, rows_of
from nbrollout.engines.tensorflow.tracing import traced_of

_Result = TypeVar("_Result")

_MAX_UNROLLED_STEPS = 32
"""In a graph, a longer sequence becomes a loop, which compiles faster but runs more slowly."""


class TensorFlowDifferentiator(Differentiator):
    """Its results work in a `GradientTape`, and inside a `tf.function`."""

    ops: Any = TensorFlowOps()

    def run(self, architecture: Architecture, call: NetworkCall) -> NetworkRun:
        traced = traced_of(architecture)
        # Inside a training step, the network is traced again with that step's batch size. With an unknown size, XLA
        # would compile its gradient again for every minibatch.
        return run_as(traced.inline if tf.inside_function() else traced.function, architecture, call)

    @tf.autograph.experimental.do_not_convert
    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        return function(*arguments)

    def untraced(self) -> AbstractContextManager[Any]:
        return tf.init_scope()

    def follow(self, normalize: ScalingSource, space: FlatSpace) -> None:
        NormVariables.of(normalize, space)


DIFFERENTIATOR = TensorFlowDifferentiator()


def run_as(function: Callable[..., list[Any]], architecture: Architecture, call: NetworkCall) -> NetworkRun:
    """`function` takes a tensor for each of the trace's feeds, and gives the network's outputs."""
    feeds = traced_of(architecture).signature.feeds
    initial = call.initial_state
    inputs, lead = _observation_rows(call, feeds)

    def forward(rows: dict[int, Any], memory: list[Any]) -> list[Any]:
        sources = rows | dict(enumerate(memory, len(call.space.leaves)))
        tensors = [reshape(tf.cast(sources[feed.source], feed.dtype), [-1, *feed.shape]) for feed in feeds]
        return [tf.cast(output, tf.float32) for output in function(*tensors)]

    action_at, state_at = call.positions(len(architecture.outputs))
    parts = call.state_parts(architecture)
    given = [rows_of(part, each.shape, "state", tf.float32) for part, each in zip(parts, initial)]
    if call.first is not None and parts:
        outputs, parts = _unrolled(forward, call, inputs=inputs, lead=lead, given=given, state_at=state_at)
    else:
        for _, state_lead in given:
            check_same_rows("state", state_lead, lead)
        outputs = forward(inputs, [rows for rows, _ in given])
    own = [(outputs[at], architecture.outputs[at].shape) for at in action_at]
    return NetworkRun(own, None if call.value_at is None else outputs[call.value_at], parts, lead)


def _observation_rows(call: NetworkCall, feeds: Sequence[NetworkInput]) -> tuple[dict[int, Any], list[Any]]:
    """The normalised leaves that the network takes, by index, with one leading axis; and the sizes that those had."""
    flat_space = call.space
    statistics = {} if call.normalize is None else NormVariables.of(call.normalize, flat_space).variables
    found = {}
    leads = []
    for feed in (feed for feed in feeds if feed.source < len(flat_space.leaves)):
        leaf = flat_space.leaves[feed.source]
        part = flat_space.part(call.observations, leaf, "observations")
        name = leaf.name("observations")
        # Whole numbers that the network takes as such are never scaled, and float32 would round large ones.
        is_scaled = feed.source in statistics and "float" in feed.dtype
        offset, numbers = statistics[feed.source] if is_scaled else (None, None)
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
    forward: Callable[[dict[int, Any], list[Any]], list[Any]],
    call: NetworkCall,
    *,
    inputs: dict[int, Any],
    lead: list[Any],
    given: list[tuple[Any, list[Any]]],
    state_at: list[int],
) -> tuple[list[Any], list[Any]]:
    """Runs the steps in order. It returns the outputs of all rows, and the state that each started from."""
    initial = call.initial_state
    flags, memory = call.sequence_start(DIFFERENTIATOR.ops, lead, given)
    steps = lead[0]
    # The state that was given already allows for an episode that begins in the first step.
    resets = tf.logical_and(flags, tf.range(steps)[:, None] > 0)
    by_step = {at: tf.reshape(rows, [*lead, *rows.shape[1:]]) for at, rows in inputs.items()}

    def step(memory: list[Any], row: tuple[dict[int, Any], Any]) -> tuple[list[Any], list[Any]]:
        before = [tf.where(tf.reshape(row[1], [-1] + [1] * each.ndim), each, old) for each, old in zip(initial, memory)]
        outputs = forward(row[0], before)
        return [tf.reshape(outputs[at], tf.shape(old)) for at, old in zip(state_at, before)], outputs + before

    if isinstance(steps, int) and (steps <= _MAX_UNROLLED_STEPS or not tf.inside_function()):
        results = []
        each_step = {at: tf.unstack(part) for at, part in by_step.items()}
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
            if isinstance(leaf.space, spaces.Box)
        }
        """For each leaf that may be scaled: the offset, in the leaf's own precision; and the mean, factor and clip."""

    @classmethod
    def of(cls, source: ScalingSource, flat_space: FlatSpace) -> "NormVariables":
        listeners = scaling.listeners.setdefault(source, {})
        key = tuple((leaf.path, leaf.shape, leaf.dtype) for leaf in flat_space.leaves)
        with tf.init_scope():
            if key not in listeners:
                # A tf.function refuses new variables after its first trace, but only sees those made on its thread.
                with ThreadPoolExecutor(1) as elsewhere:
                    listeners[key] = elsewhere.submit(cls, flat_space).result()
            found = listeners[key]
            assert isinstance(found, cls)
            found._assign(source._scalings(flat_space))
        return found

    def __call__(self, source: ScalingSource) -> None:
        try:
            self._assign(source._scalings(self._flat_space))
        except (TypeError, ValueError):
            # The statistics are half set, or are for another space. NaN keeps a loss from using them unnoticed.
            for _, variable in self.variables.values():
                variable.assign(tf.fill(variable.shape, np.nan))

    def _assign(self, scalings: Sequence[Scaling] | None) -> None:
        for number, (offset, variable) in self.variables.items():
            shift = np.zeros(offset.shape, offset.dtype.name)
            values = np.empty(variable.shape, np.float32)
            values[0] = 0
            values[1] = 1
            values[2] = np.inf
            own = scalings[number] if scalings else None
            if own is not None and own.mean is not None:
                values[0] = own.mean
                values[1] = own.factor
                values[2] = np.inf if own.clip is None else own.clip
                if own.offset is not None:
                    shift[...] = own.offset
                    values[0] += own.offset - shift
            offset.assign(shift)
            variable.assign(values)
