"""Runs a dense network with its weights as inputs, so that new weights need no new LiteRT interpreter.

This is a shortcut, and `LoadedGraph` does without it if it fails its check. On two cores it makes `collect(1)` on 8
CartPoles with new weights 1.39 times as fast (1.39 ms against 1.91), and `evaluate` of 100 candidates on Pendulum 1.22
times (174 ms against 220). `python -m benchmarks shortcuts` measures it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbrollout.engines.base import DenseLayer, InPlaceCall, Network, NetworkChooser, NetworkInput, split_flat
from nbrollout.engines.litert.interpreter import LiteInterpreter


class _Matrix(NamedTuple):
    """One layer's kernel and bias, which the model takes as one input."""

    tensor: int
    shape: tuple[int, int]
    top: slice
    bottom: slice
    """Where its two parts are in a flat vector of weights."""


class DenseRunner:
    """The `ReusableNetwork` for a model from `dense_model`. `shapes` are those of all of the graph's weights."""

    def __init__(
        self, model: bytes, feed: NetworkInput, layers: Sequence[DenseLayer], shapes: Sequence[tuple[int, ...]]
    ) -> None:
        self.interpreter = LiteInterpreter(model)
        self._input, self._ones, *tensors = self.interpreter.inputs
        (self._output,) = self.interpreter.outputs
        self._source = feed.source
        self._width = feed.shape[0]
        ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
        spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self._layers: list[_Matrix] = []
        for tensor, (kernel, bias, _, adds_bias_last) in zip(tensors, layers):
            top = kernel if adds_bias_last else bias
            bottom = bias if adds_bias_last else kernel
            height, width = shapes[kernel]
            self._layers.append(_Matrix(tensor, (height + 1, width), spans[top], spans[bottom]))
        self._weights = np.empty((0, 0), np.float32)
        """A flat vector for each set of weights."""
        self._shape = (0, 0, 0)
        self._has_new_weights = False
        self._matrices: dict[int, np.ndarray] = {}
        """Each layer's kernel and bias, joined as the model takes them, by their index in it."""
        self._parts: list[tuple[np.ndarray, tuple[slice, slice]]] = []
        """A view of each kernel and bias in `_matrices`, and where it is in `_weights`."""

    def load(self, weights: np.ndarray) -> Network:
        self._weights = weights[None]
        self._has_new_weights = True
        return self

    def load_many(self, weights: np.ndarray) -> NetworkChooser:
        def choose(owners: Sequence[int]) -> Network:
            sets, starts, counts = np.unique(owners, return_index=True, return_counts=True)
            self._weights = weights[sets]
            self._has_new_weights = True
            most = counts.max()
            if counts.min() == most:
                return self
            # Each set must get the same number of rows, so those that have fewer repeat their last.
            padded = (starts[:, None] + np.minimum(np.arange(most), counts[:, None] - 1)).ravel()
            own = np.unique(padded, return_index=True)[1]
            return lambda leaves: [self([leaf[padded] for leaf in leaves])[0][own]]

        return choose

    def __call__(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = np.asarray(leaves[self._source], np.float32).reshape(len(self._weights), -1, self._width)
        self.prepare(rows.shape[1])
        interpreter = self.interpreter
        interpreter.set_tensor(self._input, rows)
        interpreter.invoke()
        output = interpreter.get_tensor(self._output)
        return [output.reshape(-1, output.shape[2])]

    def in_place(self, rows: int) -> InPlaceCall | None:
        self.prepare(rows)
        return self.interpreter.in_place()

    def prepare(self, count: int) -> None:
        """Readies the interpreter for so many rows with each set of weights, and gives it those."""
        shape = len(self._weights), count, self._width
        if shape != self._shape:
            self._resize(shape)
        if self._has_new_weights:
            for part, where in self._parts:
                part[...] = self._weights[where]
            for index, matrices in self._matrices.items():
                self.interpreter.set_tensor(index, matrices)
            self._has_new_weights = False

    def _resize(self, shape: tuple[int, int, int]) -> None:
        self._shape = (0, 0, 0)
        self._has_new_weights = True
        ones = np.ones((*shape[:2], 1), np.float32)
        self._parts = []
        for tensor, matrix_shape, top, bottom in self._layers:
            self._matrices[tensor] = np.empty((shape[0], *matrix_shape), np.float32)
            flat = self._matrices[tensor].reshape(shape[0], -1)
            split = top.stop - top.start
            self._parts.append((flat[:, :split], np.s_[:, top]))
            self._parts.append((flat[:, split:], np.s_[:, bottom]))
        shapes = {tensor: matrices.shape for tensor, matrices in self._matrices.items()}
        self.interpreter.resize({self._input: shape, self._ones: ones.shape, **shapes})
        self.interpreter.set_tensor(self._ones, ones)
        self._shape = shape


def checked_runner(
    model: bytes,
    feed: NetworkInput,
    layers: Sequence[DenseLayer],
    shapes: Sequence[tuple[int, ...]],
    load: Callable[[Sequence[np.ndarray]], Network],
) -> DenseRunner | None:
    """None unless it gives the same bits as the networks from `load`. LiteRT picks its kernels for each CPU."""
    rng = np.random.default_rng(0)
    scales = np.concatenate([np.full(math.prod(shape), (*shape, 1)[0] ** -0.5) for shape in shapes])
    weights = (rng.normal(size=(2, len(scales))) * scales).astype(np.float32)
    rows = rng.normal(size=(20, *feed.shape)).astype(np.float32)
    rows[-3:, 0] = np.nan, np.inf, -np.inf
    leaves = feed.source + 1
    expected = np.array([load(split_flat(each, shapes))([rows] * leaves)[0] for each in weights])
    try:
        runner = DenseRunner(model, feed, layers, shapes)
        for sets, count in itertools.product((1, 2), (1, len(rows))):
            network = runner.load_many(weights)(np.arange(sets).repeat(count).tolist())
            (found,) = network([np.tile(rows[:count], (sets, 1))] * leaves)
            if not np.array_equal(found, np.concatenate(expected[:sets, :count]), equal_nan=True):
                return None
    except Exception:  # This release of LiteRT can't run the model.
        return None
    return runner
