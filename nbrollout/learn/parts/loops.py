"""Runs a gradient step over minibatches, under XLA or as a plain graph.

The two round differently, so the choice follows from the step's graph and never from a timing: a seeded run repeats.
"""

import contextlib
import copy
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from nbrollout.core import shortcuts
from nbrollout.engines.litert.convert import quietly
from nbrollout.engines.tensorflow.call_options import called_with
from nbrollout.engines.tensorflow.digests import digest
from nbrollout.engines.tensorflow.tracing import fresh_functions, nodes_of, reader_of, variables_of
from nbrollout.learn.parts import captured, kernels
from nbrollout.learn.parts.in_order import in_order, plain_graph_options
from nbrollout.learn.parts.rewrites import for_xla_on_cpu
from nbrollout.learn.parts.step_forms import StepForm, form_of
from nbrollout.platform import interrupts, threads
from nbrollout.policy.heads import losses

T = TypeVar("T")
GradientStep = Callable[[Any], dict[str, Any]]

_SECONDS_PER_CALL = 0.25
"""TensorFlow doesn't notice an interrupt during a call, so a long update is made in calls of about this length."""
_SLOW_UNDER_XLA = ("Conv", "Pool", "BatchMatMul", "Einsum")
"""XLA runs the step of a dense or recurrent network in half the time of a plain graph, and a convolution's in up to 40
times as long. Attention is left to the plain graph too, which is the smaller risk."""
_MAX_XLA_WORK = 1e9
"""In a step whose variables' size times its rows is above this, the time goes to products that XLA can't speed up."""
_NO_COMPILER = ("libdevice", "JIT compilation failed")
"""Without CUDA's libdevice, TensorFlow can't build some of its own operations for a GPU, such as the power in Adam."""

_MAX_KEPT = 16
_MAX_KEPT_NUMBERS = 1 << 22

_each = tf.nest.map_structure


class _KeptLoop(NamedTuple):
    """A loop for XLA, with its traced step and the variables that those two must keep alive."""

    graph: Any
    step: Any
    variables: list[Any]
    compiled_for: set[tuple[int, int]]
    places: dict[Any, list[int]]
    """For each form of step that is known to give this graph, where the `variables` are among that form's."""


_kept: dict[Any, _KeptLoop] = {}
"""By the step's digest. A step that differs only in its variables, as for a new network of the same shape, then needs
no compilation. That also keeps memory flat over many runs, because TensorFlow never frees what XLA has compiled.
"""
_kept_lock = threading.Lock()


class StepLoop:
    """One graph that runs `step` for any span of minibatches of one size."""

    def __init__(self, step: GradientStep, data: Any, size: int, *, allows_xla: bool, number: int = 0) -> None:
        """`number` counts the loops that were made for this step before."""
        self._python_step = step
        self._number = number
        self._size = size
        self._layout = _layout_of(data)
        self._data_specs = _each(lambda part: tf.TensorSpec((None, *part.shape[1:]), part.dtype), data)
        self._seconds_per_step = math.inf
        self._device: str | None = None
        self._build(uses_xla=allows_xla)

    def _build(self, *, uses_xla: bool, may_rewrite: bool = True) -> None:
        self.uses_xla = uses_xla
        self._rewrites = uses_xla and may_rewrite and shortcuts.REWRITTEN_STEP.is_on
        self._options = None if uses_xla else plain_graph_options()
        self._lengths = 0, 0
        """XLA compiles for each shape, so the data and the rows are padded to these lengths."""
        self._compiled_for: set[tuple[int, int]] = set()
        minibatch = _each(lambda spec: tf.TensorSpec((self._size, *spec.shape[1:]), spec.dtype), self._data_specs)
        with interrupts.never_lost(), kernels.joining(self._rewrites):
            form = form_of(self._python_step) if uses_xla else None
            if form and self._reuse(form):
                return
            with self._watching():
                self._step = _traced(self._python_step, minibatch, self._number, for_xla=uses_xla)
            self._note_parts(self._step, variables_of(self._step))
            if not uses_xla:
                self._graph = self._new_graph()
                return

            numbers = sum(math.prod(variable.shape) for variable in self._variables)
            devices = {variable.handle.device for variable in self._variables}
            is_unfit = any(map(_is_unfit_for_xla, nodes_of(self._step))) or _has_open_call(self._step)
            # XLA's code runs on one device, and can't reach variables on another.
            if is_unfit or self._size * numbers > _MAX_XLA_WORK or len(devices) > 1:
                self._build(uses_xla=False)
                return
            self._device = next(iter(devices), None)
            may_share = numbers < _MAX_KEPT_NUMBERS and _can_swap_captures(self._step)
            self._graph = self._shared_graph(form) if may_share else self._new_graph()

    def _note_parts(self, step: Any, variables: list[Any]) -> None:
        self._variables = variables
        self._read_variables = reader_of(variables)
        self._zeros = dict.fromkeys(step.structured_outputs, tf.zeros(()))

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Notes what the step fixes as it is traced in this block, for `is_outdated`."""
        with losses.watching() as self._has_head_changed, captured.watching(self._python_step) as self._has_changed:
            yield

    def _reuse(self, form: StepForm) -> bool:
        """Takes a kept loop without tracing the step, if one is known for its form."""
        name = self._name_of(form)
        with _kept_lock:
            key = next((key for key, entry in _kept.items() if name in entry.places), None)
            if key is None:
                return False
            entry = _kept[key] = _kept.pop(key)
        shortcuts.REUSED_TRACES.uses += 1
        with self._watching():
            form.watch()
        self._note_parts(entry.step, [form.variables[place] for place in entry.places[name]])
        self._device = self._variables[0].handle.device
        self._compiled_for = entry.compiled_for
        self._graph = _over(entry.graph, {id(e.handle): own.handle for e, own in zip(entry.variables, self._variables)})
        return True

    def _name_of(self, form: StepForm) -> Any:
        return form.key, self._size, repr(self._layout), self._rewrites

    def _new_graph(self) -> Any:
        step = self._step  # The graph may be kept, and mustn't keep this loop alive.
        if not self.uses_xla:
            step = in_order(step)
        elif self._rewrites and self._device and "CPU" in self._device:
            step = for_xla_on_cpu(step)
        numbers = self._size * sum(math.prod(spec.shape[1:]) for spec in tf.nest.flatten(self._data_specs))
        index = tf.TensorSpec((), tf.int32)
        indices = tf.TensorSpec((None, self._size), tf.int32)
        signature = self._data_specs, indices, index, index, dict.fromkeys(self._zeros, tf.TensorSpec(()))

        def loop(*arguments: Any) -> Any:
            data, rows, start, stop, sums = tf.nest.pack_sequence_as(signature, arguments)

            def body(at: Any, sums: Any) -> Any:
                figures = step(kernels.joined(partial(_minibatch, data, rows, at), numbers))
                return at + 1, {name: sums[name] + tf.cast(figures[name], tf.float32) for name in sums}

            return tf.while_loop(lambda at, _: at < stop, body, (start, sums), parallel_iterations=1)[1]

        function = tf.function(loop, jit_compile=self.uses_xla, autograph=False)
        return function.get_concrete_function(*tf.nest.flatten(signature))

    def _shared_graph(self, form: StepForm | None) -> Any:
        key = digest(self._step), repr(self._layout), self._device, *self._zeros, self._rewrites
        with _kept_lock:
            entry = _kept.pop(key, None) or _KeptLoop(self._new_graph(), self._step, self._variables, set(), {})
            _kept[key] = entry  # The one that was used longest ago comes first.
            if len(_kept) > _MAX_KEPT:
                del _kept[next(iter(_kept))]
        self._compiled_for = entry.compiled_for
        place_of = {id(each): place for place, each in enumerate(form.variables if form else ())}
        if form and all(id(each) in place_of for each in self._variables):
            entry.places[self._name_of(form)] = [place_of[id(each)] for each in self._variables]
        return _over(entry.graph, dict(zip(map(id, entry.step.captured_inputs), self._step.captured_inputs)))

    def is_outdated(self) -> bool:
        """Whether something that the trace has fixed has changed since."""
        return self._has_changed() or self._has_head_changed()

    def takes(self, data: Any) -> bool:
        """Whether the data has the entries that the step was traced for. A callback may have turned a mask on."""
        return bool(_layout_of(data) == self._layout)

    def run(self, data: Any, rows: np.ndarray) -> dict[str, float]:
        """Runs every minibatch, or none if it is interrupted or fails, and gives the means of the step's figures."""
        try:
            return self._run(data, rows)
        except tf.errors.OpError as error:
            if self._rewrites:  # XLA may still compile the step as it is written.
                warning = ""
            elif self.uses_xla:  # If the fault is the step's own, the plain graph raises it again.
                self._device = None
                warning = "XLA can't compile this training step, so it runs as a plain graph."
            elif self._device is None and any(words in error.message for words in _NO_COMPILER):
                self._device = "/CPU:0"
                warning = "CUDA's libdevice is missing, so this training step runs on the CPU."
            else:
                raise
        self._build(uses_xla=self._rewrites, may_rewrite=False)
        means = self.run(data, rows)
        if warning:
            warnings.warn(warning, RuntimeWarning, 3)
        return means

    def _run(self, data: Any, rows: np.ndarray) -> dict[str, float]:
        tensors = self._tensors(data, rows)
        if self._lengths not in self._compiled_for:
            self._compile(tensors)
        sums = self._zeros
        start = 0
        before = self._read_variables()  # This copies nothing, until a step writes to a variable.
        try:
            while start < len(rows):
                stop = min(len(rows), start + max(1, int(_SECONDS_PER_CALL / self._seconds_per_step)))
                began = perf_counter()
                sums = self._call(self._graph, tensors, start, stop, sums)
                means = {name: float(total) / len(rows) for name, total in sums.items()}
                self._seconds_per_step = (perf_counter() - began) / (stop - start)
                start = stop
                interrupts.poll()
        except (KeyboardInterrupt, tf.errors.OpError):
            with interrupts.put_off():
                for variable, value in zip(self._variables, before):
                    variable.assign(value)
            raise
        return means

    def _compile(self, tensors: tuple[Any, Any]) -> None:
        """Runs no steps, on copies of the variables: after Stop, the call goes on while the real ones may change."""
        if not _can_swap_captures(self._graph):
            return  # The first real call then compiles, and Stop has to wait for that.
        copies = {}
        for variable in self._variables:
            with tf.device(variable.handle.device):
                copies[id(variable.handle)] = tf.Variable(variable.read_value())

        def run_no_steps() -> None:
            graph = _over(self._graph, {address: each.handle for address, each in copies.items()})
            _each(float, self._call(graph, tensors, 0, 0, self._zeros))

        with quietly():  # XLA logs as it compiles, whatever TensorFlow's log level is.
            _open_to_interrupts(run_no_steps)
        self._compiled_for.add(self._lengths)

    def _call(self, graph: Any, tensors: tuple[Any, Any], start: int, stop: int, sums: Any) -> Any:
        with tf.device(self._device) if self._device else contextlib.nullcontext(), called_with(self._options):
            return _called(graph, tf.nest.flatten((*tensors, tf.constant(start), tf.constant(stop), sums)))

    def _tensors(self, data: Any, rows: np.ndarray) -> tuple[Any, Any]:
        if self.uses_xla:
            longest = max(map(len, tf.nest.flatten(data)))
            self._lengths = _grown(self._lengths[0], longest), _grown(self._lengths[1], len(rows))
        return _each(lambda part: _padded(part, self._lengths[0]), data), _padded(rows, self._lengths[1])


def _traced(step: GradientStep, specs: Any, number: int, *, for_xla: bool) -> Any:
    """The gradient of a branch or a loop is traced in another form for XLA."""

    def on_rows(rows: Any) -> dict[str, Any]:  # Any other arguments of the step keep their defaults.
        graph = tf.compat.v1.get_default_graph()
        if graph.seed is not None and number:  # Under one seed, every trace would draw the same noise as the first.
            graph.seed = int(np.random.SeedSequence([abs(int(graph.seed)), number]).generate_state(1)[0])
        with fresh_functions():
            return step(rows)

    try:
        return tf.function(on_rows, jit_compile=for_xla, autograph=False).get_concrete_function(specs)
    except TypeError:  # Python's `if`, `while` or `for` on a tensor needs AutoGraph, which is slow and so comes second.
        pass
    return tf.function(on_rows, jit_compile=for_xla).get_concrete_function(specs)


def _minibatch(data: Any, rows: Any, at: Any) -> Any:
    chosen = tf.gather(rows, at)
    return _each(lambda part: tf.gather(part, chosen), data)


def _is_unfit_for_xla(node: Any) -> bool:
    """XLA drops the checks of `tf.debugging`, and ignores the seeds of the `tf.random` functions that keep a state."""
    is_ignored = node.op in ("Assert", "CheckNumerics") or "seed2" in node.attr
    return is_ignored or any(word in node.op for word in _SLOW_UNDER_XLA)


def _has_open_call(step: Any) -> bool:
    """Whether it calls a function that was traced for batches of any size, as a loaded SavedModel's is.

    XLA would compile the gradient of such a call again for every minibatch.
    """
    calls = [each for each in step.graph.get_operations() if each.type.endswith("PartitionedCall")]
    return any(each.dtype.is_floating and not each.shape.is_fully_defined() for call in calls for each in call.outputs)


def _can_swap_captures(graph: Any) -> bool:
    """TensorFlow doesn't document this method. Without it, each network's step is compiled for itself."""
    return hasattr(graph, "set_external_captures")


def _over(graph: Any, replacements: dict[int, Any]) -> Any:
    """The same compiled graph with other captured tensors, which are given by the `id` of those that they replace."""
    other = copy.copy(graph)
    other.set_external_captures([replacements.get(id(each), each) for each in graph.captured_inputs])
    return other


def _called(graph: Any, inputs: list[Any]) -> Any:
    """The public call first checks the type of each input, which takes as long as several steps of a small network."""
    try:
        return graph._call_flat(inputs, graph.captured_inputs)
    except (AttributeError, TypeError):
        return graph(*inputs)


def _open_to_interrupts(function: Callable[..., T], *arguments: Any) -> T:
    """Runs a TensorFlow call on a thread, so that Stop works at once. The call then finishes in the background."""
    if threads.is_in_job():  # No interrupt comes here, and a job that has ended must leave no thread behind.
        return function(*arguments)
    thread = ThreadPoolExecutor(1, "nbrollout_compile")
    future = thread.submit(function, *arguments)
    thread.shutdown(wait=False)
    while not wait([future], 0.1).done:  # On Windows, no interrupt ends a wait that has no time limit.
        pass
    return future.result()


def _layout_of(data: Any) -> Any:
    return _each(lambda part: (part.shape[1:], part.dtype.name), data)


def _padded(part: np.ndarray, length: int) -> Any:
    missing = length - len(part)
    return tf.constant(np.pad(part, [(0, missing), *[(0, 0)] * (part.ndim - 1)]) if missing > 0 else part)


def _grown(had: int, needed: int) -> int:
    return had if needed <= had else max(needed, 2 * had)
