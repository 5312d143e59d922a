"""Writes, in the notebook, a second LiteRT model of a dense network, which takes its weights as inputs.

LiteRT's fast kernels start each sum from the bias. They round in the same way here, because each layer's input gets a
column of ones in front, and its kernel the bias on top.
"""

from collections.abc import Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from nbrollout.policy.engines.base import DenseLayer


def dense_model(layers: Sequence[DenseLayer], shapes: Sequence[tuple[int, ...]]) -> Any:
    """`shapes` are those of the layers' kernels.

    The inputs are the observations, the ones, and each layer's bias and kernel as one matrix. All have a first axis for
    sets of weights, and the first two a second axis for the rows that each set gets.
    """
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.buffers, model.operatorCodes = 3, [graph], [schema.BufferT()], []
    graph.tensors, graph.operators = [], []

    def tensor(*shape: int) -> int:
        graph.tensors.append(made := schema.TensorT())
        made.shape, made.shapeSignature = list(map(abs, shape)), list(shape)
        return len(graph.tensors) - 1

    def operation(kind: str, inputs: list[int], width: int, options: Any = None) -> int:
        model.operatorCodes.append(code := schema.OperatorCodeT())
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, kind)
        graph.operators.append(made := schema.OperatorT())
        made.opcodeIndex, made.inputs, made.outputs = len(model.operatorCodes) - 1, inputs, [tensor(-1, -1, width)]
        if options is not None:
            made.builtinOptions = options
            made.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        return int(made.outputs[0])

    side_by_side, softmax = schema.ConcatenationOptionsT(), schema.SoftmaxOptionsT()
    side_by_side.axis, softmax.beta = 2, 1.0
    rows, ones = graph.inputs = [tensor(-1, -1, shapes[0][0]), tensor(-1, -1, 1)]
    for (_, _, activation), (height, width) in zip(layers, shapes, strict=True):
        graph.inputs.append(tensor(-1, height + 1, width))
        rows = operation("CONCATENATION", [ones, rows], height + 1, side_by_side)
        rows = operation("BATCH_MATMUL", [rows, graph.inputs[-1]], width, schema.BatchMatMulOptionsT())
        if activation != "linear":
            rows = operation(activation.upper(), [rows], width, softmax if activation == "softmax" else None)
    graph.outputs = [rows]
    return model
