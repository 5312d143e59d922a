"""`OnnxGraph`: an exported network as it travels to workers and into files, and what loads it with its weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nbrollout.engines.base import CompiledGraph, Network, NetworkInput, Runtime, by_rows
from nbrollout.errors import import_extra

ONNX = Runtime("onnx", "ONNX Runtime", runs_graphs=True, imports=("onnxruntime",))
_ONLY_FATAL_ERRORS = 4


class Initializer(NamedTuple):
    """One weight of the graph. Protobuf merges messages that follow each other, so it can be appended to the model."""

    source: int
    """An index into the weights."""
    prefix: bytes
    """A model that holds this weight alone, up to where its numbers begin."""


@dataclass(frozen=True, eq=False)
class OnnxGraph(CompiledGraph):
    """The `CompiledGraph` of an exported network. `model` is an ONNX file without the weights, which `load` appends."""

    runtime: ClassVar[Runtime] = ONNX
    feeds: tuple[NetworkInput, ...]
    model: bytes = field(repr=False)
    initializers: tuple[Initializer, ...] = field(repr=False)
    by_rows: bool

    def load(self, weights: Sequence[np.ndarray]) -> Network:
        session = open_session(self._with(weights))
        inputs = list(zip([each.name for each in session.get_inputs()], self.feeds, strict=True))
        outputs = [each.name for each in session.get_outputs()]

        def run(leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
            return session.run(outputs, {name: feed.take(leaves) for name, feed in inputs})

        return partial(by_rows, run) if self.by_rows else run

    def frozen(self, weights: Sequence[np.ndarray]) -> "OnnxGraph":
        """A graph whose `model` is a whole `.onnx` file, with the weights in it."""
        return OnnxGraph(self.feeds, self._with(weights), (), self.by_rows)

    def to_record(self) -> dict[str, Any]:
        model = np.frombuffer(self.model, np.uint8)
        inputs = [feed._asdict() for feed in self.feeds]
        return {"engine": "onnx", "model": model, "inputs": inputs, "by_rows": self.by_rows}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "OnnxGraph":
        from nbrollout.engines.onnx import vetting

        model = record["model"].tobytes()
        vetting.check(model)
        return cls(NetworkInput.from_records(record["inputs"]), model, (), bool(record["by_rows"]))

    def check_fit(self, weights: Sequence[np.ndarray], row: Sequence[np.ndarray], widths: Sequence[int]) -> None:
        """This goes by the shapes that the model states. Without optimisation, opening it computes nothing."""
        try:
            session = open_session(self.model, optimizes=False)
        except ImportError:
            raise
        except Exception as error:  # ONNX Runtime's own errors have no other base class in common.
            raise ValueError(f"ONNX Runtime can't open its graph: {error}") from error
        taken = [math.prod(each.shape[1:]) for each in session.get_inputs()]
        fed = [math.prod(feed.shape) for feed in self.feeds]
        if not taken == fed == [row[feed.source].size for feed in self.feeds]:
            raise ValueError("its graph's inputs are not those that it describes")
        if [math.prod(each.shape[1:]) for each in session.get_outputs()] != list(widths):
            raise ValueError("its graph's outputs are not those that it describes")

    def _with(self, weights: Sequence[np.ndarray]) -> bytes:
        chunks: list[Any] = [self.model]
        for source, prefix in self.initializers:
            chunks += [prefix, np.ascontiguousarray(weights[source]).data]
        return b"".join(chunks)


def open_session(model: bytes, *, optimizes: bool = True) -> Any:
    onnxruntime = import_extra("onnxruntime", "torch", "A PyTorch network")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _ONLY_FATAL_ERRORS
    # Otherwise a file could pass for ONNX when it is vetted, and be opened in the runtime's own format.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
