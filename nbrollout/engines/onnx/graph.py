"""`OnnxGraph`: an exported network as it travels to workers and into files, and what loads it with its weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nbrollout.engines.base import (
    CompiledGraph,
    InPlaceCall,
    Network,
    NetworkInput,
    ReusableNetwork,
    Runtime,
    by_rows,
    split_flat,
)
from nbrollout.engines.onnx.sessions import ReusableSession, SessionNetwork, open_session

ONNX = Runtime("onnx", "ONNX Runtime", runs_graphs=True, imports=("onnxruntime",))
_ROWS_TO_COMPARE = (1, 2, 3, 8, 67)


class Initializer(NamedTuple):
    """One weight of the graph. Protobuf merges messages that follow each other, so it can be appended to the model."""

    source: int
    """An index into the weights."""
    prefix: bytes
    """A model that holds this weight alone, up to where its numbers begin."""
    as_input: bytes
    """A model that has this weight as its only input."""


@dataclass(frozen=True, eq=False)
class OnnxGraph(CompiledGraph):
    """The `CompiledGraph` of an exported network. `model` is an ONNX file without the weights, which `load` appends."""

    runtime: ClassVar[Runtime] = ONNX
    feeds: tuple[NetworkInput, ...]
    model: bytes = field(repr=False)
    initializers: tuple[Initializer, ...] = field(repr=False)
    by_rows: bool

    def load(self, weights: Sequence[np.ndarray]) -> Network:
        network = SessionNetwork(self._with(weights), self.feeds)
        return partial(by_rows, network) if self.by_rows else network

    @property
    def runs_in_place(self) -> bool:
        return not self.by_rows and [feed.dtype for feed in self.feeds] == ["float32"]

    def in_place(self, network: Network, rows: int) -> InPlaceCall | None:
        return network.in_place(rows) if isinstance(network, SessionNetwork) else None

    def reusable(self, shapes: Sequence[tuple[int, ...]]) -> ReusableNetwork | None:
        """The runtime may fold or fuse what it knows to be constant, so this first compares the two ways."""
        if not (self.runs_in_place and self.initializers):
            return None
        rng = np.random.default_rng(0)
        flat = rng.uniform(-0.3, 0.3, sum(map(math.prod, shapes))).astype(np.float32)
        model = b"".join([self.model, *[each.as_input for each in self.initializers]])
        sources = [each.source for each in self.initializers]
        (feed,) = self.feeds
        try:
            reusable = ReusableSession(model, self.feeds, shapes, sources=sources, load_many=self.load_many)
            networks = reusable.load(flat), self.load(split_flat(flat, shapes))
            for rows in _ROWS_TO_COMPARE:
                leaves = [rng.normal(size=(rows, *feed.shape))] * (feed.source + 1)
                ours, usual = (np.concatenate(network(leaves), None) for network in networks)
                if ours.tobytes() != usual.tobytes() or not np.isfinite(usual).all():
                    return None
        except Exception:  # ONNX Runtime's own errors have no other base class in common.
            return None
        return reusable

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
        for source, prefix, _ in self.initializers:
            chunks += [prefix, np.ascontiguousarray(weights[source]).data]
        return b"".join(chunks)
