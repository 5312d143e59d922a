"""Runs a small dense network as machine code, which the compiled loop calls with neither Python nor LiteRT between.

This is a shortcut, and `LoadedGraph` does without it unless it has given LiteRT's very bits on this CPU. New weights
cost it one copy. On two cores it makes `collect(128)` on 8 compiled CartPoles with new weights 1.27 times as fast
(0.91 ms against 1.16). `python -m benchmarks shortcuts` measures it.
"""

import ctypes
import functools
import itertools
import math
import timeit
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import binding

from nbrollout.engines.base import DenseLayer, InPlaceCall, MachineCall, Network, NetworkInput, split_flat
from nbrollout.engines.litert import dense_source
from nbrollout.engines.litert.dense_source import ROWS, PlacedLayer
from nbrollout.platform.aligned import aligned_zeros
from nbrollout.platform.machine_code import compile_source

_MAX_LAYERS = 8
_MAX_UNITS = 1024
"""With more layers, or more units in all, compiling takes long, and LiteRT's own cost for a call hardly counts."""
_CHECKED_ROWS = 62
_TIMED_BLOCKS = 32


class DenseCode:
    """A `Network` that can be called in place. Its weights are a flat vector with all of the graph's."""

    def __init__(self, layers: tuple[PlacedLayer, ...], size: int, source: int) -> None:
        self._layers = layers
        self._source = source
        self._address, self._kept = _compiled(layers)
        self._weights = aligned_zeros(size)
        self._call: InPlaceCall | None = None
        self._seconds_per_block = 0.0
        invoke = self.in_place(_TIMED_BLOCKS * ROWS).invoke
        self._seconds_per_block = min(timeit.repeat(invoke, number=1, repeat=3)) / _TIMED_BLOCKS
        self._call = None

    def load(self, weights: np.ndarray) -> "DenseCode":
        self._weights[...] = weights
        return self

    def __call__(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = leaves[self._source]
        call = self.in_place(len(rows))
        call.inputs[...] = rows.reshape(call.inputs.shape)
        call.invoke()
        return [call.outputs.copy()]

    def in_place(self, rows: int) -> InPlaceCall:
        if self._call is None or len(self._call.inputs) != rows:
            blocks = math.ceil(rows / ROWS)
            inputs = np.zeros((blocks * ROWS, self._layers[0].height), np.float32)
            outputs = np.zeros((blocks * ROWS, self._layers[-1].width), np.float32)
            words = np.array([self._weights.ctypes.data, inputs.ctypes.data, outputs.ctypes.data, blocks], np.int64)
            function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._address)
            invoke = functools.partial(function, words.ctypes.data)
            vars(invoke)["memory"] = self._kept, self._weights, words  # An address alone keeps nothing alive.
            direct = MachineCall(self._address, words.ctypes.data, blocks * self._seconds_per_block)
            self._call = InPlaceCall(invoke, inputs[:rows], outputs[:rows], direct)
        return self._call


def checked_code(
    feed: NetworkInput,
    layers: Sequence[DenseLayer],
    shapes: Sequence[tuple[int, ...]],
    load: Callable[[Sequence[np.ndarray]], Network],
) -> DenseCode | None:
    """None unless the network and the CPU are fit for it, and it gives the same bits as the networks from `load`."""
    *offsets, size = itertools.accumulate(map(math.prod, shapes), initial=0)
    placed = tuple(
        PlacedLayer(offsets[kernel], offsets[bias], activation, adds_bias_last, *shapes[kernel])
        for kernel, bias, activation, adds_bias_last in layers
    )
    if not _is_fit(placed):
        return None
    code = DenseCode(placed, size, feed.source)
    rng = np.random.default_rng(0)
    weights = rng.normal(size=size).astype(np.float32)
    without_biases = np.zeros_like(weights)
    for layer in placed:
        kernel = slice(layer.kernel, layer.kernel + layer.height * layer.width)
        weights[kernel] /= math.sqrt(layer.height)
        without_biases[kernel] = weights[kernel]
    # The rows go from subnormal to huge, and most are of an ordinary size.
    scales = 10.0 ** np.concatenate([[-40, -38, -37, -20, 3, 6, 30], rng.normal(size=_CHECKED_ROWS - 7)])
    rows = (rng.normal(size=(_CHECKED_ROWS, *feed.shape)) * scales[:, None]).astype(np.float32)
    rows[-3:, 0] = np.nan, np.inf, -np.inf
    leaves = [rows] * (feed.source + 1)
    for each in (weights, without_biases):
        if not np.array_equal(code.load(each)(leaves), load(split_flat(each, shapes))(leaves), equal_nan=True):
            return None
    return code


def _is_fit(layers: Sequence[PlacedLayer]) -> bool:
    is_small = len(layers) <= _MAX_LAYERS and sum(layer.width for layer in layers) <= _MAX_UNITS
    has_wide_softmax = any(each.activation == "softmax" and each.width > dense_source.MAX_SOFTMAX for each in layers)
    return is_small and not has_wide_softmax and _has_feature("fma")


def _has_feature(name: str) -> bool:
    """Whether this is an x86 CPU that has these instructions."""
    return binding.get_process_triple().startswith("x86_64") and bool(binding.get_host_cpu_features().get(name))


@functools.lru_cache(16)
def _compiled(layers: tuple[PlacedLayer, ...]) -> tuple[int, object]:
    """The function's address, and what must be kept for as long as that is used."""
    lanes = 64 if _has_feature("avx512f") else 16  # The sums of so many outputs fill half of the CPU's registers.
    address_of = compile_source(dense_source.source(layers, lanes))
    return address_of("forward"), address_of
