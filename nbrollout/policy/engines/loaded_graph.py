"""A worker's copy of a network that was sent as a `CompiledGraph` and its weights."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nbrollout.policy.engines.base import CompiledGraph, Network, NetworkChooser, WeightLayout

_CANDIDATE_BYTES = 16 << 20
"""The memory that the weights of `evaluate`'s candidates may take in one worker."""


@dataclass(frozen=True)
class WeightsUpdate:
    """The notebook's message about a graph: the weights that changed, by index."""

    graph: CompiledGraph | None
    """None if the worker has it already."""
    changed: Mapping[int, np.ndarray]
    trainable: WeightLayout


class LoadedGraph:
    """A `LoadedNetwork` that loads the graph again, with the latest weights, when it is first used after an update."""

    is_batch_invariant = True

    def __init__(self, graph: CompiledGraph) -> None:
        self._graph = graph
        self._weights: dict[int, np.ndarray] = {}
        self._trainable: WeightLayout = ()
        self._network: Network | None = None
        self.max_candidates = 1

    def apply(self, update: WeightsUpdate) -> None:
        self._weights |= update.changed
        self._trainable, self._network = update.trainable, None
        self.max_candidates = max(1, _CANDIDATE_BYTES // max(1, sum(each.nbytes for each in self._weights.values())))

    @property
    def network(self) -> Network:
        if self._network is None:
            refuse_nan(self._weights.values())
            self._network = self._graph.load(list(self._weights.values()))
        return self._network

    @contextlib.contextmanager
    def candidates(self, rows: np.ndarray) -> Iterator[NetworkChooser]:
        yield self._graph.load_many([self._weights_with(row) for row in rows])

    def with_flat(self, row: np.ndarray) -> Network:
        """The network for one flat vector of trainable weights."""
        return self._graph.load(self._weights_with(row))

    @property
    def is_dense(self) -> bool:
        return bool(self._graph.dense_layers)

    def dense_layers(self) -> tuple[list[tuple[int, ...]], bool] | None:
        """If it is a plain dense network and all trainable: its layers, and whether a softmax follows the last.

        Each has the offsets of its kernel and its bias in a flat vector, the kernel's shape, and 0, 1 or 2 for no
        activation, tanh or ReLU.
        """
        ends = itertools.accumulate(size for _, size in self._trainable)
        offsets = {index: end - size for (index, size), end in zip(self._trainable, ends)}
        layers, codes = self._graph.dense_layers, {"tanh": 1, "relu": 2}
        if not layers or any(kernel not in offsets or bias not in offsets for kernel, bias, _ in layers):
            return None
        if "softmax" in [layer.activation for layer in layers[:-1]]:
            return None
        found = [
            (offsets[kernel], offsets[bias], *self._weights[kernel].shape, codes.get(activation, 0))
            for kernel, bias, activation in layers
        ]
        return found, layers[-1].activation == "softmax"

    def _weights_with(self, row: np.ndarray) -> list[np.ndarray]:
        """All of the graph's weights, with the trainable ones taken from a flat vector."""
        weights, start = list(self._weights.values()), 0
        for index, size in self._trainable:
            if index is not None:
                own = weights[index]
                weights[index] = np.asarray(row[start : start + size], own.dtype).reshape(own.shape)
            start += size
        return weights


def refuse_nan(weights: Iterable[np.ndarray]) -> None:
    """On some CPUs, LiteRT's activations turn NaN into a number, so the network's output wouldn't show it."""
    # `argmax` finds the first NaN, several times faster than `isnan` would.
    if any(each.dtype.kind == "f" and each.size and math.isnan(each.item(each.argmax())) for each in weights):
        raise FloatingPointError("The network's weights hold NaN. A learning rate that is too high does that.")
