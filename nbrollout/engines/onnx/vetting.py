"""Refuses an ONNX model that reaches outside itself, or that might never end.

A policy file must open without the package `onnx`, so this reads the few fields that matter by their numbers, which
the ONNX standard fixes in onnx.proto.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf import empty_pb2, unknown_fields
from google.protobuf.message import DecodeError

_PARTS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {},
}
"""For each kind of message, the fields that hold other messages which must be looked at."""
_SPARSE = "has a sparse tensor"
_OTHER_FILE = "names another file"
_REFUSED = {
    "model": {20: "has a graph for training", 25: "defines operations of its own"},
    "graph": {15: _SPARSE},
    "node": {},
    "attribute": {22: _SPARSE, 23: _SPARSE},
    "tensor": {13: _OTHER_FILE},
}
_NODE_OPERATION = 4
_NODE_DOMAIN = 7
_TENSOR_LOCATION = 14
_LOOPS = (b"Loop", b"Scan", b"SequenceMap")


def check(model: bytes) -> None:
    try:
        fault = next(_faults("model", model), None)
    except DecodeError:
        fault = "is no ONNX model"
    if fault is not None:
        raise ValueError(f"its graph {fault}")


def _faults(kind: str, message: bytes) -> Iterator[str]:
    fields: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    for field in fields:
        number = field.field_number
        if number in _REFUSED[kind]:
            yield _REFUSED[kind][number]
        elif number in _PARTS[kind]:
            yield from _faults(_PARTS[kind][number], field.data)
        elif (kind, number) == ("tensor", _TENSOR_LOCATION) and field.data != 0:
            yield _OTHER_FILE
        elif (kind, number) == ("node", _NODE_DOMAIN) and field.data not in (b"", b"ai.onnx"):
            yield f"has a custom operation, from {field.data.decode(errors='replace')!r:.60}"
        elif (kind, number) == ("node", _NODE_OPERATION) and field.data in _LOOPS:
            yield "has a loop, which might never end"
