"""Runs a gradient step over minibatches in the notebook: under XLA or as a plain graph, whichever is faster.

XLA runs a small dense network's step in half the time of a plain graph, and a convolution's in up to 40 times as long.
"""

import copy
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from nbrollout.platform import interrupts
from nbrollout.policy import tf_heads
from nbrollout.policy.engines.litert.convert import quietly
from nbrollout.policy.engines.tensorflow.tracing import digest, operation_kinds, reader_of, variables_of

T = TypeVar("T")
GradientStep = Callable[[Any], dict[str, Any]]

_SECONDS_PER_CALL = 0.25
"""TensorFlow doesn't notice an interrupt during a call, so a long update is made in calls of about this length."""
_TRIAL_STEPS, _TRIAL_REPEATS, _TRIAL_SECONDS = 4, 4, 0.2
_FAST_ENOUGH = 1e-3
"""Below this many seconds per step, XLA is kept untested: a plain graph takes as long just to call its operations."""
_SMALL_WORK, _COSTLY_OPERATIONS = 3e7, ("Conv", "Pool", "While", "BatchMatMul", "Einsum")
"""A step is small if its variables' size times its rows is below the first, and it has none of the second."""
_CLEARLY_SLOWER = 1.25
"""XLA and a plain graph round differently. If small differences in time chose between them, runs wouldn't repeat."""

_MAX_KEPT, _MAX_KEPT_NUMBERS = 8, 1 << 22

_each = tf.nest.map_structure
_kept: dict[Any, tuple[Any, Any, list[Any]]] = {}
"""Loops for XLA by their step's digest: each with its traced step, and the variables that those two must keep alive.

A step that differs only in its variables, as for a new network of the same shape, then needs no compilation.
"""


def choose_loop(step: GradientStep, data: Any, rows: np.ndarray, *, try_xla: bool) -> "StepLoop":
    """Builds the loop for this step. If XLA is allowed, it is kept unless timing shows it to be clearly slower."""
    if not try_xla:
        return StepLoop(step, data, rows.shape[1], uses_xla=False)
    xla = StepLoop(step, data, rows.shape[1], uses_xla=True)
    try:
        xla_seconds = xla.trial(data, rows, is_timed=not xla.is_small)
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
        if "XLA" not in error.message.upper():
            raise
        warnings.warn("XLA can't compile this training step, so it runs as a plain graph.", RuntimeWarning, 3)
        return StepLoop(step, data, rows.shape[1], uses_xla=False)
    if xla.is_small or xla_seconds < _FAST_ENOUGH:
        return xla
    plain = StepLoop(step, data, rows.shape[1], uses_xla=False)
    return plain if xla_seconds > _CLEARLY_SLOWER * plain.trial(data, rows) else xla


class StepLoop:
    """One graph that runs `step` for any span of minibatches of one size."""

    def __init__(self, step: GradientStep, data: Any, size: int, *, uses_xla: bool) -> None:
        self.uses_xla = uses_xla
        self._form = _form_of(data)
        self._seconds_per_step = math.inf
        self._lengths = 0, 0
        """XLA compiles for each shape, so the data and the rows are padded to these lengths."""
        self._compiled_for: tuple[int, int] | None = None

        def specs(rows: int | None) -> Any:
            return _each(lambda part: tf.TensorSpec((rows, *part.shape[1:]), part.dtype), data)

        def loop(*arguments: Any) -> Any:
            data, rows, start, stop, sums = tf.nest.pack_sequence_as(signature, arguments)

            def body(at: Any, sums: Any) -> Any:
                figures = traced(_each(lambda part: tf.gather(part, rows[at]), data))
                return at + 1, {name: sums[name] + tf.cast(figures[name], tf.float32) for name in sums}

            return tf.while_loop(lambda at, _: at < stop, body, (start, sums), parallel_iterations=1)[1]

        with interrupts.never_lost():
            with tf_heads.watching() as self.is_outdated:
                traced = tf.function(step, jit_compile=uses_xla, autograph=False).get_concrete_function(specs(size))
            self._variables, kinds = variables_of(traced), operation_kinds(traced)
            self._read_variables = reader_of(self._variables)
            numbers = sum(math.prod(variable.shape) for variable in self._variables)
            is_costly = any(word in kind for kind in kinds for word in _COSTLY_OPERATIONS)
            self.is_small = size * numbers < _SMALL_WORK and not is_costly
            """XLA wins on such a step. On a busy machine, timing it could choose wrongly and change a seeded run."""
            self._zeros = dict.fromkeys(traced.structured_outputs, tf.zeros(()))
            index, indices = tf.TensorSpec((), tf.int32), tf.TensorSpec((None, size), tf.int32)
            # TensorFlow's older random functions keep their state in the compiled code, which mustn't be shared.
            may_share = (
                uses_xla
                and numbers < _MAX_KEPT_NUMBERS
                and not any("Random" in k and "Stateless" not in k for k in kinds)
            )
            key = may_share and (digest(traced), repr(self._form), *self._zeros)
            if key in _kept:
                graph, earlier, _ = _kept[key]
                self._graph = _over(graph, dict(zip(map(id, earlier.captured_inputs), traced.captured_inputs)))
                return
            signature = specs(None), indices, index, index, dict.fromkeys(self._zeros, tf.TensorSpec(()))
            function = tf.function(loop, jit_compile=uses_xla, autograph=False)
            self._graph = function.get_concrete_function(*tf.nest.flatten(signature))
            if key:
                _kept[key] = self._graph, traced, self._variables
            if len(_kept) > _MAX_KEPT:
                del _kept[next(iter(_kept))]

    def takes(self, data: Any) -> bool:
        """Whether the data has the entries that the step was traced for. A callback may have turned a mask on."""
        return bool(_form_of(data) == self._form)

    def run(self, data: Any, rows: np.ndarray) -> dict[str, float]:
        """Runs every minibatch, or none if it is interrupted, and gives the means of the step's figures."""
        tensors = self._tensors(data, rows)
        if self._compiled_for != self._lengths:
            self._compile(self._on_copies(), tensors)
        sums, start = self._zeros, 0
        before = self._read_variables()  # This copies nothing, until a step writes to a variable.
        try:
            while start < len(rows):
                stop = min(len(rows), start + max(1, int(_SECONDS_PER_CALL / self._seconds_per_step)))
                began = perf_counter()
                sums = _call(self._graph, tensors, start, stop, sums)
                means = {name: float(total) / len(rows) for name, total in sums.items()}
                self._seconds_per_step, start = (perf_counter() - began) / (stop - start), stop
        except KeyboardInterrupt:
            with interrupts.put_off():
                for variable, value in zip(self._variables, before):
                    variable.assign(value)
            raise
        return means

    def trial(self, data: Any, rows: np.ndarray, *, is_timed: bool = True) -> float:
        """Compiles, and measures the seconds per step. It runs on copies of the variables, so it trains nothing."""
        graph = self._on_copies()
        self._compile(graph, self._tensors(data, rows))
        count, spent = 1, 0.0
        for repeat in range(1, _TRIAL_REPEATS * is_timed + 1):
            # Other numbers each time, because XLA compiles some steps again whenever their data changes.
            tensors = self._tensors(_each(lambda part, by=repeat: np.roll(part, by, 0), data), np.roll(rows, repeat))
            seconds = _open_to_interrupts(self._timed, graph, tensors, count)
            self._seconds_per_step, spent = min(self._seconds_per_step, seconds / count), spent + seconds
            if spent > (_TRIAL_SECONDS if repeat > 1 else 10 * _TRIAL_SECONDS):
                break
            count = min(_TRIAL_STEPS, len(rows)) if seconds < _TRIAL_SECONDS / 10 else 1
        return self._seconds_per_step

    def _compile(self, graph: Any, tensors: tuple[Any, Any]) -> None:
        with quietly():  # XLA logs as it compiles, whatever TensorFlow's log level is.
            _open_to_interrupts(self._timed, graph, tensors, 0)
        self._compiled_for = self._lengths

    def _timed(self, graph: Any, tensors: tuple[Any, Any], count: int) -> float:
        began = perf_counter()
        _each(float, _call(graph, tensors, 0, count, self._zeros))
        return perf_counter() - began

    def _on_copies(self) -> Any:
        """The same compiled graph, over copies of its variables."""
        copies = {id(each.handle): tf.Variable(each.read_value()) for each in self._variables}
        graph = _over(self._graph, {address: each.handle for address, each in copies.items()})
        graph.copies = copies  # A handle doesn't keep its variable alive.
        return graph

    def _tensors(self, data: Any, rows: np.ndarray) -> tuple[Any, Any]:
        if self.uses_xla:
            longest = max(map(len, tf.nest.flatten(data)))
            self._lengths = _grown(self._lengths[0], longest), _grown(self._lengths[1], len(rows))
        return _each(lambda part: _padded(part, self._lengths[0]), data), _padded(rows, self._lengths[1])


def _call(graph: Any, tensors: tuple[Any, Any], start: int, stop: int, sums: Any) -> Any:
    """Calls a loop's graph. The public way would first spend a millisecond on matching the arguments' types."""
    arguments = tf.nest.flatten((*tensors, tf.constant(start), tf.constant(stop), sums))
    return graph._call_flat(arguments, graph.captured_inputs)


def _over(graph: Any, replacements: dict[int, Any]) -> Any:
    """The same compiled graph with other captured tensors, which are given by the `id` of those that they replace."""
    other = copy.copy(graph)
    other.set_external_captures([replacements.get(id(each), each) for each in graph.captured_inputs])
    return other


def _open_to_interrupts(function: Callable[..., T], *arguments: Any) -> T:
    """Runs a TensorFlow call on a thread, so that Stop works at once. The call then finishes in the background."""
    thread = ThreadPoolExecutor(1, "nbrollout_trial")
    future = thread.submit(function, *arguments)
    thread.shutdown(wait=False)
    while not wait([future], 0.1).done:  # On Windows, no interrupt ends a wait that has no time limit.
        pass
    return future.result()


def _form_of(data: Any) -> Any:
    return _each(lambda part: (part.shape[1:], part.dtype.name), data)


def _padded(part: np.ndarray, length: int) -> Any:
    missing = length - len(part)
    return tf.constant(np.pad(part, [(0, missing), *[(0, 0)] * (part.ndim - 1)]) if missing > 0 else part)


def _grown(had: int, needed: int) -> int:
    return had if needed <= had else max(needed, 2 * had)
