"""LiteRT's interpreter for one model, called by the quickest way that this release of LiteRT offers.

Each call through LiteRT's Python class costs about as much as a small network, so this goes to the native object behind
it. That object is private. If it is missing or takes other arguments, the public methods give the same results.
"""

import contextlib
import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbrollout.engines.base import InPlaceCall
from nbrollout.engines.quiet import without_native_stderr

_has_announced = False


class LiteInterpreter:
    """Call `resize` before anything else. `inputs` and `outputs` are the indices of those tensors."""

    inputs: list[int]
    outputs: list[int]
    set_tensor: Callable[[int, np.ndarray], None]
    get_tensor: Callable[[int], np.ndarray]
    invoke: Callable[[], None]

    def __init__(self, model: bytes, **options: Any) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._public = Interpreter(model_content=model, num_threads=1, **options)
        self._native: Any = None
        self._is_tried = False
        self._in_place: InPlaceCall | None = None
        with contextlib.suppress(AttributeError, TypeError):
            self._use_native()
        if self._native is None:
            self._use_public()

    def resize(self, shapes: Mapping[int, Sequence[int]]) -> None:
        """Gives these inputs new shapes, and allocates the memory of all tensors."""
        global _has_announced
        self._in_place = None
        # The first interpreter of a process announces its CPU kernels, which the notebook would show in red.
        with contextlib.nullcontext() if _has_announced else without_native_stderr():
            if self._native is not None and not self._resize_natively(shapes):
                self._use_public()
            if self._native is None:
                for index, shape in shapes.items():
                    self._public.resize_tensor_input(index, shape)
                self._public.allocate_tensors()
        _has_announced = True

    def in_place(self) -> InPlaceCall | None:
        """For a model from its first input to its one output, neither of which moves in memory once it has run."""
        if self._in_place is None and self._native is not None:
            self.invoke()
            inputs = self._public.tensor(self.inputs[0])()
            outputs = self._public.tensor(self.outputs[0])()
            if inputs.dtype == outputs.dtype == np.float32:
                self._in_place = InPlaceCall(self.invoke, self._rows_at(inputs), self._rows_at(outputs))
        return self._in_place

    def _rows_at(self, tensor: np.ndarray) -> np.ndarray:
        """The same memory as a matrix. LiteRT's own view would make its public methods refuse to run."""
        memory: Any = (ctypes.c_float * tensor.size).from_address(tensor.ctypes.data)
        memory.owner = self._public
        return np.frombuffer(memory, np.float32).reshape(-1, tensor.shape[-1])

    def _use_native(self) -> None:
        native = self._public._interpreter
        self.inputs = native.InputIndices().tolist()
        self.outputs = native.OutputIndices().tolist()
        self.set_tensor = native.SetTensor
        self.get_tensor = native.GetTensor
        self.invoke = native.Invoke
        self._native = native

    def _use_public(self) -> None:
        # The public methods refuse to run while anything else refers to the native object.
        self._native = None
        self.set_tensor = self._public.set_tensor
        self.get_tensor = self._public.get_tensor
        self.invoke = self._public.invoke
        self.inputs = [int(each["index"]) for each in self._public.get_input_details()]
        self.outputs = [int(each["index"]) for each in self._public.get_output_details()]

    def _resize_natively(self, shapes: Mapping[int, Sequence[int]]) -> bool:
        """False if the native methods don't take the arguments that we know."""
        try:
            for index, shape in shapes.items():
                self._native.ResizeInputTensor(index, np.array(shape, np.int32), False)
            self._native.AllocateTensors()
            if self.inputs and not self._is_tried:
                with contextlib.suppress(ValueError):  # An input of no numbers can't be read.
                    self.set_tensor(self.inputs[0], self.get_tensor(self.inputs[0]))
                self._is_tried = True
        except (AttributeError, TypeError):
            return False
        return True
