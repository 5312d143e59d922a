"""Converts a traced network to LiteRT. Its variables become inputs, so that new weights need no new graph."""

import contextlib
import logging
import re
from collections.abc import Iterator

import tensorflow as tf

from nbrollout.engines import quiet
from nbrollout.engines.checks import Unconvertible
from nbrollout.engines.litert import rewrites
from nbrollout.engines.litert.graph import LiteGraph
from nbrollout.engines.tensorflow import tracing
from nbrollout.engines.tensorflow.digests import digest
from nbrollout.platform import interrupts

_MAX_CACHED = 32
_HARMLESS_STATE = {"ReadVariableOp", "ResourceGather", "StatefulPartitionedCall", "While", "If", "Assert"}

_cache: dict[bytes, LiteGraph | str] = {}


def converted(traced: tracing.Traced) -> LiteGraph:
    """The network's graph, from a cache if one of the same structure was converted before."""
    key = repr(traced.signature.feeds).encode() + digest(traced.function)
    with quiet.lock:
        if key not in _cache:
            while len(_cache) >= _MAX_CACHED:
                del _cache[next(iter(_cache))]
            try:
                # This imports LiteRT. If that is broken on this system, the network still runs in TensorFlow.
                from nbrollout.engines.litert import split

                _refuse_side_effects(traced)
                # TensorFlow allows one graph optimiser at a time, and an interrupt could leave it locked for good.
                with interrupts.put_off_all(), quietly():
                    model, inputs, outputs = _flatbuffer(traced)
                _cache[key] = split.split_graph(model, inputs, outputs, traced.signature.feeds)
            except Exception as error:
                _cache[key] = reason(error)
        found = _cache[key]
    if isinstance(found, str):
        raise Unconvertible(found)
    return found


def _refuse_side_effects(traced: tracing.Traced) -> None:
    for kind in sorted(tracing.operation_kinds(traced.function) - _HARMLESS_STATE):
        if traced.function.graph.op_def_for_type(kind).is_stateful:
            raise Unconvertible(_side_effect(kind))


def _side_effect(kind: str) -> str:
    if kind.startswith("Cudnn"):
        return "a recurrent layer in it uses cuDNN, which needs a GPU. Give that layer use_cudnn=False"
    if "PyFunc" in kind:
        return f"it calls Python as it runs ({kind})"
    return f"it draws random numbers or changes state as it runs ({kind})"


def _flatbuffer(traced: tracing.Traced) -> tuple[bytes, list[str], list[str]]:
    """Returns the model's bytes, the names of its inputs (observations first, then variables), and of its outputs."""
    # This name is private, so it is imported where its absence only rules out LiteRT.
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2_as_graph

    function = traced.function
    count = len(traced.signature.feeds)
    # Freezing inlines calls and turns each variable into one constant, which an input then replaces.
    frozen, definition = convert_variables_to_constants_v2_as_graph(function, lower_control_flow=False)
    rewrites.stabilize(definition)
    inside = {id(outside): inner.name for outside, inner in function.graph.captures}
    names = [tensor.name for tensor in function.inputs[:count]] + [inside[id(v.handle)] for v in traced.variables]
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in (*function.inputs[:count], *traced.variables)]
    inputs = [f"in{at}" for at in range(len(specs))]
    outputs = [f"out{at}" for at in range(len(function.outputs))]
    present = {f"{node.name}:0" for node in definition.node}

    def forward(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        mapped = {name: tensor for name, tensor in zip(names, tensors) if name in present}
        results = tf.graph_util.import_graph_def(definition, mapped, [tensor.name for tensor in frozen.outputs])
        return dict(zip(outputs, results))

    named = [tf.TensorSpec(spec.shape, spec.dtype, name) for spec, name in zip(specs, inputs)]
    concrete = tf.function(forward, autograph=False).get_concrete_function(*named)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete])
    converter.canonicalizing_inf_as_min_max_float = False  # A mask of -inf must stay one.
    return converter.convert(), inputs, outputs


def reason(error: Exception) -> str:
    """The part of an error that completes "LiteRT can't run this network: ..."."""
    if isinstance(error, Unconvertible):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    chosen = next((line for line in lines if line.startswith("TF Select ops:")), None)
    if chosen:
        return f"it has no{chosen.partition(':')[2]}"
    missing = re.search(r"'tf\.(\w+)' op is neither a custom op nor a flex op", str(error))
    if missing:
        return f"it has no {missing[1]}"
    return (lines[0].rpartition("error: ")[2] if lines else type(error).__name__)[:200]


def precision_reason(traced: tracing.Traced) -> str | None:
    """Names the precision as the cause, if it isn't float32. LiteRT would only say that an operation is missing."""
    used = {node.attr["T"].type for node in tracing.nodes_of(traced.function) if "T" in node.attr}
    if used & {tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum}:
        return "it uses mixed precision or 16-bit floats, and LiteRT runs float32"
    if any(variable.dtype == tf.float64 for variable in traced.variables):
        return "its weights are float64, and LiteRT runs float32"
    return None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the logs and warnings of TensorFlow's converter and of LiteRT."""
    with quiet.without_native_stderr(), contextlib.ExitStack() as undo:
        for logger in (logging.getLogger("absl"), tf.get_logger()):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        undo.enter_context(quiet.without_warnings())
        yield
