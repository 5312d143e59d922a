"""Runs a LiteRT model whose weights are constants, in a worker that need not have imported TensorFlow."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbrollout.policy.engines.base import Network, NetworkInput
from nbrollout.policy.engines.litert.quiet import without_native_stderr

_has_announced = False


def indices_of(interpreter: Any) -> tuple[list[int], list[int]]:
    # `get_input_details` would take longer than loading a small graph does.
    return interpreter._interpreter.InputIndices().tolist(), interpreter._interpreter.OutputIndices().tolist()


def allocate(interpreter: Any) -> None:
    """Quietly, since the first interpreter of a process announces its CPU kernels."""
    global _has_announced
    with contextlib.nullcontext() if _has_announced else without_native_stderr():
        interpreter.allocate_tensors()
    _has_announced = True


class Runner:
    """One loaded graph. It calls LiteRT's native interpreter, as the Python wrapper costs as much as a small net."""

    def __init__(self, model: bytes, feeds: tuple[NetworkInput, ...]) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.interpreter = Interpreter(model_content=model, num_threads=1)
        inputs, self.outputs = indices_of(self.interpreter)
        self.inputs = list(zip(inputs, feeds))
        self._count = 0
        self._sized_inputs: list[tuple[int, int, tuple[int, ...], np.dtype]] = []

    def run(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        if len(leaves[0]) != self._count:
            self.resize(len(leaves[0]))
        native = self.interpreter._interpreter
        for index, source, shape, dtype in self._sized_inputs:
            leaf = np.asarray(leaves[source], dtype)
            native.SetTensor(index, leaf if leaf.shape == shape else leaf.reshape(shape))
        native.Invoke()
        return list(map(native.GetTensor, self.outputs))

    def resize(self, count: int) -> None:
        if count != self._count:
            for index, feed in self.inputs:
                self.interpreter.resize_tensor_input(index, [count, *feed.shape])
            allocate(self.interpreter)
            self._sized_inputs = [
                (at, each.source, (count, *each.shape), np.dtype(each.dtype)) for at, each in self.inputs
            ]
            self._count = count


class InPlaceCall(NamedTuple):
    """How compiled code runs a graph. The addresses hold until the graph is run on another number of rows."""

    invoke: Callable[[], None]
    input_address: int
    output_address: int


def in_place_call(network: Network, inputs: np.ndarray, outputs: np.ndarray) -> InPlaceCall | None:
    """For a dense network. None unless it is a graph that was last run from and to float32 arrays of these sizes."""
    interpreter = getattr(getattr(network, "__self__", None), "interpreter", None)
    if interpreter is None:
        return None
    tensors = [interpreter.tensor(indices[0])() for indices in indices_of(interpreter)]
    if [(each.dtype, each.size) for each in tensors] != [(np.float32, inputs.size), (np.float32, outputs.size)]:
        return None
    return InPlaceCall(interpreter._interpreter.Invoke, *[each.ctypes.data for each in tensors])


def side_by_side(runners: list[Runner], spans: list[slice]) -> Network:
    """Runs each set of weights on its own span of rows."""
    for runner, span in zip(runners, spans):
        runner.resize(span.stop - span.start)
    inputs, outputs, pairs = runners[0].inputs, runners[0].outputs, list(zip(runners, spans))

    def run(leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        fed = [(index, feed.take(leaves)) for index, feed in inputs]
        found = []
        for runner, span in pairs:
            native = runner.interpreter._interpreter
            for index, array in fed:
                native.SetTensor(index, array[span])
            native.Invoke()
            for index in outputs:
                found.append(native.GetTensor(index))
        return [np.concatenate(found[number :: len(outputs)]) for number in range(len(outputs))]

    return run
