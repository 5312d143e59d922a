"""Takes a module to an `Architecture`: finds how to call it, tries it, exports it, and checks the result."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from nbrollout.core.spaces import leaves_of
from nbrollout.engines import checks
from nbrollout.engines.base import Architecture, Network, NetworkUse
from nbrollout.engines.checks import Original, Unconvertible
from nbrollout.engines.onnx.graph import ONNX, OnnxGraph
from nbrollout.engines.torch import calling, modules, trials
from nbrollout.engines.torch.calling import ModuleCall
from nbrollout.engines.torch.flow import Flow
from nbrollout.engines.torch.structure import Structure, structure_of
from nbrollout.errors import import_extra

_MOST_JOINED_BYTES = 1 << 17
_KEPT_EXPORTS = 8
_exports: list[tuple[tuple[Structure, ModuleCall, bool], OnnxGraph]] = []
"""The latest exports. A pool, `policy(observation)` and `save` each compile the module, and an export takes seconds."""


class _NoTensors(Exception):
    """`forward` has run, and has returned something else than tensors."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ModuleArchitecture(Architecture):
    """An architecture with the module that losses run."""

    net: Any
    call: ModuleCall


def compile_module(net: Any, use: NetworkUse) -> Architecture:
    samples = checks.samples_for(use)
    call = _in_own_types(net, _first_that_runs(net, use, samples), use, samples)
    run = partial(_run_without_trace, net, call.load(net))
    fault = trials.hidden_state(net, call.load(net), samples, use.name)
    with trials.with_other_weights(net):
        trials.refuse_row_mixing(net, call.load(net), samples, use.name)
    with trials.leaving_no_trace(net):
        flow = Flow(net, call, samples)
    feeds = call.signature.feeds
    leaves = use.observations.leaves
    exact, mixed = flow.exact_inputs({at: leaves[e.source] for at, e in enumerate(feeds) if e.source in use.quantities})
    in_torch = ModuleArchitecture(
        flow.outputs(run(samples)),
        loader=call,
        reads_state=any(feed.source >= len(leaves) for feed in feeds),
        indices=tuple(feed.source for at, feed in enumerate(feeds) if at in exact or "float" not in feed.dtype),
        mixed=tuple(feeds[at].source for at in mixed),
        net=net,
        call=call,
    )
    if not use.wants_graph:
        return in_torch
    import_extra("onnxruntime", "torch", "A PyTorch network")
    import_extra("onnxscript", "torch", "A PyTorch network")
    original = Original("PyTorch", run, partial(_weights, net))
    try:
        graph = _checked_export(net, call, original, samples, use, fault)
    except Exception as error:
        return dataclasses.replace(in_torch, graph_fault=ONNX.refusal(use.name, _reason(error)))
    indices = {id(tensor): at for at, (_, tensor) in enumerate(modules.named_tensors(net))}
    weights = _weights(net)
    is_small = 0 < sum(each.nbytes for each in weights) <= _MOST_JOINED_BYTES
    can_join = is_small and all(each.dtype == np.float32 for each in weights)
    return dataclasses.replace(
        in_torch,
        graph=graph,
        read_weights=_weights,
        read_joined=partial(_joined_weights, net) if can_join else None,
        shapes=tuple(each.shape for each in weights),
        trainable=tuple((indices[id(each)], each.numel()) for each in modules.trainable_parameters(net)),
        find_fault=partial(checks.disagreement, graph, original),
    )


def _weights(net: Any) -> list[np.ndarray]:
    return [modules.array_of(each) for _, each in modules.named_tensors(net)]


def _joined_weights(net: Any) -> bytes:
    return b"".join([each.tobytes() for each in _weights(net)])


def _run_without_trace(net: Any, network: Network, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
    with trials.leaving_no_trace(net):
        return network(leaves)


def _first_that_runs(net: Any, use: NetworkUse, samples: list[np.ndarray]) -> ModuleCall:
    errors = []
    options = list(calling.candidates(net, use))
    for option in options:
        try:
            if not modules.is_built(net):
                # A lazy layer takes its size from its first input, so it must not meet a wrong one.
                _result(copy.deepcopy(net), option, samples)
                _result(net, option, samples)
            with trials.leaving_no_trace(net):
                return _with_shapes(net, option, samples)
        except _NoTensors as error:
            raise ValueError(f"{use.name}'s {error}") from None
        except Exception as error:
            errors.append(error)
    # A `TypeError` about the arguments only says that this was not how `forward` takes them.
    at, cause = next(((at, e) for at, e in enumerate(errors) if "argument" not in str(e)), (0, errors[0]))
    given = ", ".join(f"{(None, *feed.shape)} of {feed.dtype}" for feed in options[at].signature.feeds)
    advice = ""
    if use.state is None and "missing" in str(cause):
        advice = " A recurrent network needs state=, its initial state."
    elif "channels" in str(cause):
        advice = " PyTorch wants an image's channels first: begin forward with x.permute(0, 3, 1, 2)."
    raise ValueError(
        f"{use.name} can't run on a batch of shape {given}.{advice} It raised {type(cause).__name__}: {cause}"
    ) from cause


def _in_own_types(net: Any, call: ModuleCall, use: NetworkUse, samples: list[np.ndarray]) -> ModuleCall:
    """Gives whole numbers as they are, and not as floats, to a `forward` that asks which it has got."""
    feeds = list(call.signature.feeds)
    with trials.leaving_no_trace(net):
        for at in Flow(net, call, samples).typed_inputs():
            source = feeds[at].source
            if samples[source].dtype.kind in "biu" and source not in use.quantities:
                feeds[at] = feeds[at]._replace(dtype=samples[source].dtype.name)
        own = dataclasses.replace(call, signature=dataclasses.replace(call.signature, feeds=tuple(feeds)))
    if own != call:
        with contextlib.suppress(Exception), trials.leaving_no_trace(net):
            _result(net, own, samples)
            return own
    return call


def _result(net: Any, call: ModuleCall, leaves: Sequence[np.ndarray]) -> list[Any]:
    with torch.no_grad(), modules.at_inference(net):
        return leaves_of(call.result(net, call.tensors(leaves, modules.device_of(net))))


def _with_shapes(net: Any, call: ModuleCall, samples: list[np.ndarray]) -> ModuleCall:
    """Runs batches of two sizes, which tells an axis of rows from one that only happens to be as long."""
    rows = len(samples[0])
    many = _result(net, call, samples)
    for output in many:
        if not modules.is_tensor(output):
            advice = "Return its logits, or its mean" if hasattr(output, "log_prob") else "Return only tensors"
            raise _NoTensors(f"forward returns a {type(output).__name__}. {advice}: the head does the sampling.")
    with trials.leaving_no_trace(net):
        try:
            few = _result(net, call, [part[:2] for part in samples])
        except RuntimeError:
            if not trials.keeps_rows(net, rows):
                raise
            few = [each[:2] for each in many]  # `hidden_state` refuses it, with more to say.
    shapes: list[tuple[int, ...]] = []
    is_shared = []
    for at, (output, shorter) in enumerate(zip(many, few)):
        has_rows = output.shape[:1] == (rows,) and shorter.shape == (2, *output.shape[1:])
        is_one_for_all = at > 0 and output.shape == shorter.shape and output.numel() in (1, math.prod(shapes[0]))
        if not (has_rows or is_one_for_all):
            raise ValueError(
                f"forward gave shape {tuple(output.shape)} for a batch of {rows}. Each output needs the batch as its "
                "first axis, a recurrent state too."
            )
        shapes.append(tuple(output.shape[1:]) if has_rows else shapes[0])
        is_shared.append(not has_rows)
    return dataclasses.replace(call, shapes=tuple(shapes), is_shared=tuple(is_shared))


def _checked_export(
    net: Any, call: ModuleCall, original: Original, samples: list[np.ndarray], use: NetworkUse, fault: str | None
) -> OnnxGraph:
    if fault is not None:
        raise Unconvertible(fault)
    narrow = {each.dtype for each in net.parameters()} & {torch.float16, torch.bfloat16}
    if narrow:
        raise Unconvertible(f"its weights are {narrow.pop()}")

    def checked(*, by_rows: bool) -> OnnxGraph:
        graph = _export(net, call, samples, by_rows=by_rows)
        with trials.with_other_weights(net):
            return checks.on_samples(graph, original, samples, original.run(samples))

    try:
        graph = checked(by_rows=False)
    except Exception as error:
        if _depends_on_values(error):
            raise
        # Some layers export only for a fixed number of rows, so such a network runs one row at a time.
        graph = checked(by_rows=True)
    checks.on_extremes(graph, original, samples, use.observations)
    return graph


def _export(net: Any, call: ModuleCall, samples: list[np.ndarray], *, by_rows: bool) -> OnnxGraph:
    from nbrollout.engines.torch.export import export

    key = structure_of(net), call, by_rows
    for known, graph in _exports:
        if known == key:
            return graph
    with trials.leaving_no_trace(net):
        graph = export(net, call, samples, by_rows=by_rows)
    _exports.insert(0, (key, graph))
    del _exports[_KEPT_EXPORTS:]
    return graph


def _depends_on_values(error: Exception) -> bool:
    return "DataDependent" in type(error).__name__ or "data-dependent" in str(error)


def _reason(error: Exception) -> str:
    if isinstance(error, Unconvertible):
        return str(error)
    if _depends_on_values(error):
        return "its forward has a Python `if` or a loop on a tensor's value, which torch.where can often replace"
    while error.__cause__ is not None and isinstance(error.__cause__, Exception):
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"its export failed with {type(error).__name__}: {first_line:.200}".rstrip(".:")
