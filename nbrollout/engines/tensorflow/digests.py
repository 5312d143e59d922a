"""Hashes TensorFlow graphs, so that what was converted or compiled for one network serves all that are like it."""

import copy
import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tensorflow as tf


def digest(function: Any) -> bytes:
    """It is the same for concrete functions that differ only in their weights and their layers' names."""
    graph = function.graph
    library = _GraphLibrary(graph)
    found = hashlib.sha256()
    numbers = {operation.name: number for number, operation in enumerate(graph.get_operations())}
    for operation in graph.get_operations():
        found.update(_without_names(operation.node_def, numbers, library))
    variables = {id(variable.handle): (variable.shape, variable.dtype) for variable in function.variables}
    for outside, inside in graph.captures:
        found.update(repr(numbers[inside.op.name]).encode())
        if outside.dtype == tf.resource:
            found.update(repr(variables.get(id(outside), id(outside))).encode())
        else:
            found.update(outside.numpy().tobytes())
    return found.digest()


class _GraphLibrary:
    """The functions that a graph calls. Listing them copies the whole graph, so that waits until one is needed."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph

    @cached_property
    def definitions(self) -> dict[str, Any]:
        return {each.signature.name: each for each in self._graph.as_graph_def().library.function}


def _without_names(node: Any, numbers: Mapping[str, int], library: _GraphLibrary) -> bytes:
    """A `NodeDef` with numbers for its inputs, and digests for the functions that it calls, such as a loop's body.

    It edits `node`. An operation gives a new one each time.
    """
    node.name = ""
    inputs = [_numbered(each, numbers) for each in node.input if not each.startswith("^")]
    after = sorted(f"^{numbers[each[1:]]}" for each in node.input if each.startswith("^"))
    node.input[:] = inputs + after
    node.ClearField("experimental_debug_info")
    for label in ("_user_specified_name", "_class", "_gradient_op_type"):
        node.attr.pop(label, None)
    for value in node.attr.values():
        for called in [value.func] if value.HasField("func") else value.list.func:
            if called.name in library.definitions:
                called.name = _function_digest(library.definitions[called.name], library)
    return bytes(node.SerializeToString(deterministic=True))


def _function_digest(definition: Any, library: _GraphLibrary) -> str:
    signature = definition.signature
    numbers = {each.name: number for number, each in enumerate([*signature.input_arg, *definition.node_def])}
    found = hashlib.sha256(repr([each.type for each in signature.input_arg]).encode())
    for node in definition.node_def:
        found.update(_without_names(copy.deepcopy(node), numbers, library))
    results = [_numbered(definition.ret[each.name], numbers) for each in signature.output_arg]
    effects = sorted(numbers[name] for name in definition.control_ret.values())
    found.update(repr((results, effects)).encode())
    return found.hexdigest()


def _numbered(tensor_name: str, numbers: Mapping[str, int]) -> str:
    node_name, _, output = tensor_name.partition(":")
    return f"{numbers[node_name]}:{output}"
