"""Translations to ONNX that replace the exporter's own, where those overflow or fail."""

from typing import Any

import torch
from onnxscript import opset20 as op

OPSET = op.version


def _log_sigmoid(x: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(x)))


def _log_add_exp(x: Any, y: Any) -> Any:
    return op.Add(op.Max(x, y), op.Softplus(op.Neg(op.Abs(op.Sub(x, y)))))


TRANSLATIONS = {torch.ops.aten.log_sigmoid.default: _log_sigmoid, torch.ops.aten.logaddexp.default: _log_add_exp}
_CLAMPS = ("aten.clamp.default", "aten.clamp_.default", "aten.clip.default", "aten.clip_.default")


def mend_clamps(program: Any) -> None:
    """The exporter refuses a whole number beside a fraction, as in `clamp(-5, 0.5)`, so both are made floats."""
    for node in program.graph.nodes:
        if str(node.target) in _CLAMPS and float in map(type, node.args):
            node.args = tuple(float(each) if type(each) is int else each for each in node.args)
    program.graph_module.recompile()
