"""`LiteGraph`: a converted network as it travels to workers and into files, and what loads it with its weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, cast

import numpy as np

from nbrollout.engines.base import (
    CompiledGraph,
    DenseLayer,
    InPlaceCall,
    Network,
    NetworkChooser,
    NetworkInput,
    Runtime,
    by_rows,
    spans_of,
)
from nbrollout.engines.litert.dense_runner import DenseRunner, checked_runner
from nbrollout.engines.litert.interpreter import LiteInterpreter
from nbrollout.engines.litert.operators import shape_of
from nbrollout.engines.litert.runner import Runner, side_by_side

LITERT = Runtime("litert", "LiteRT", runs_graphs=True, imports=("ai_edge_litert.interpreter",))
ALIGNMENT = 64


class Constant(NamedTuple):
    """Says where one constant of the stepping graph comes from."""

    source: int
    """An index into the weights; or, past their end, into the outputs of the graph that prepares constants."""
    is_transposed: bool


class _RunsInPlace(Protocol):
    """Each kind of network that a dense graph gives."""

    def in_place(self, rows: int) -> InPlaceCall | None: ...


@dataclass(frozen=True, eq=False)
class LiteGraph(CompiledGraph):
    """The `CompiledGraph` of a converted network: the two graphs that `split` made of it.

    `header` is the stepping graph's file up to its constants, which `load` appends. `prepare` is the preparing graph.
    """

    runtime: ClassVar[Runtime] = LITERT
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
        return partial(by_rows, runner) if self.by_rows else runner

    def load_many(self, weights: Sequence[Sequence[np.ndarray]]) -> NetworkChooser:
        runners = [self._runner(each) for each in weights]

        def choose(owners: Sequence[int]) -> Network:
            spans = [slice(row, row + 1) for row in range(len(owners))] if self.by_rows else spans_of(owners)
            return side_by_side([runners[owners[span.start]] for span in spans], spans)

        return choose

    def as_dense(self) -> tuple[DenseLayer, ...]:
        return self.dense_layers

    def in_place(self, network: Network, rows: int) -> InPlaceCall | None:
        # Other graphs may size their tensors as they run, which can move them in memory.
        return cast(_RunsInPlace, network).in_place(rows) if self.dense_layers and not self.by_rows else None

    def reusable(self, shapes: Sequence[tuple[int, ...]]) -> DenseRunner | None:
        if self.dense_model is None or self.by_rows:
            return None
        return checked_runner(self.dense_model, self.feeds[0], self.dense_layers, shapes, self.load)

    def as_machine_code(self, shapes: Sequence[tuple[int, ...]]) -> Callable[[np.ndarray], Network] | None:
        if not self.dense_layers or self.by_rows:
            return None
        from nbrollout.engines.litert.dense_code import checked_code  # Only workers with compiled envs import LLVM.

        code = checked_code(self.feeds[0], self.dense_layers, shapes, self.load)
        return code.load if code else None

    def frozen(self, weights: Sequence[np.ndarray]) -> "LiteGraph":
        """A graph whose `header` is a whole `.tflite` file, with the weights in it."""
        return LiteGraph(self.feeds, self._model(weights), (), None, self.by_rows)

    def to_record(self) -> dict[str, Any]:
        model = np.frombuffer(self.header, np.uint8)
        inputs = [feed._asdict() for feed in self.feeds]
        return {"engine": "litert", "model": model, "inputs": inputs, "by_rows": self.by_rows}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "LiteGraph":
        """The record may be a stranger's, so the graph is checked, but not run: it might never end."""
        from nbrollout.engines.litert import sizes  # Workers don't need LiteRT's large schema.

        feeds = NetworkInput.from_records(record["inputs"])
        graph = cls(feeds, record["model"].tobytes(), (), None, bool(record["by_rows"]))
        graph._runner(())  # LiteRT verifies the model's structure here, and neither allocates nor runs anything.
        sizes.check_sizes(graph._unpacked, graph.header)
        return graph

    def check_fit(self, weights: Sequence[np.ndarray], row: Sequence[np.ndarray], widths: Sequence[int]) -> None:
        """This goes by the shapes that the model states, because running it might never end."""
        main = self._unpacked.subgraphs[0]
        inputs = [main.tensors[index] for index in main.inputs]
        if len(inputs) != len(self.feeds) or any(
            not math.prod(feed.shape) == row[feed.source].size == math.prod(map(int, tensor.shape))
            for feed, tensor in zip(self.feeds, inputs)
        ):
            raise ValueError("its graph's inputs are not those that it describes")
        shapes = [shape_of(main.tensors[index])[1:] for index in main.outputs]
        # The converter can't always tell an output's shape.
        if len(shapes) != len(widths) or any(
            shape and -1 not in shape and math.prod(shape) != size for shape, size in zip(shapes, widths)
        ):
            raise ValueError("its graph's outputs are not those that it describes")

    def check_that_it_ends(self, leaves: Sequence[np.ndarray], source: str) -> None:
        from nbrollout.engines.litert import trial

        if len(self._unpacked.subgraphs) > 1:  # The body of a loop is a subgraph.
            trial.check_that_it_ends(self, leaves, source)

    @property
    def _unpacked(self) -> Any:
        from ai_edge_litert import schema_py_generated as schema

        return schema.ModelT.InitFromPackedBuf(self.header, 0)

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
        from ai_edge_litert.interpreter import OpResolverType

        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = LiteInterpreter(self.prepare, experimental_op_resolver_type=plain)
        interpreter.resize({})
        for index, weight in zip(interpreter.inputs, weights, strict=True):
            interpreter.set_tensor(index, weight)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in interpreter.outputs]
