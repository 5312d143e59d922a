"""Exports a module to an ONNX model whose weights are kept apart, so that new weights need no new export."""

import contextlib
import io
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from nbrollout.engines import quiet
from nbrollout.engines.checks import Unconvertible
from nbrollout.engines.onnx import vetting
from nbrollout.engines.onnx.graph import Initializer, OnnxGraph
from nbrollout.engines.torch import modules
from nbrollout.engines.torch.calling import ModuleCall
from nbrollout.engines.torch.translations import OPSET, TRANSLATIONS, mend_clamps


class _Flat(torch.nn.Module):
    """The user's module, with a flat list of tensors on either side."""

    def __init__(self, net: Any, call: ModuleCall) -> None:
        super().__init__()
        self.net = modules.uncompiled(net)
        self._call = call

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self._call.outputs(self.net, [each.clone() for each in tensors])


def export(net: Any, call: ModuleCall, samples: Sequence[np.ndarray], *, by_rows: bool) -> OnnxGraph:
    """With `by_rows`, the graph takes exactly one row, which suits a `forward` that needs the batch's size."""
    tensors = call.tensors([part[:1] for part in samples] if by_rows else samples, modules.device_of(net))
    rows = torch.export.Dim("rows")
    shapes = None if by_rows else (tuple({0: rows} for _ in tensors),)
    with _quietly(), torch.no_grad(), modules.at_inference(net):
        program = torch.export.export(_Flat(net, call), tuple(tensors), dynamic_shapes=shapes, strict=False)
        mend_clamps(program)
        sources = _sources(net, program)
        # The exporter's optimiser would fold weights into constants. ONNX Runtime does that itself, at each load.
        exported = torch.onnx.export(
            program, opset_version=OPSET, optimize=False, verbose=False, custom_translation_table=TRANSLATIONS
        )
    model, initializers = _without_weights(exported.model_proto, sources)
    try:
        vetting.check(model)
    except ValueError as error:
        raise Unconvertible(str(error)) from None
    return OnnxGraph(call.signature.feeds, model, initializers, by_rows)


def _sources(net: Any, program: Any) -> dict[str, int]:
    """For each name of a tensor in the export that is one of the module's own, its index among those."""
    indices = {_memory_of(tensor): at for at, (_, tensor) in enumerate(modules.named_tensors(net))}
    # Where `forward` reaches a weight through a plain list or a closure, the export has a constant in the same memory.
    exported = {name: _memory_of(each) for name, each in (program.state_dict | program.constants).items()}
    return {name: indices[memory] for name, memory in exported.items() if memory in indices}


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _without_weights(model: Any, sources: dict[str, int]) -> tuple[bytes, tuple[Initializer, ...]]:
    import onnx
    from onnxscript import ir
    from onnxscript.ir.passes import common

    # The exporter defines some operations as functions, which a policy file may not hold.
    inlined = ir.serde.deserialize_model(model)
    for step in (common.InlinePass(), common.RemoveUnusedNodesPass(), common.RemoveUnusedOpsetsPass()):
        step(inlined)
    # The notes on each node name the user's files, and quote their code.
    common.ClearMetadataAndDocStringPass()(inlined)
    model = ir.serde.serialize_model(inlined)
    del model.graph.value_info[:]
    initializers = []
    for tensor in [each for each in model.graph.initializer if each.name in sources]:
        alone = onnx.ModelProto()
        alone.graph.initializer.add(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=tensor.raw_data
        )
        whole = alone.SerializeToString()
        as_input = onnx.ModelProto()
        as_input.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        prefix = whole[: len(whole) - len(tensor.raw_data)]
        initializers.append(Initializer(sources[tensor.name], prefix, as_input.SerializeToString()))
    constants = [each for each in model.graph.initializer if each.name not in sources]
    del model.graph.initializer[:]
    model.graph.initializer.extend(constants)
    return model.SerializeToString(), tuple(initializers)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and prints the graph so far when it fails."""
    level = logging.root.manager.disable
    with quiet.lock, quiet.without_warnings(), contextlib.redirect_stderr(io.StringIO()):
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(level)
