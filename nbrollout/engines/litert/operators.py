"""Reads the operators and tensors of a LiteRT model."""

from typing import Any


def read_by(operator: Any) -> list[int]:
    """The indices of the tensors that an operator reads."""
    return [] if operator.inputs is None else [int(index) for index in operator.inputs if index >= 0]


def shape_of(tensor: Any) -> list[int]:
    """A size that may vary is -1."""
    shape = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    return [] if shape is None else list(shape)


def kind_of(model: Any, operator: Any) -> int:
    code = model.operatorCodes[operator.opcodeIndex]
    return int(max(code.builtinCode, code.deprecatedBuiltinCode))
