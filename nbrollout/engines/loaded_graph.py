"""A worker's copy of a network that was sent as a `CompiledGraph` and its weights."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nbrollout.core import shortcuts
from nbrollout.core.spaces import has_nan
from nbrollout.engines.base import (
    CompiledGraph,
    InPlaceCall,
    Network,
    NetworkChooser,
    ReusableNetwork,
    WeightLayout,
    is_whole,
    split_flat,
)

_CANDIDATE_BYTES = 16 << 20
"""The memory that the weights of `evaluate`'s candidates may take in one worker."""
# Each call of a `ReusableNetwork` makes a pass over its weights. These three say when that costs more than it saves.
_ROWS_PER_PASS = 48
"""So many rows take it as long as one more pass."""
_LOAD_BYTES = 5 << 20
"""It passes over so many bytes in the time that loading a graph takes."""
_CALL_BYTES = 40 << 10
"""It passes over so many bytes in the time that a call of a loaded graph takes."""


@dataclass(frozen=True)
class WeightsUpdate:
    """The notebook's message about a graph: the weights that changed, by index; or all of them, joined."""

    graph: CompiledGraph | None
    """None if the worker has it already."""
    changed: Mapping[int, np.ndarray] | bytes
    shapes: tuple[tuple[int, ...], ...]
    trainable: WeightLayout


class LoadedGraph:
    """A `LoadedNetwork` that loads the graph again, with the latest weights, when it is first used after an update.

    While weights change often, it saves that time with a `ReusableNetwork`, if the graph has one.
    """

    is_batch_invariant = True

    def __init__(self, graph: CompiledGraph, shapes: tuple[tuple[int, ...], ...], trainable: WeightLayout) -> None:
        self._graph = graph
        self._shapes = shapes
        self._trainable = trainable
        self._separate: dict[int, np.ndarray] = {}
        self._flat: np.ndarray | None = None
        """All weights as one vector, if they came joined. Otherwise they are in `_separate`."""
        self._network: Network | None = None
        self._passed_bytes = math.inf
        """What the reusable network has cost since the last update."""
        self._offered: InPlaceCall | None = None
        self._in_place: InPlaceCall | None = None
        """The call that the graph has offered last, if it has passed its check."""

    def apply(self, update: WeightsUpdate) -> None:
        if isinstance(update.changed, bytes):
            self.set_joined(update.changed)
        else:
            self._separate |= update.changed
            self._network = None

    def set_joined(self, weights: bytes) -> None:
        # The first weights are loaded in the ordinary way, since they may never change.
        self._passed_bytes = math.inf if self._flat is None else 0
        self._flat = np.frombuffer(weights, np.float32)
        self._network = None

    def network(self, calls: int, rows: int, *, for_machine_code: bool = False) -> Network:
        if for_machine_code and self._flat is not None and shortcuts.COMPILED_NETWORK.is_on and self._machine_code:
            shortcuts.COMPILED_NETWORK.uses += 1
            refuse_nan((self._flat,))
            return self._machine_code(self._flat)
        if self._network is not None:
            return self._network
        refuse_nan(self._separate.values() if self._flat is None else (self._flat,))
        if self._flat is not None:
            self._passed_bytes += calls * self._flat.nbytes * (1 + rows / _ROWS_PER_PASS)
            if self._passed_bytes < _LOAD_BYTES and self._reusable:
                return self._reusable.load(self._flat)
        self._offered = self._in_place = None  # These would keep the last network in memory.
        self._network = self._graph.load(self._weights)
        return self._network

    def in_place(self, network: Network, shape: tuple[int, ...]) -> InPlaceCall | None:
        try:
            call = self._graph.in_place(network, shape[0])
            if call is not self._offered:
                self._in_place = call and _checked(call, network, shape)
                self._offered = call
        except Exception:  # The usual way gives the same data, whatever has gone wrong here.
            return None
        shortcuts.IN_PLACE.uses += self._in_place is not None
        return self._in_place

    @cached_property
    def max_candidates(self) -> int:
        return max(1, _CANDIDATE_BYTES // max(1, sum(each.nbytes for each in self._weights)))

    @contextlib.contextmanager
    def candidates(self, rows: np.ndarray) -> Iterator[NetworkChooser]:
        if self._flat is not None and self._flat.nbytes <= _CALL_BYTES and self._reusable:
            yield self._reusable.load_many(self._flat_with(rows))
        else:
            yield self._graph.load_many([self._weights_with(row) for row in rows])

    def with_flat(self, row: np.ndarray) -> Network:
        if self._flat is not None and self._reusable:
            return self._reusable.load(self._flat_with(row[None])[0])
        return self._graph.load(self._weights_with(row))

    @cached_property
    def runs_in_place(self) -> bool:
        return self._graph.runs_in_place

    @cached_property
    def dense_layers(self) -> tuple[np.ndarray, bool] | None:
        ends = itertools.accumulate(size for _, size in self._trainable)
        offsets = {index: end - size for (index, size), end in zip(self._trainable, ends)}
        layers = self._graph.as_dense()
        codes = {"tanh": 1, "relu": 2}
        if not layers or any(kernel not in offsets or bias not in offsets for kernel, bias, *_ in layers):
            return None
        if "softmax" in [layer.activation for layer in layers[:-1]]:
            return None
        weights = self._weights
        found = [
            (offsets[kernel], offsets[bias], *weights[kernel].shape, codes.get(activation, 0))
            for kernel, bias, activation, _ in layers
        ]
        return np.array(found), layers[-1].activation == "softmax"

    @property
    def _weights(self) -> list[np.ndarray]:
        return list(self._separate.values()) if self._flat is None else split_flat(self._flat, self._shapes)

    @property
    def _reusable(self) -> ReusableNetwork | None:
        if not shortcuts.REUSED_INTERPRETER.is_on or self._checked_reusable is None:
            return None
        shortcuts.REUSED_INTERPRETER.uses += 1
        return self._checked_reusable

    @cached_property
    def _checked_reusable(self) -> ReusableNetwork | None:
        return self._graph.reusable(self._shapes)

    @cached_property
    def _machine_code(self) -> Callable[[np.ndarray], Network] | None:
        try:
            return self._graph.as_machine_code(self._shapes)
        except Exception:  # It leans on LLVM, which any release may change.
            return None

    def _flat_with(self, rows: np.ndarray) -> np.ndarray:
        """For each flat vector of the trainable weights, one of all of the graph's."""
        if is_whole(self._trainable, self._shapes):
            return np.asarray(rows, np.float32)
        return np.array([np.concatenate(self._weights_with(row), None) for row in rows])

    def _weights_with(self, row: np.ndarray) -> list[np.ndarray]:
        """All of the graph's weights, with the trainable ones taken from a flat vector."""
        weights = self._weights
        start = 0
        for index, size in self._trainable:
            if index is not None:
                own = weights[index]
                weights[index] = np.asarray(row[start : start + size], own.dtype).reshape(own.shape)
            start += size
        return weights


def _checked(call: InPlaceCall, network: Network, shape: tuple[int, ...]) -> InPlaceCall | None:
    """The call with inputs of this shape, if it gives what the network gives in the usual way."""
    inputs = call.inputs.reshape(shape)
    # This comes first, or the call could pass by repeating the network's latest result.
    inputs[...] = 1
    call.invoke()
    found = call.outputs.tobytes()
    (usual,) = network([np.ones(shape, np.float32)])
    return call._replace(inputs=inputs) if found == usual.tobytes() else None


def refuse_nan(weights: Iterable[np.ndarray]) -> None:
    """On some CPUs, LiteRT's activations turn NaN into a number, so the network's output wouldn't show it."""
    if any(map(has_nan, weights)):
        raise FloatingPointError("The network's weights hold NaN. A learning rate that is too high does that.")
