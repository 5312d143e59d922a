"""Runs an ONNX model: with its weights inside it, or with them as further inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nbrollout.engines.base import InPlaceCall, Network, NetworkChooser, NetworkInput, split_flat
from nbrollout.errors import import_extra

_ONLY_FATAL_ERRORS = 4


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


class SessionNetwork:
    """A `Network` in ONNX Runtime. `weights` are the model's last inputs, if it has none inside it."""

    def __init__(self, model: bytes, feeds: Sequence[NetworkInput], weights: Sequence[np.ndarray] = ()) -> None:
        self._session = open_session(model)
        names = [each.name for each in self._session.get_inputs()]
        self._inputs = list(zip(names[: len(feeds)], feeds, strict=True))
        self._weights = dict(zip(names[len(feeds) :], weights, strict=True))
        self._outputs = [each.name for each in self._session.get_outputs()]
        self._in_place: InPlaceCall | None = None

    def __call__(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._weights and len(leaves[0]) == 1:
            # With weights as inputs, one row would take another kernel, which rounds differently.
            return [each[:1] for each in self([np.repeat(leaf, 2, 0) for leaf in leaves])]
        given = {name: feed.take(leaves) for name, feed in self._inputs}
        return self._session.run(self._outputs, given | self._weights)

    def in_place(self, rows: int) -> InPlaceCall | None:
        if self._in_place is None or len(self._in_place.inputs) != rows:
            self._in_place = self._bound(rows)
        return self._in_place

    def _bound(self, rows: int) -> InPlaceCall | None:
        """Binds the session to two new arrays, for its input and its output."""
        ((name, feed),) = self._inputs
        if len(self._outputs) > 1 or (self._weights and rows == 1):
            return None
        inputs = {name: np.zeros((rows, *feed.shape), np.float32), **self._weights}
        (output,) = self._session.run(self._outputs, inputs)
        if output.dtype != np.float32:
            return None
        binding = self._session.io_binding()
        for each, array in inputs.items():
            binding.bind_input(each, "cpu", 0, np.float32, array.shape, array.ctypes.data)
        binding.bind_output(self._outputs[0], "cpu", 0, np.float32, output.shape, output.ctypes.data)
        # The public method takes a quarter of a small network's time. If these names go away, nothing runs in place.
        invoke = partial(self._session._sess.run_with_iobinding, binding._iobinding, None)
        return InPlaceCall(invoke, inputs[name].reshape(rows, -1), output.reshape(rows, -1))


class ReusableSession:
    """A `ReusableNetwork`: new weights are copied into the memory that the session reads, so it isn't opened again.

    With the call in place, a `collect` of 8 CartPoles with new weights is about 1.2 times as fast.
    """

    def __init__(
        self,
        model: bytes,
        feeds: Sequence[NetworkInput],
        shapes: Sequence[tuple[int, ...]],
        *,
        sources: Sequence[int],
        load_many: Callable[[list[list[np.ndarray]]], NetworkChooser],
    ) -> None:
        self._shapes = shapes
        self._flat = np.zeros(sum(int(np.prod(shape)) for shape in shapes), np.float32)
        weights = split_flat(self._flat, shapes)
        self._network = SessionNetwork(model, feeds, [weights[source] for source in sources])
        self._load_many = load_many

    def load(self, weights: np.ndarray) -> Network:
        self._flat[:] = weights
        return self._network

    def load_many(self, weights: np.ndarray) -> NetworkChooser:
        return self._load_many([split_flat(row, self._shapes) for row in weights])
