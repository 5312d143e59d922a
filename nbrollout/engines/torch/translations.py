"""Translations to ONNX that replace the exporter's own, which overflow at inputs of a hundred or so."""

from typing import Any

import torch
from onnxscript import opset20 as op

OPSET = op.version


def _log_sigmoid(x: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(x)))


def _log_add_exp(x: Any, y: Any) -> Any:
    return op.Add(op.Max(x, y), op.Softplus(op.Neg(op.Abs(op.Sub(x, y)))))


TRANSLATIONS = {torch.ops.aten.log_sigmoid.default: _log_sigmoid, torch.ops.aten.logaddexp.default: _log_add_exp}
