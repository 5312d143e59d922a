"""Runs a dense network in a worker with its weights as inputs, so that new weights need no new LiteRT interpreter."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbrollout.policy.engines.base import DenseLayer, Network, NetworkChooser, NetworkInput, split_flat
from nbrollout.policy.engines.litert.runner import allocate, indices_of


class DenseRunner:
    """The `ReusableNetwork` for a model from `dense_model`. `shapes` are those of all of the graph's weights."""

    def __init__(
        self, model: bytes, feed: NetworkInput, layers: Sequence[DenseLayer], shapes: Sequence[tuple[int, ...]]
    ) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.interpreter = Interpreter(model_content=model, num_threads=1)
        (self._input, self._ones, *matrices), (self._output,) = indices_of(self.interpreter)
        self._source, self._width = feed.source, feed.shape[0]
        ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
        spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self._layers: list[tuple[int, slice, slice, int, int]] = []
        """Each matrix's index in the model, where its two parts are in a flat vector of weights, and its shape."""
        for index, (kernel, bias, _, adds_bias_last) in zip(matrices, layers):
            top, bottom = (kernel, bias) if adds_bias_last else (bias, kernel)
            self._layers.append((index, spans[top], spans[bottom], shapes[kernel][0] + 1, shapes[kernel][1]))
        self._weights = np.empty((0, 0), np.float32)
        """A flat vector for each set of weights."""
        self._shape, self._has_new_weights = (0, 0, 0), False
        self._matrices: dict[int, np.ndarray] = {}
        """Each layer's kernel and bias, joined as the model takes them, by their index in it."""
        self._parts: list[tuple[np.ndarray, Any]] = []
        """A view of each kernel and bias in `_matrices`, and where it is in `_weights`."""

    def load(self, weights: np.ndarray) -> Network:
        self._weights, self._has_new_weights = weights[None], True
        return self._run

    def load_many(self, weights: np.ndarray) -> NetworkChooser:
        def choose(owners: Sequence[int]) -> Network:
            sets, starts, counts = np.unique(owners, return_index=True, return_counts=True)
            self._weights, self._has_new_weights, most = weights[sets], True, counts.max()
            if counts.min() == most:
                return self._run
            # Each set must get the same number of rows, so those that have fewer repeat their last.
            padded = (starts[:, None] + np.minimum(np.arange(most), counts[:, None] - 1)).ravel()
            own = np.unique(padded, return_index=True)[1]
            return lambda leaves: [self._run([leaf[padded] for leaf in leaves])[0][own]]

        return choose

    def _run(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = np.asarray(leaves[self._source], np.float32).reshape(len(self._weights), -1, self._width)
        if rows.shape != self._shape:
            self._resize(rows.shape)
        native = self.interpreter._interpreter
        if self._has_new_weights:
            for part, where in self._parts:
                part[...] = self._weights[where]
            for index, matrices in self._matrices.items():
                native.SetTensor(index, matrices)
            self._has_new_weights = False
        native.SetTensor(self._input, rows)
        native.Invoke()
        output = native.GetTensor(self._output)
        return [output.reshape(-1, output.shape[2])]

    def _resize(self, shape: tuple[int, int, int]) -> None:
        self._shape, self._has_new_weights, ones = (0, 0, 0), True, np.ones((*shape[:2], 1), np.float32)
        self.interpreter.resize_tensor_input(self._input, shape)
        self.interpreter.resize_tensor_input(self._ones, ones.shape)
        self._parts = []
        for index, top, bottom, height, width in self._layers:
            self._matrices[index] = matrices = np.empty((shape[0], height, width), np.float32)
            flat, split = matrices.reshape(shape[0], -1), top.stop - top.start
            self._parts += (flat[:, :split], np.s_[:, top]), (flat[:, split:], np.s_[:, bottom])
            self.interpreter.resize_tensor_input(index, matrices.shape)
        allocate(self.interpreter)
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
    except (RuntimeError, ValueError):  # This version of LiteRT can't run the model.
        return None
    return runner
