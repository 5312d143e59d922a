"""A made-up library of networks with an engine for it, written as a third party would: from `engines.base` alone."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from nbrollout.engines import registry
from nbrollout.engines.base import (
    Architecture,
    CompiledGraph,
    Differentiator,
    Engine,
    NetworkOutput,
    NetworkRun,
    Runtime,
)


class Cell:
    """The library's variable. It has no `numpy`, `assign` or `__array__`, so only its engine can get at the numbers."""

    def __init__(self, numbers):
        self.shape = numbers.shape
        self.hidden = numbers.astype(np.float32)


class Linear:
    """The library's network. A graph can't hold `afterwards`, which is Python code."""

    def __init__(self, kernel, bias, afterwards=None):
        self.cells = [Cell(kernel), Cell(bias)]
        self.afterwards = afterwards

    def forward(self, leaves):
        (scores,) = product([cell.hidden for cell in self.cells], leaves)
        return [scores if self.afterwards is None else self.afterwards(scores)]


def product(weights, leaves):
    kernel, bias = weights
    return [(np.asarray(leaves[0], np.float32)[:, None] @ kernel)[:, 0] + bias]


GRAPHS = Runtime("toy-graph", "ToyGraph", runs_graphs=True)
WHOLE = Runtime("toy", "Toy", runs_graphs=False)


class ToyGraph(CompiledGraph):
    runtime = GRAPHS

    def load(self, weights):
        return partial(product, weights)

    def to_record(self):
        return {"engine": "toy"}

    @classmethod
    def from_record(cls, record):
        return cls()


@dataclass(frozen=True)
class ToyLoader:
    runtime = WHOLE

    def load(self, net):
        return net.forward


@dataclass(frozen=True, eq=False)
class ArchitectureForLosses(Architecture):
    net: Linear | None = None


class ArrayOps:
    """The library's tensors are NumPy's arrays, without gradients. It has the operations that `Categorical` needs."""

    concat = staticmethod(np.concatenate)

    def __getattr__(self, name):
        return getattr(np, name)

    def tensor(self, value, dtype="float32"):
        return np.asarray(value, dtype)

    def rows_of(self, value, shape, name, dtype):
        array = np.asarray(value, dtype)
        return array.reshape(-1, *shape), list(array.shape[: array.ndim - len(shape)])

    def check_same_rows(self, name, sizes, expected):
        assert list(sizes) == list(expected)

    def log_softmax(self, x):
        return x - np.logaddexp.reduce(x, -1, keepdims=True)


class ToyDifferentiator(Differentiator):
    ops = ArrayOps()

    def run(self, architecture, call):
        rows, lead = self.ops.rows_of(call.observations, call.space.leaves[0].shape, "observations", "float32")
        for scaling in call.normalize._scalings(call.space) or ():
            rows = scaling(rows)
        (output,) = architecture.net.forward([rows])
        return NetworkRun([(output, architecture.outputs[0].shape)], None, [], lead)


class ToyEngine(Engine):
    subject = "A toy network"
    runtimes = GRAPHS, WHOLE
    graph_types = {"toy": ToyGraph}

    def accepts(self, net):
        return isinstance(net, Linear)

    def trainable_weights(self, net):
        return net.cells

    def named_weights(self, net):
        return list(zip(["kernel", "bias"], net.cells))

    def structure(self, net, earlier):
        return [cell.shape for cell in net.cells], net.afterwards, id(net)

    def compile(self, net, use, prepared):
        outputs = [NetworkOutput(net.cells[1].shape)]
        if not use.wants_graph:
            return ArchitectureForLosses(outputs, loader=ToyLoader(), net=net)
        if net.afterwards is not None:
            return Architecture(outputs, loader=ToyLoader(), graph_fault=GRAPHS.refusal(use.name, "it calls Python"))
        return Architecture(
            outputs,
            ToyGraph(),
            read_weights=lambda net: [cell.hidden.copy() for cell in net.cells],
            trainable=tuple(enumerate(cell.hidden.size for cell in net.cells)),
        )

    def is_variable(self, candidate):
        return isinstance(candidate, Cell)

    def read(self, variable):
        return variable.hidden.copy()

    def write(self, variable, value):
        variable.hidden = value.astype(np.float32)

    def differentiator(self, net):
        return ToyDifferentiator()


def register():
    """Does for this process what a line in `registry.engines` does for all."""
    if not any(isinstance(engine, ToyEngine) for engine in registry.engines()):
        engines = (*registry.engines(), ToyEngine())
        registry.engines = lambda: engines
