"""Works out how much memory a LiteRT model from a file would take, without running it.

A model states each tensor's shape, but LiteRT doesn't hold it to that: an operator such as FILL makes whatever shape
its operand says. So those operands are followed back to constants and to the shapes of other tensors.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from nbrollout.core.validation import TooLarge, UnboundedGraph, check_fits_in_memory
from nbrollout.engines.litert.operators import kind_of, read_by, shape_of

MAX_TENSOR_BYTES = 128 << 20
"""For one observation. It is what 64 float channels take at half of full HD's height and width."""
_MAX_FOLLOWED = 64
"""A tensor with more numbers than this is taken to be data, and not a shape."""
_MAX_OPERATORS = 200_000
"""Subgraphs that call each other many times could otherwise make the check itself take for ever."""

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPES = {getattr(schema.TensorType, name.upper()): np.dtype(name) for name in ("int32", "int64", "float32", "bool")}

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "POW": np.power,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2,
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "SELECT_V2": np.where,
}
"""The operators that broadcast their operands against each other."""


def _packed(options: Any, *parts: np.ndarray) -> np.ndarray:
    return np.stack(parts, options.axis)


def _concatenated(options: Any, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, options.axis)


_SHAPE_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "SELECT": lambda options, condition, a, b: np.where(condition, a, b),
    "CAST": lambda options, x: x,
    "ABS": lambda options, x: np.abs(x),
    "NEG": lambda options, x: -x,
    "CEIL": lambda options, x: np.ceil(x),
    "FLOOR": lambda options, x: np.floor(x),
    "RESHAPE": lambda options, x, shape: x.reshape(shape),
    "EXPAND_DIMS": lambda options, x, axis: np.expand_dims(x, axis.item()),
    "SQUEEZE": lambda options, x: x.squeeze(),
    "PACK": _packed,
    "UNPACK": lambda options, x: list(np.moveaxis(x, options.axis, 0)),
    "CONCATENATION": _concatenated,
    "GATHER": lambda options, x, indices: np.take(x, indices, options.axis),
    "SLICE": lambda options, x, start, size: x[tuple(slice(a, None if n < 0 else a + n) for a, n in zip(start, size))],
    "STRIDED_SLICE": lambda options, x, starts, ends, strides: x[_slices(options, starts, ends, strides)],
    "REDUCE_PROD": lambda options, x, axes: x.prod(tuple(axes.flat), keepdims=options.keepDims),
    "REDUCE_MAX": lambda options, x, axes: x.max(tuple(axes.flat), keepdims=options.keepDims),
    "SUM": lambda options, x, axes: x.sum(tuple(axes.flat), keepdims=options.keepDims),
    "FILL": lambda options, shape, value: np.full(shape, value),
    "RANGE": lambda options, start, limit, step: np.arange(start, limit, step),
    "BROADCAST_ARGS": lambda options, a, b: np.array(np.broadcast_shapes(tuple(a), tuple(b))),
}
"""What else networks compute shapes with. Each takes the operator's options and the values of its operands."""


@dataclass(frozen=True)
class _Tensor:
    """What is known of a tensor for one observation."""

    shape: tuple[int, ...]
    """As the model states it, with 1 for a size that may vary."""
    value: np.ndarray | None = None
    excesses: dict[int, float] = field(default_factory=dict)
    """By how many times each operator that led to this tensor makes more than the model states."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def numbers(self) -> list[Any]:
        if self.value is None:
            raise UnboundedGraph("it computes the size of a tensor as it runs, so it could take any amount of memory")
        return self.value.ravel().tolist()

    def product(self) -> int:
        return math.prod(map(abs, self.numbers()))


def _padded(x: _Tensor, paddings: _Tensor, *_: _Tensor) -> int:
    added = paddings.numbers()
    return math.prod(size + before + after for size, before, after in zip(x.shape, added[::2], added[1::2]))


def _range_length(*operands: _Tensor) -> float:
    start, limit, step = (each.numbers()[0] for each in operands)
    return abs((limit - start) / step)


def _broadcast(*operands: _Tensor) -> int:
    rank = max(len(each.shape) for each in operands)
    shapes = [(1,) * (rank - len(each.shape)) + each.shape for each in operands]
    return math.prod(map(max, zip(*shapes)))


def _resized(images: _Tensor, size: _Tensor) -> int:
    return size.product() * math.prod(images.shape[-1:])


def _with_segments(data: _Tensor, ids: _Tensor, segments: _Tensor) -> int:
    return segments.product() * math.prod(data.shape[len(ids.shape) :])


_COUNTS: dict[str, Callable[..., float]] = {
    **dict.fromkeys([*_ELEMENTWISE, "PRELU"], _broadcast),
    **dict.fromkeys(["FILL", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"], lambda shape, *_: shape.product()),
    **dict.fromkeys(["TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"], lambda shape, *_: shape.product()),
    **dict.fromkeys(["BROADCAST_TO", "SPARSE_TO_DENSE"], lambda x, shape, *_: shape.product()),
    **dict.fromkeys(["TILE", "ONE_HOT", "MULTINOMIAL", "DILATE"], lambda x, times, *_: x.count * times.product()),
    **dict.fromkeys(["PAD", "PADV2", "MIRROR_PAD"], _padded),
    **dict.fromkeys(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], _resized),
    **dict.fromkeys([f"UNSORTED_SEGMENT_{how}" for how in ("SUM", "PROD", "MAX", "MIN")], _with_segments),
    "SEGMENT_SUM": lambda data, ids: (max(ids.numbers()) + 1) * math.prod(data.shape[1:]),
    "SCATTER_ND": lambda indices, updates, shape: shape.product(),
    "SPACE_TO_BATCH_ND": lambda x, block, paddings: _padded(_Tensor(x.shape[1:]), paddings) * x.shape[-1],
    "RFFT2D": lambda x, lengths: math.prod(x.shape[:-2]) * lengths.product(),
    "RANGE": _range_length,
}
"""For the operators that can make far more than they are given, how many numbers they make from their operands."""


def check_sizes(model: Any, content: bytes) -> None:
    """Raises `TooLarge` if an unpacked model would take absurd memory, and `UnboundedGraph` if that can't be told."""
    walk = _Walk(model, content)
    with np.errstate(all="ignore"):
        walk.through(0, ())
    check_fits_in_memory(walk.total_bytes, "its graph's tensors")


class _Walk:
    """One pass over a model's operators, in the order in which they would run."""

    def __init__(self, model: Any, content: bytes) -> None:
        self._model = model
        self._content = memoryview(content)
        self._operators = 0
        self.total_bytes = 0

    def through(self, number: int, arguments: Sequence[_Tensor]) -> dict[int, float]:
        """Checks one subgraph, and returns the excesses of its outputs."""
        graph = self._model.subgraphs[number]
        known = {int(index): _Tensor(_stated(graph.tensors[index])) for index in _listed(graph.inputs)}
        for index, argument in zip(_listed(graph.inputs), arguments):
            known[index] = _Tensor(known[index].shape, argument.value, argument.excesses)
        for index, tensor in enumerate(graph.tensors or ()):
            if not len(self._data(tensor)):
                self.total_bytes += self._checked_bytes(tensor, 1)
            known.setdefault(index, _Tensor(_stated(tensor), self._constant(tensor)))

        for step in graph.operators or ():
            self._operators += 1
            if self._operators > _MAX_OPERATORS:
                raise TooLarge(f"its graph has over {_MAX_OPERATORS:,} operations")
            kind = _KINDS.get(kind_of(self._model, step), "CUSTOM")
            if kind in ("CUSTOM", "DELEGATE") or kind.startswith("STABLEHLO"):
                raise ValueError(f"its graph has an operation that nbrollout never writes ({kind})")
            operands = [known[index] for index in read_by(step)]
            results = [graph.tensors[index] for index in _listed(step.outputs)]
            excesses = _excesses_of(operands) | self._through_called(kind, step.builtinOptions, operands)
            count = _COUNTS[kind](*operands) if kind in _COUNTS else 0
            stated = math.prod(_stated(results[0])) if results else count
            if count > stated:
                excesses[self._operators] = count / max(stated, 1)
            if _is_outer_product([shape_of(graph.tensors[index]) for index in read_by(step)]):
                # What makes both operands too large makes the result too large twice over.
                shared = operands[0].excesses.keys() & operands[1].excesses.keys()
                excesses[-self._operators] = math.prod(excesses[each] for each in shared)
            values = _followed(kind, step.builtinOptions, operands) if count <= _MAX_FOLLOWED else []
            for at, (index, result) in enumerate(zip(_listed(step.outputs), results)):
                self._checked_bytes(result, math.prod(excesses.values()))
                value = values[at].astype(_DTYPES[result.type]) if at < len(values) and result.type in _DTYPES else None
                known[index] = _Tensor(_stated(result), value, excesses)
        return _excesses_of([known[index] for index in _listed(graph.outputs)])

    def _through_called(self, kind: str, options: Any, operands: list[_Tensor]) -> dict[int, float]:
        if kind == "IF":
            branches = options.thenSubgraphIndex, options.elseSubgraphIndex
            return self.through(branches[0], operands[1:]) | self.through(branches[1], operands[1:])
        if kind == "WHILE":
            body = self._model.subgraphs[options.bodySubgraphIndex]
            # Only a variable that the body hands on as it got it has a known value in every round.
            arguments = [
                each if before == after else _Tensor(each.shape, None, each.excesses)
                for each, before, after in zip(operands, _listed(body.inputs), _listed(body.outputs))
            ]
            self.through(options.condSubgraphIndex, arguments)
            return self.through(options.bodySubgraphIndex, arguments)
        if kind == "CALL_ONCE":
            return self.through(options.initSubgraphIndex, ())
        return {}

    def _checked_bytes(self, tensor: Any, excess: float) -> int:
        size = math.prod(_stated(tensor)) * (_DTYPES[tensor.type].itemsize if tensor.type in _DTYPES else 4) * excess
        # A tensor may be as large as the weights, of which it can be a transpose.
        if not size <= max(MAX_TENSOR_BYTES, len(self._content)):
            raise TooLarge(f"one tensor of its graph would take {size:,.0f} bytes for each observation")
        return int(size)

    def _data(self, tensor: Any) -> Any:
        buffer = self._model.buffers[tensor.buffer]
        if buffer.data is not None:
            return buffer.data
        return self._content[buffer.offset : buffer.offset + buffer.size] if buffer.offset > 1 else b""

    def _constant(self, tensor: Any) -> np.ndarray | None:
        data = self._data(tensor)
        shape = _stated(tensor)
        if tensor.type not in _DTYPES or math.prod(shape) > _MAX_FOLLOWED or (not len(data) and 0 not in shape):
            return None
        return np.frombuffer(data, _DTYPES[tensor.type], math.prod(shape)).reshape(shape)


def _excesses_of(tensors: list[_Tensor]) -> dict[int, float]:
    return {step: excess for tensor in tensors for step, excess in tensor.excesses.items()}


def _followed(kind: str, options: Any, operands: list[_Tensor]) -> list[np.ndarray]:
    """The values of an operator's results, if they are small and follow from constants and shapes alone."""
    if kind == "SHAPE":
        return [np.array(operands[0].shape)]
    if kind == "RANK":
        return [np.array(len(operands[0].shape))]
    values = [each.value for each in operands]
    if (kind not in _ELEMENTWISE and kind not in _SHAPE_ARITHMETIC) or any(value is None for value in values):
        return []
    try:
        found = _ELEMENTWISE[kind](*values) if kind in _ELEMENTWISE else _SHAPE_ARITHMETIC[kind](options, *values)
    except (ValueError, IndexError, TypeError):
        return []  # A size of 1 in place of one that varies can make the operands misfit.
    results = [np.asarray(each) for each in (found if isinstance(found, list) else [found])]
    return results if all(each.size <= _MAX_FOLLOWED for each in results) else []


def _is_outer_product(shapes: list[list[int]]) -> bool:
    """Whether each of two operands varies in size along an axis on which the other has one entry."""
    if len(shapes) < 2:
        return False
    rank = max(map(len, shapes[:2]))
    pairs = list(zip(*[[1] * (rank - len(shape)) + shape for shape in shapes[:2]]))
    return (-1, 1) in pairs and (1, -1) in pairs


def _slices(options: Any, starts: np.ndarray, ends: np.ndarray, strides: np.ndarray) -> tuple[Any, ...]:
    """The NumPy index that a STRIDED_SLICE stands for."""
    index: list[Any] = []
    for axis, (start, end, stride) in enumerate(zip(starts, ends, strides)):
        bit = 1 << axis
        if options.ellipsisMask & bit:
            index.append(...)
        elif options.newAxisMask & bit:
            index.append(None)
        elif options.shrinkAxisMask & bit:
            index.append(start)
        else:
            index.append(
                slice(None if options.beginMask & bit else start, None if options.endMask & bit else end, stride)
            )
    return tuple(index)


def _stated(tensor: Any) -> tuple[int, ...]:
    # LiteRT starts from `shape`, which has 1 where `shapeSignature` has -1.
    return tuple(abs(int(size)) for size in _listed(tensor.shape))


def _listed(indices: Any) -> list[int]:
    return [] if indices is None else list(map(int, indices))
