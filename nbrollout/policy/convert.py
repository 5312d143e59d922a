"""Converts a traced network to LiteRT, with its variables as inputs, and checks the result against TensorFlow."""

import contextlib
import dataclasses
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2_as_graph

from nbrollout.policy import tracing
from nbrollout.policy.litert import LiteProgram

CHECKED_ROWS = 19
_MOST_CACHED = 32
_HARMLESS_STATE = {"ReadVariableOp", "ResourceGather", "StatefulPartitionedCall", "While", "If", "Assert"}

_lock = threading.RLock()
_cache: dict[bytes, LiteProgram | str] = {}


class Unconvertible(Exception):
    """Its text completes "LiteRT can't run this network: ..."."""


def converted(traced: tracing.Traced) -> LiteProgram:
    key = tracing.digest(traced)
    with _lock:
        if key not in _cache:
            while len(_cache) >= _MOST_CACHED:
                del _cache[next(iter(_cache))]
            try:
                from nbrollout.policy import split  # It imports LiteRT, which may be broken on this system.

                _refuse_side_effects(traced)
                with _hushed():
                    model, inputs, outputs = _flatbuffer(traced)
                _cache[key] = split.program(model, inputs, outputs, traced.signature.feeds)
            except Exception as error:
                _cache[key] = _reason(error)
        found = _cache[key]
    if isinstance(found, str):
        raise Unconvertible(found)
    return found


def _refuse_side_effects(traced: tracing.Traced) -> None:
    for kind in sorted(tracing.operation_kinds(traced.function) - _HARMLESS_STATE):
        if traced.function.graph.op_def_for_type(kind).is_stateful:
            raise Unconvertible(f"it draws random numbers or changes state as it runs ({kind})")


def _flatbuffer(traced: tracing.Traced) -> tuple[bytes, list[str], list[str]]:
    """The model, and the names that its signature gives the feeds, then the variables; and the outputs."""
    function, count = traced.function, len(traced.signature.feeds)
    # Freezing inlines calls and turns each variable into one constant, which an input then replaces.
    frozen, definition = convert_variables_to_constants_v2_as_graph(function, lower_control_flow=False)
    inside = {id(outside): inner.name for outside, inner in function.graph.captures}
    names = [tensor.name for tensor in function.inputs[:count]] + [inside[id(v.handle)] for v in function.variables]
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in (*function.inputs[:count], *function.variables)]
    inputs, outputs = [f"in{at}" for at in range(len(specs))], [f"out{at}" for at in range(len(function.outputs))]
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


def checked(
    program: LiteProgram, weights: Sequence[np.ndarray], samples: list[np.ndarray], expected: list[np.ndarray]
) -> LiteProgram:
    """The program if it agrees with TensorFlow, set to run row by row if its results depend on the batch's size."""

    def run(program: LiteProgram) -> Callable[[int], list[np.ndarray]]:
        network = program.load(weights)
        return lambda count: network([sample[:count] for sample in samples])

    try:
        with _lock, _hushed():
            by_rows = dataclasses.replace(program, by_rows=True)
            singly = run(by_rows)(CHECKED_ROWS)
            if program.by_rows:
                together, is_steady = singly, True
            else:
                batched = run(program)
                together = batched(CHECKED_ROWS)
                is_steady = all(_same(outputs, singly) for outputs in (together, batched(2), batched(7)))
    except Exception as error:
        raise Unconvertible(_reason(error)) from error
    if (gap := _gap(together, expected)) is not None:
        raise Unconvertible(f"its results differ from TensorFlow's by up to {gap:.2g}")
    # A network that mixes the rows of a batch on purpose can't be run one row at a time.
    return program if is_steady or _gap(singly, expected) is not None else by_rows


def _same(some: list[np.ndarray], whole: list[np.ndarray]) -> bool:
    return all(part.tobytes() == other[: len(part)].tobytes() for part, other in zip(some, whole))


def _gap(found: list[np.ndarray], expected: list[np.ndarray]) -> float | None:
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape != theirs.shape:
            return np.inf
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        # Not the largest, which may be a mask of -1e9.
        scale = np.median(np.abs(theirs[np.isfinite(theirs)])) if np.isfinite(theirs).any() else 0.0
        differs = ~np.isclose(ours, theirs, rtol=1e-4, atol=1e-5 + 1e-4 * min(scale, 1e3), equal_nan=True)
        if differs.any():
            return float(np.abs(ours[differs] - theirs[differs]).max())
    return None


def _reason(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    chosen = next((line for line in lines if line.startswith("TF Select ops:")), None)
    if chosen:
        return f"it has no{chosen.partition(':')[2]}"
    return (lines[0].rpartition("error: ")[2] if lines else type(error).__name__)[:200]


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """The converter writes straight to the process's standard error, which a notebook shows in the cell."""
    with contextlib.ExitStack() as undo:
        for logger in (logging.getLogger("absl"), tf.get_logger()):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        with contextlib.suppress(OSError, ValueError, AttributeError, io.UnsupportedOperation):
            sys.stderr.flush()
            saved = os.dup(2)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, 2)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
        yield
