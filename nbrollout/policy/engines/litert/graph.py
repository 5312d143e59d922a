"""`LiteGraph`: a converted network as it travels to workers and into files, and what loads it with its weights."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nbrollout import validation
from nbrollout.policy.engines.base import DenseLayer, Network, NetworkChooser, NetworkInput, by_rows
from nbrollout.policy.engines.litert.dense_runner import DenseRunner, checked_runner
from nbrollout.policy.engines.litert.runner import Runner, indices_of, side_by_side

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
    dense_model: bytes | None = field(default=None, repr=False)
    """For a dense network, a second model that takes the weights as inputs."""

    def load(self, weights: Sequence[np.ndarray]) -> Network:
        runner = self._runner(weights)
        return partial(by_rows, runner.run) if self.by_rows else runner.run

    def load_many(self, weights: Sequence[Sequence[np.ndarray]]) -> NetworkChooser:
        runners = [self._runner(each) for each in weights]

        def choose(owners: Sequence[int]) -> Network:
            starts = [row for row, owner in enumerate(owners) if self.by_rows or not row or owner != owners[row - 1]]
            spans = list(itertools.starmap(slice, itertools.pairwise([*starts, len(owners)])))
            return side_by_side([runners[owners[start]] for start in starts], spans)

        return choose

    def reusable(self, shapes: Sequence[tuple[int, ...]]) -> DenseRunner | None:
        if self.dense_model is None or self.by_rows:
            return None
        return checked_runner(self.dense_model, self.feeds[0], self.dense_layers, shapes, self.load)

    def frozen(self, weights: Sequence[np.ndarray]) -> "LiteGraph":
        """A graph whose `header` is a whole `.tflite` file, with the weights in it."""
        return LiteGraph(self.feeds, self._model(weights), (), None, self.by_rows)

    def to_record(self) -> dict[str, Any]:
        model, inputs = np.frombuffer(self.header, np.uint8), [feed._asdict() for feed in self.feeds]
        return {"engine": "litert", "model": model, "inputs": inputs, "by_rows": self.by_rows}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "LiteGraph":
        feeds = [NetworkInput(int(e["source"]), tuple(map(int, e["shape"])), str(e["dtype"])) for e in record["inputs"]]
        graph = cls(tuple(feeds), record["model"].tobytes(), (), None, bool(record["by_rows"]))
        interpreter = graph._runner(()).interpreter
        subgraphs = range(interpreter._interpreter.NumSubgraphs())
        shapes = [tensor["shape"].tolist() for at in subgraphs for tensor in interpreter.get_tensor_details(at)]
        validation.check_fits_in_memory(4 * sum(math.prod(map(abs, shape)) for shape in shapes), "its graph's tensors")
        return graph

    def _runner(self, weights: Sequence[np.ndarray]) -> Runner:
        return Runner(self._model(weights), self.feeds)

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
        inputs, outputs = indices_of(interpreter)
        for index, weight in zip(inputs, weights, strict=True):
            interpreter.set_tensor(index, weight)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]
