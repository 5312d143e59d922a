"""Replaces the operations that LiteRT computes badly for very large or very small inputs, or that it drops.

Each replacement leaves ordinary inputs to LiteRT's own operation, so that their results don't change at all.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


def _softplus(x: Any) -> Any:
    """LiteRT computes log(1 + exp(x)), which overflows above 88 and rounds to zero below -17."""
    small = tf.exp(tf.minimum(x, 0.0))
    return tf.where(x > 80.0, x, tf.where(x < -7.0, small - 0.5 * small * small, tf.nn.softplus(x)))


def _log1p(x: Any) -> Any:
    """LiteRT adds the 1 first, which loses a tiny x."""
    return tf.where(tf.abs(x) < 1e-3, x - 0.5 * x * x, tf.math.log1p(x))


def _expm1(x: Any) -> Any:
    """LiteRT subtracts the 1 last, which loses a tiny x."""
    return tf.where(tf.abs(x) < 1e-3, x + 0.5 * x * x, tf.math.expm1(x))


def _sqrt(x: Any) -> Any:
    """The converter would make `x / sqrt(sum(x²))` one operation, which has a fixed epsilon of 1e-6. `abs` stops it."""
    return tf.abs(tf.sqrt(x))


def _rsqrt(x: Any) -> Any:
    """LiteRT gives NaN at zero. This also keeps `x * rsqrt(sum(x²))` from becoming that same operation."""
    return tf.where(tf.equal(x, 0.0), np.inf, tf.math.rsqrt(x))


def _barrier(x: Any) -> Any:
    """Gives `x`, by an operation that the converter merges with no other."""
    return tf.where(tf.equal(x, 0.0), 0.0, x)


_CLAMPS = ("Relu", "Relu6", "Minimum", "Maximum", "ClipByValue")
_MOVES = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose")
_REPLACEMENTS: dict[str, tuple[Callable[[Any], Any], str]] = {
    # With each, the name of the operation's output, by which the nodes of a function refer to it.
    "Barrier": (_barrier, "y"),
    "Softplus": (_softplus, "activations"),
    "Log1p": (_log1p, "y"),
    "Expm1": (_expm1, "y"),
    "Sqrt": (_sqrt, "y"),
    "Rsqrt": (_rsqrt, "y"),
}


def stabilize(graph: Any) -> None:
    """Edits a `GraphDef` in place, the bodies of its loops and branches too."""
    used = set()
    bodies = [graph.node, *[function.node_def for function in graph.library.function]]
    for nodes in bodies:
        _bar_clamps_from_products(nodes, output="" if nodes is bodies[0] else ":y:0")
        sums = {node.name for node in nodes if node.op in ("Add", "AddV2")}
        for node in nodes:
            if node.op not in _REPLACEMENTS or node.attr["T"].type != tf.float32.as_datatype_enum:
                continue
            # Normalising layers add an epsilon first, which already keeps a root safe.
            if node.op in ("Sqrt", "Rsqrt") and node.input[0].partition(":")[0] in sums:
                continue
            used.add(node.op)
            node.op = f"Stable{node.op}"
            node.attr.clear()
    if used:
        _rename_functions(graph.library.function, [node for nodes in bodies for node in nodes])
        graph.library.function.extend(map(_definition, sorted(used)))


def _bar_clamps_from_products(nodes: Any, output: str) -> None:
    """The converter merges a clamp, such as a ReLU, into a product with no bias before it, and so drops the clamp.

    `output` is what follows a barrier's name where it is an input.
    """
    by_name = {node.name: node for node in nodes}

    def is_product(tensor: str) -> bool:
        node = by_name.get(tensor.partition(":")[0])
        if node is not None and node.op in _MOVES:
            return is_product(node.input[0])
        return node is not None and ("MatMul" in node.op or node.op == "Einsum")

    for node in by_name.values():
        if node.op in _CLAMPS and node.attr["T"].type == tf.float32.as_datatype_enum and is_product(node.input[0]):
            barrier = nodes.add(name=f"{node.name}_barrier", op="Barrier", input=node.input[:1])
            barrier.attr["T"].type = node.attr["T"].type
            node.input[0] = barrier.name + output


def _rename_functions(functions: Any, nodes: list[Any]) -> None:
    """TensorFlow still knows each function as it was before the edit, and refuses another of the same name."""
    names = {function.signature.name: f"{function.signature.name}_stable" for function in functions}
    references = [each for node in nodes for attr in node.attr.values() for each in (attr.func, *attr.list.func)]
    for named in (*[function.signature for function in functions], *references):
        if named.name in names:
            named.name = names[named.name]


def _definition(operation: str) -> Any:
    replacement, output = _REPLACEMENTS[operation]
    traced = tf.function(replacement, autograph=False).get_concrete_function(tf.TensorSpec(None, tf.float32))
    definition = type(traced.function_def)()
    definition.CopyFrom(traced.function_def)
    (result,) = definition.signature.output_arg
    definition.ret[output] = definition.ret.pop(result.name)
    definition.signature.name = f"Stable{operation}"
    result.name = output
    return definition
