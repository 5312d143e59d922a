"""Finds the inputs whose exact values a network needs, as an embedding needs its indices."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

import tensorflow as tf

from nbrollout.core.spaces import Leaf

_INDEX_POSITION = {"Gather": 1, "GatherV2": 1, "GatherNd": 1, "ResourceGather": 1, "ResourceGatherNd": 1, "OneHot": 0}
_MATCH = {"Equal", "NotEqual", "LookupTableFindV2", "BitwiseAnd", "RightShift", "Bincount", "DenseBincount"}
_COMPARE_OR_DIVIDE = {"Less", "LessEqual", "Greater", "GreaterEqual", "Bucketize", "FloorDiv", "FloorMod"}
_MAKE_FEATURES = {"MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_IGNORE_VALUES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "TensorListLength"}
_TAKE_PARTS = {"StridedSlice", "Slice", "Split", "SplitV", "Unpack", "Gather", "GatherV2", "GatherNd"}
_BLEND = {"Mean", "Sqrt", "Rsqrt", "Exp", "Tanh", "Sigmoid", "Softplus", "Sin", "Cos", "FusedBatchNormV3"}
"""After one of these a float is no id or flag. A layer may test it all the same, as for a deviation of 0."""


class _Use(Flag):
    """What a network does with an input's values."""

    NONE = 0
    EXACT = auto()
    EXACT_IN_PART = auto()
    FEATURES = auto()


class ExactInputs(NamedTuple):
    """The inputs that mustn't be scaled, by position."""

    positions: list[int]
    mixed: list[int]
    """Those of them that hold ids or flags in some columns, and in others quantities that may need scaling."""


def exact_inputs(function: Any, leaves: Mapping[int, Leaf]) -> ExactInputs:
    """Follows these inputs of a concrete function, each of which is a Box, to see which are looked up or compared."""
    graph = function.graph.as_graph_def()
    functions = {each.signature.name: each for each in graph.library.function}
    found = ExactInputs([], [])
    for at, leaf in leaves.items():
        box: Any = leaf.space
        may_be_flags = bool((box.low >= 0).all() and (box.high <= 1).all())
        # A float's threshold, as in a leaky ReLU, serves as well for the scaled value, unless the float is a flag.
        follower = _InputFollower(
            functions, is_float=leaf.dtype.kind == "f", minds_order=leaf.dtype.kind != "f" or may_be_flags
        )
        reached = follower.follow(graph.node, function.inputs[at].op.name, is_part=False)
        is_in_output = any(output.op.name in reached for output in function.outputs)
        # This is a mask that is applied by arithmetic, as in `logits + log(legal)`.
        is_mask = may_be_flags and bool(leaf.path) and is_in_output
        if is_mask or follower.uses & (_Use.EXACT | _Use.EXACT_IN_PART):
            found.positions.append(at)
        is_small = (box.low >= -1).all() and (box.high <= 1).all()
        if follower.uses == _Use.EXACT_IN_PART | _Use.FEATURES and math.prod(leaf.shape) > 1 and not is_small:
            found.mixed.append(at)
    return found


class _InputFollower:
    """Follows one input through a graph, up to the operations that need its exact values or make features of it."""

    def __init__(self, functions: Mapping[str, Any], *, is_float: bool, minds_order: bool) -> None:
        self.uses = _Use.NONE
        self._functions = functions
        self._make_features = _MAKE_FEATURES | _BLEND if is_float else _MAKE_FEATURES
        self._need_exact = _MATCH | _COMPARE_OR_DIVIDE if minds_order else _MATCH

    def follow(self, nodes: Sequence[Any], start: str, *, is_part: bool) -> dict[str, bool]:
        """The names of the nodes that the values of `start` reach, and for each whether only a slice of them does."""
        readers = defaultdict(list)
        for node in nodes:
            for position, tensor in enumerate(node.input):
                readers[tensor.split(":")[0]].append((node, position))
        reached = {start: is_part}
        waiting = [start]
        while waiting:
            name = waiting.pop()
            for node, position in readers[name]:
                passed_on = self._visit(node, position, is_part=reached[name])
                is_news = node.name not in reached or (reached[node.name] and not passed_on)
                if passed_on is not None and is_news:
                    reached[node.name] = passed_on
                    waiting.append(node.name)
        return reached

    def _visit(self, node: Any, position: int, *, is_part: bool) -> bool | None:
        """Notes the node's use of the values. Returns whether it passes on only a slice, or None if it passes none."""
        if self._needs_exact_values(node, position):
            self.uses |= _Use.EXACT_IN_PART if is_part else _Use.EXACT
            return None
        if node.op in self._make_features:
            self.uses |= _Use.FEATURES
            return None
        if node.op in _IGNORE_VALUES:
            return None
        # A call and a loop give their inputs, in order, to the function that they run.
        if node.op.endswith(("PartitionedCall", "While")):
            called = self._functions[node.attr["body" if node.op.endswith("While") else "f"].func.name]
            inside = self.follow(called.node_def, called.signature.input_arg[position].name, is_part=is_part)
            returned = inside.keys() & {tensor.split(":")[0] for tensor in called.ret.values()}
            return all(inside[name] for name in returned) if returned else None
        return is_part or node.op in _TAKE_PARTS

    def _needs_exact_values(self, node: Any, position: int) -> bool:
        if node.op == "Cast":
            source, target = (tf.as_dtype(node.attr[name].type) for name in ("SrcT", "DstT"))
            return target.is_bool or (source.is_floating and target.is_integer)
        if node.op in ("Equal", "NotEqual") and node.input[0] == node.input[1]:  # This is a test for NaN.
            return False
        return node.op in self._need_exact or _INDEX_POSITION.get(node.op) == position
