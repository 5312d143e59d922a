"""The LiteRT engine: runs a converted network with no TensorFlow in the process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nbrollout.policy.engine import Feed, Network, side_by_side

ALIGNMENT = 64


class Constant(NamedTuple):
    source: int
    """Counts through the weights, and then through the preparing graph's outputs."""
    is_transposed: bool


@dataclass(frozen=True, eq=False)
class LiteProgram:
    """See `split` for the two graphs."""

    feeds: tuple[Feed, ...]
    header: bytes = field(repr=False)
    constants: tuple[Constant, ...]
    prepare: bytes | None = field(repr=False)
    by_rows: bool

    def load(self, weights: Sequence[np.ndarray]) -> Network:
        arrays = [*weights, *self._prepared(weights)]
        pieces: list[Any] = [self.header]
        for source, is_transposed in self.constants:
            array = np.ascontiguousarray(arrays[source].T if is_transposed else arrays[source])
            pieces += [array.data, bytes(-array.nbytes % ALIGNMENT)]
        # The kernels may read a little past a constant's end.
        runner = _Runner(b"".join([*pieces, bytes(ALIGNMENT)]), self.feeds)
        return runner.by_rows if self.by_rows else runner.run

    def load_many(self, weights: Sequence[Sequence[np.ndarray]]) -> Callable[[Sequence[int]], Network]:
        return side_by_side([self.load(each) for each in weights])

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
    def __init__(self, model: bytes, feeds: tuple[Feed, ...]) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._interpreter = interpreter = Interpreter(model_content=model, num_threads=1)
        inputs, self._outputs = _indices(interpreter)
        self._inputs = list(zip(inputs, feeds))
        self._count = 0

    def run(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        if len(leaves[0]) != self._count:
            self._resize(len(leaves[0]))
        # The Python wrappers around these cost as much as a small network's arithmetic.
        native = self._interpreter._interpreter
        for index, feed in self._inputs:
            native.SetTensor(index, feed.take(leaves))
        native.Invoke()
        return list(map(native.GetTensor, self._outputs))

    def by_rows(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = [self.run([leaf[row : row + 1] for leaf in leaves]) for row in range(len(leaves[0]))]
        return [np.concatenate(parts) for parts in zip(*rows)]

    def _resize(self, count: int) -> None:
        for index, feed in self._inputs:
            self._interpreter.resize_tensor_input(index, [count, *feed.shape])
        self._interpreter.allocate_tensors()
        self._count = count
