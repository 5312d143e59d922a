"""Runs a LiteRT model whose weights are constants. It needs no TensorFlow."""

from collections.abc import Sequence

import numpy as np

from nbrollout.engines.base import InPlaceCall, Network, NetworkInput
from nbrollout.engines.litert.interpreter import LiteInterpreter


class Runner:
    """The `Network` for one loaded graph."""

    def __init__(self, model: bytes, feeds: tuple[NetworkInput, ...]) -> None:
        self.interpreter = LiteInterpreter(model)
        self.inputs = list(zip(self.interpreter.inputs, feeds))
        self._count = 0
        self._sized_inputs: list[tuple[int, int, tuple[int, ...], np.dtype]] = []

    def __call__(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        if len(leaves[0]) != self._count:
            self.prepare(len(leaves[0]))
        interpreter = self.interpreter
        for index, source, shape, dtype in self._sized_inputs:
            leaf = np.asarray(leaves[source], dtype)
            interpreter.set_tensor(index, leaf if leaf.shape == shape else leaf.reshape(shape))
        interpreter.invoke()
        return list(map(interpreter.get_tensor, interpreter.outputs))

    def in_place(self, rows: int) -> InPlaceCall | None:
        self.prepare(rows)
        return self.interpreter.in_place()

    def prepare(self, count: int) -> None:
        """Readies the interpreter for so many rows."""
        if count != self._count:
            self.interpreter.resize({index: (count, *feed.shape) for index, feed in self.inputs})
            self._sized_inputs = [
                (index, feed.source, (count, *feed.shape), np.dtype(feed.dtype)) for index, feed in self.inputs
            ]
            self._count = count


def side_by_side(runners: list[Runner], spans: list[slice]) -> Network:
    """Runs each set of weights on its own span of rows."""
    for runner, span in zip(runners, spans):
        runner.prepare(span.stop - span.start)
    inputs = runners[0].inputs
    outputs = runners[0].interpreter.outputs
    pairs = [(runner.interpreter, span) for runner, span in zip(runners, spans)]

    def run(leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        fed = [(index, feed.take(leaves)) for index, feed in inputs]
        found = []
        for interpreter, span in pairs:
            for index, array in fed:
                interpreter.set_tensor(index, array[span])
            interpreter.invoke()
            for index in outputs:
                found.append(interpreter.get_tensor(index))
        return [np.concatenate(found[number :: len(outputs)]) for number in range(len(outputs))]

    return run
