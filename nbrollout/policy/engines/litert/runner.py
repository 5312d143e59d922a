"""Runs a converted network in LiteRT, in a worker that need not have imported TensorFlow."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nbrollout.policy.engines.base import DenseLayer, Network, NetworkChooser, NetworkInput, by_rows
from nbrollout.policy.engines.litert.quiet import without_native_stderr

ALIGNMENT = 64


class Constant(NamedTuple):
    """Says where one constant of the stepping graph comes from."""

    source: int
    """An index into the weights; or, past their end, into the outputs of the graph that prepares constants."""
    is_transposed: bool


@dataclass(frozen=True, eq=False)
class LiteGraph:
    """The `CompiledGraph` of a converted network: the two graphs that `split` made of it.

    `header` is the stepping graph's file up to its constants, which `load` appends. `prepare` is the preparing graph.
    """

    engine: ClassVar[str] = "litert"
    feeds: tuple[NetworkInput, ...]
    header: bytes = field(repr=False)
    constants: tuple[Constant, ...]
    prepare: bytes | None = field(repr=False)
    by_rows: bool
    dense_layers: tuple[DenseLayer, ...] = ()

    def load(self, weights: Sequence[np.ndarray]) -> Network:
        runner = self._runner(weights)
        return partial(by_rows, runner.run) if self.by_rows else runner.run

    def load_many(self, weights: Sequence[Sequence[np.ndarray]]) -> NetworkChooser:
        runners = [self._runner(each) for each in weights]

        def choose(owners: Sequence[int]) -> Network:
            starts = [row for row, owner in enumerate(owners) if self.by_rows or not row or owner != owners[row - 1]]
            spans = list(itertools.starmap(slice, itertools.pairwise([*starts, len(owners)])))
            return _side_by_side([runners[owners[start]] for start in starts], spans)

        return choose

    def frozen(self, weights: Sequence[np.ndarray]) -> "LiteGraph":
        """A graph whose `header` is a whole `.tflite` file, with the weights in it."""
        return LiteGraph(self.feeds, self._model(weights), (), None, self.by_rows)

    def to_record(self) -> dict[str, Any]:
        model, inputs = np.frombuffer(self.header, np.uint8), [feed._asdict() for feed in self.feeds]
        return {"engine": "litert", "model": model, "inputs": inputs, "by_rows": self.by_rows}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "LiteGraph":
        from nbrollout.archive import check_fits_in_memory  # A worker would otherwise load zipfile for nothing.

        feeds = [NetworkInput(int(e["source"]), tuple(map(int, e["shape"])), str(e["dtype"])) for e in record["inputs"]]
        graph = cls(tuple(feeds), record["model"].tobytes(), (), None, bool(record["by_rows"]))
        interpreter = graph._runner(()).interpreter
        subgraphs = range(interpreter._interpreter.NumSubgraphs())
        shapes = [tensor["shape"].tolist() for at in subgraphs for tensor in interpreter.get_tensor_details(at)]
        check_fits_in_memory(4 * sum(math.prod(map(abs, shape)) for shape in shapes), "its graph's tensors")
        return graph

    def _runner(self, weights: Sequence[np.ndarray]) -> "_Runner":
        return _Runner(self._model(weights), self.feeds)

    def _model(self, weights: Sequence[np.ndarray]) -> bytes:
        arrays = [*weights, *self._prepared(weights)]
        chunks: list[Any] = [self.header]
        for source, is_transposed in self.constants:
            array = np.ascontiguousarray(arrays[source].T if is_transposed else arrays[source])
            chunks += [array.data, bytes(-array.nbytes % ALIGNMENT)]
        # The kernels may read a little past a constant's end.
        return b"".join([*chunks, bytes(ALIGNMENT)])

    def _prepared(self, weights: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self.prepare is None:
            return []
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(model_content=self.prepare, num_threads=1, experimental_op_resolver_type=plain)
        interpreter.allocate_tensors()
        inputs, outputs = _indices(interpreter)
        for index, weight in zip(inputs, weights, strict=True):
            interpreter.set_tensor(index, weight)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]


def _indices(interpreter: Any) -> tuple[list[int], list[int]]:
    # `get_input_details` would take longer than loading a small graph does.
    return interpreter._interpreter.InputIndices().tolist(), interpreter._interpreter.OutputIndices().tolist()


class _Runner:
    """One loaded graph. It calls LiteRT's native interpreter, as the Python wrapper costs as much as a small net."""

    has_announced = False

    def __init__(self, model: bytes, feeds: tuple[NetworkInput, ...]) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.interpreter = Interpreter(model_content=model, num_threads=1)
        inputs, self.outputs = _indices(self.interpreter)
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
            # The first interpreter of a process announces its CPU kernels.
            with contextlib.nullcontext() if _Runner.has_announced else without_native_stderr():
                self.interpreter.allocate_tensors()
            _Runner.has_announced = True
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
    """None unless the network is a graph that was last run from and to float32 arrays of the size of these."""
    runner = getattr(network, "__self__", None)
    if not isinstance(runner, _Runner) or len(runner.inputs) != 1 or len(runner.outputs) != 1:
        return None
    tensors = [runner.interpreter.tensor(index)() for index in (runner.inputs[0][0], runner.outputs[0])]
    if [(each.dtype, each.size) for each in tensors] != [(np.float32, inputs.size), (np.float32, outputs.size)]:
        return None
    return InPlaceCall(runner.interpreter._interpreter.Invoke, *[each.ctypes.data for each in tensors])


def _side_by_side(runners: list[_Runner], spans: list[slice]) -> Network:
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
