"""Splits a converted graph in two, so that a worker can take new weights without converting.

    weights ──▶ preparing graph ──▶ constants ──┐    once per update: transposes, batch normalisation's factors
    observations ───────────────────────────────┴──▶ stepping graph ──▶ outputs

LiteRT rearranges constants for its fast kernels once, when it loads a graph. If the weights stayed inputs, it would
have to do so at every step.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from nbrollout.engines.base import NetworkInput
from nbrollout.engines.litert.dense_model import dense_layers, dense_model
from nbrollout.engines.litert.graph import ALIGNMENT, Constant, LiteGraph
from nbrollout.engines.litert.operators import kind_of, read_by, shape_of

_BYTES = {
    "FLOAT32": 4,
    "FLOAT64": 8,
    "FLOAT16": 2,
    "INT64": 8,
    "INT32": 4,
    "INT16": 2,
    "INT8": 1,
    "UINT8": 1,
    "BOOL": 1,
}
_ITEM_BYTES = {getattr(schema.TensorType, name): size for name, size in _BYTES.items()}


def split_graph(flatbuffer: bytes, inputs: list[str], outputs: list[str], feeds: Sequence[NetworkInput]) -> LiteGraph:
    model = schema.ModelT.InitFromPackedBuf(flatbuffer, 0)
    model.metadata = model.metadataBuffer = model.signatureDefs = None
    graph = model.subgraphs[0]
    by_name = {graph.tensors[index].name.decode(): int(index) for index in graph.inputs}
    fed = [by_name[name] for name in inputs[: len(feeds)]]
    weights = {by_name[name]: number for number, name in enumerate(inputs[len(feeds) :])}
    # The converter orders a dict's outputs by name.
    results = [int(graph.outputs[sorted(outputs).index(name)]) for name in outputs]

    # An operator belongs to the stepping graph if anything that it reads depends on the observations.
    varying = set(fed)
    preparing = list[Any]()
    stepping = list[Any]()
    for operator in graph.operators or ():
        if varying.isdisjoint(read_by(operator)):
            preparing.append(operator)
        else:
            stepping.append(operator)
            varying.update(map(int, operator.outputs))
    transposed = _fuse_dense_layers(model, stepping, varying, results)

    made = {int(index) for operator in preparing for index in operator.outputs}
    needed = {index for operator in stepping for index in read_by(operator)} | set(results)
    prepared = sorted({transposed.get(index, index) for index in needed} & made)
    constants = []
    trailing = []
    for index in sorted(needed):
        origin = transposed.get(index, index)
        if origin in made or origin in weights:
            number = weights[origin] if origin in weights else len(weights) + prepared.index(origin)
            constants.append(Constant(number, index in transposed))
            trailing.append(index)

    prepare = _packed(_part(model, preparing, list(weights), prepared)) if prepared else None
    fixed_batch = not any(-1 in shape_of(graph.tensors[index]) for index in fed)
    header = _with_trailing_constants(_part(model, stepping, fed, results), trailing)
    dense = dense_layers(
        model, preparing=preparing, stepping=stepping, ends=fed + results, weights=weights, transposed=transposed
    )
    shapes = [tuple(map(int, graph.tensors[index].shape)) for index in weights]
    second = _packed(dense_model(dense, [shapes[layer.kernel] for layer in dense])) if dense else None
    return LiteGraph(
        tuple(feeds), header, tuple(constants), prepare, by_rows=fixed_batch, dense_layers=dense, dense_model=second
    )


def _fuse_dense_layers(model: Any, operators: list[Any], varying: set[int], results: list[int]) -> dict[int, int]:
    """Makes one operator of a product and its bias, as the converter would have done had they been constants.

    Gives the new kernel tensors, each with the tensor that it is the transpose of.
    """
    tensors = model.subgraphs[0].tensors
    kinds = schema.BuiltinOperator
    transposed = {}
    dense = schema.OperatorCodeT()
    dense.builtinCode = dense.deprecatedBuiltinCode = kinds.FULLY_CONNECTED
    model.operatorCodes.append(dense)
    for product in list(operators):
        if kind_of(model, product) != kinds.BATCH_MATMUL or product.builtinOptions.adjX:
            continue
        rows, kernel = read_by(product)
        if kernel in varying or [len(shape_of(tensors[index])) for index in (rows, kernel)] != [2, 2]:
            continue
        if tensors[kernel].type != schema.TensorType.FLOAT32 or model.buffers[tensors[kernel].buffer].data is not None:
            continue
        if not product.builtinOptions.adjY:
            tensors.append(copy.copy(tensors[kernel]))
            tensors[-1].shape = list(tensors[kernel].shape)[::-1]
            tensors[-1].shapeSignature = None
            transposed[len(tensors) - 1] = kernel
            kernel = len(tensors) - 1
        product.opcodeIndex = len(model.operatorCodes) - 1
        product.inputs = [rows, kernel, -1]
        product.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
        product.builtinOptions = schema.FullyConnectedOptionsT()
        result = int(product.outputs[0])
        readers = [operator for operator in operators if result in read_by(operator)]
        if len(readers) == 1 and result not in results and kind_of(model, readers[0]) == kinds.ADD:
            bias = next((index for index in read_by(readers[0]) if index not in varying), None)
            if bias is not None and shape_of(tensors[bias]) == [tensors[kernel].shape[0]]:
                product.inputs = [rows, kernel, bias]
                product.outputs = readers[0].outputs
                product.builtinOptions.fusedActivationFunction = readers[0].builtinOptions.fusedActivationFunction
                operators.remove(readers[0])
    return transposed


def _part(model: Any, operators: list[Any], inputs: list[int], outputs: list[int]) -> Any:
    part = copy.copy(model)
    graph = copy.copy(model.subgraphs[0])
    graph.operators = operators
    graph.inputs = inputs
    graph.outputs = outputs
    graph.tensors = [copy.copy(tensor) for tensor in graph.tensors]
    part.subgraphs = [graph, *model.subgraphs[1:]]
    part.buffers = list(model.buffers)
    return part


def _packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _with_trailing_constants(model: Any, trailing: list[int]) -> bytes:
    """The start of a model file that goes on with the `trailing` tensors' bytes, each padded to the alignment."""
    buffers = []
    for index in trailing:
        tensor = model.subgraphs[0].tensors[index]
        buffer = schema.BufferT()
        shape = shape_of(tensor)
        if -1 in shape or 0 in shape:
            raise ValueError("the shape of something that it computes from its weights isn't fixed")
        buffer.offset = 2  # A stand-in for the real offset. To LiteRT, 0 and 1 mean that there is none.
        buffer.size = math.prod(map(int, shape)) * _ITEM_BYTES[tensor.type]
        tensor.buffer = len(model.buffers)
        model.buffers.append(buffer)
        buffers.append(buffer)
    # An offset takes eight bytes whatever its value, so a first packing gives the length.
    length = _aligned(len(_packed(model)))
    for buffer, start in zip(buffers, np.cumsum([length, *[_aligned(buffer.size) for buffer in buffers]])):
        buffer.offset = int(start)
    return _packed(model).ljust(length, b"\0")


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
