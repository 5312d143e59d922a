"""Recognises a plain dense network, and writes a second LiteRT model that takes its weights as inputs.

Both must round alike. LiteRT's fast kernels start each sum from the bias, so in the second model, each layer's input
gets a column of ones in front, and its kernel the bias on top. Where the first adds the bias last, both go last.
"""

from collections.abc import Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from nbrollout.engines.base import DenseLayer
from nbrollout.engines.litert.operators import kind_of, read_by, shape_of

_KINDS = schema.BuiltinOperator
_ACTIVATIONS = {_KINDS.TANH: "tanh", _KINDS.RELU: "relu", _KINDS.SOFTMAX: "softmax"}
_FUSED = {schema.ActivationFunctionType.NONE: "linear", schema.ActivationFunctionType.RELU: "relu"}


def dense_layers(
    model: Any,
    *,
    preparing: list[Any],
    stepping: list[Any],
    ends: list[int],
    weights: dict[int, int],
    transposed: dict[int, int],
) -> tuple[DenseLayer, ...]:
    """The layers, if the `stepping` operators lead in a line from one end to the other and do only what those do.

    `weights` has each weight's number by its tensor, and `transposed` the tensor that each kernel is the transpose of.
    """
    if len(ends) != 2:
        return ()
    tensors = model.subgraphs[0].tensors
    layers = list[DenseLayer]()
    current, last = ends
    kernels = {index: weights[origin] for index, origin in transposed.items() if origin in weights}
    for operator in preparing:  # The converter transposes a single row or column by reshaping it.
        if kind_of(model, operator) == _KINDS.RESHAPE and read_by(operator)[0] in weights:
            origin = read_by(operator)[0]
            shape = shape_of(tensors[origin])
            made = int(operator.outputs[0])
            if len(shape) == 2 and 1 in shape and shape_of(tensors[made]) == shape[::-1]:
                kernels[made] = weights[origin]
    unbiased = None
    for operator in stepping:
        kind = kind_of(model, operator)
        rows, *others = read_by(operator) or [-1]
        options = operator.builtinOptions
        fused = _FUSED.get(getattr(options, "fusedActivationFunction", -1))
        has_bias = bool(others) and others[-1] in weights and fused is not None
        has_bias = has_bias and shape_of(tensors[others[-1]]) == shape_of(tensors[operator.outputs[0]])[1:]
        if rows != current or len(shape_of(tensors[rows])) != 2:
            return ()
        if unbiased is not None:
            if kind != _KINDS.ADD or not has_bias or shape_of(tensors[rows])[1:] != shape_of(tensors[others[0]]):
                return ()
            layers.append(DenseLayer(unbiased, weights[others[0]], str(fused), adds_bias_last=True))
            unbiased = None
        elif kind == _KINDS.FULLY_CONNECTED and others[0] in kernels and len(others) == 2 and has_bias:
            layers.append(DenseLayer(kernels[others[0]], weights[others[1]], str(fused)))
        elif kind == _KINDS.FULLY_CONNECTED and others[0] in kernels and len(others) == 1 and fused == "linear":
            unbiased = kernels[others[0]]
        elif kind in _ACTIVATIONS and layers and layers[-1].activation == "linear" and getattr(options, "beta", 1) == 1:
            layers[-1] = layers[-1]._replace(activation=_ACTIVATIONS[kind])
        else:
            return ()
        current = int(operator.outputs[0])
    return tuple(layers) if current == last and unbiased is None else ()


def dense_model(layers: Sequence[DenseLayer], shapes: Sequence[tuple[int, ...]]) -> Any:
    """`shapes` are those of the layers' kernels.

    The inputs are the observations, the ones, and each layer's bias and kernel as one matrix. All have a first axis for
    sets of weights, and the first two a second axis for the rows that each set gets.
    """
    tensors = list[Any]()
    operators = list[Any]()
    codes = list[Any]()

    def tensor(*shape: int) -> int:
        made = schema.TensorT()
        tensors.append(made)
        made.shape = list(map(abs, shape))
        made.shapeSignature = list(shape)
        return len(tensors) - 1

    def operation(kind: str, inputs: list[int], width: int, options: Any = None) -> int:
        code = schema.OperatorCodeT()
        codes.append(code)
        code.builtinCode = code.deprecatedBuiltinCode = getattr(_KINDS, kind)
        made = schema.OperatorT()
        operators.append(made)
        made.opcodeIndex = len(codes) - 1
        made.inputs = inputs
        made.outputs = [tensor(-1, -1, width)]
        if options is not None:
            made.builtinOptions = options
            made.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        return int(made.outputs[0])

    side_by_side = schema.ConcatenationOptionsT()
    softmax = schema.SoftmaxOptionsT()
    side_by_side.axis = 2
    softmax.beta = 1.0
    rows = tensor(-1, -1, shapes[0][0])
    ones = tensor(-1, -1, 1)
    inputs = [rows, ones]
    for (_, _, activation, adds_bias_last), (height, width) in zip(layers, shapes, strict=True):
        inputs.append(tensor(-1, height + 1, width))
        rows = operation("CONCATENATION", [rows, ones] if adds_bias_last else [ones, rows], height + 1, side_by_side)
        rows = operation("BATCH_MATMUL", [rows, inputs[-1]], width, schema.BatchMatMulOptionsT())
        if activation != "linear":
            rows = operation(activation.upper(), [rows], width, softmax if activation == "softmax" else None)

    graph = schema.SubGraphT()
    graph.tensors = tensors
    graph.operators = operators
    graph.inputs = inputs
    graph.outputs = [rows]
    model = schema.ModelT()
    model.version = 3
    model.subgraphs = [graph]
    model.buffers = [schema.BufferT()]
    model.operatorCodes = codes
    return model
