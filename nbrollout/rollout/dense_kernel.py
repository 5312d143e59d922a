"""Picks discrete actions for many candidates' dense networks with Numba, in a worker that has compiled envs.

Its arithmetic rounds differently from the policy's own engine. So it tracks how large that difference could be, and
leaves to the engine every choice that is too close to call.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from nbrollout.envs.compiled.numba_types import uncounted

_ROUNDING, _TANH_ERROR, _SAFETY = 2.0**-23, 5e-7, 8.0
_FAST: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}
TANH, RELU = 1, 2


@intrinsic
def _tanh_of_16(typing_context: Any, values: Any) -> Any:
    """In place: a continued fraction for a quarter of each value, doubled twice. The library's takes one at a time."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), 16)
        address = builder.bitcast(context.make_array(values)(context, builder, arguments[0]).data, vector.as_pointer())
        add, times, over, x = builder.fadd, builder.fmul, builder.fdiv, builder.load(address, align=4)
        for sign, bound in (("<", -10.0), (">", 10.0)):
            x = builder.select(builder.fcmp_ordered(sign, x, vector(bound)), vector(bound), x)
        x = times(x, vector(0.25))
        square = times(x, x)
        above = times(x, add(vector(945.0), times(square, add(vector(105.0), square))))
        x = over(above, add(vector(945.0), times(square, add(vector(420.0), times(vector(15.0), square)))))
        for _ in range(2):
            x = over(add(x, x), add(vector(1.0), times(x, x)))
        builder.store(x, address, align=4)

    return numba.void(values), generate


def _block_of_layer(lanes: int) -> Any:
    """Makes a function that computes so many neighbouring outputs of a layer, with all their sums in registers."""

    def typed(context: Any, weights: Any, kernel: Any, bias: Any, height: Any, width: Any, x: Any, y: Any) -> Any:
        return numba.void(weights, kernel, bias, height, width, x, y), generate

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, kernel, bias, height, width, _, _ = arguments
        weights, x, y = (
            context.make_array(signature.args[at])(context, builder, arguments[at]).data for at in (0, 5, 6)
        )
        vector, first = ir.VectorType(ir.FloatType(), lanes), ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)

        def vector_at(start: Any, index: Any) -> Any:
            return builder.bitcast(builder.gep(start, [index]), vector.as_pointer())

        # Several sums take turns, so that an addition need not wait for the one before it.
        starts = [builder.load(vector_at(weights, bias), align=4), *[vector(None)] * (1 if lanes == 64 else 3)]
        sums = [cgutils.alloca_once_value(builder, each) for each in starts]
        with cgutils.for_range(builder, height) as entry:
            one = builder.insert_element(vector(None), builder.load(builder.gep(x, [entry.index])), height.type(0))
            row = builder.load(vector_at(weights, builder.add(kernel, builder.mul(entry.index, width))), align=4)
            product = builder.fmul(builder.shuffle_vector(one, one, first), row, flags=["contract"])
            oldest, *others = map(builder.load, sums)
            for value, place in zip([*others, builder.fadd(oldest, product, flags=["contract"])], sums):
                builder.store(value, place)
        builder.store(functools.reduce(builder.fadd, map(builder.load, sums)), vector_at(y, height.type(0)), align=4)

    return intrinsic(typed)


_block_of_64, _block_of_16, _block_of_2, _block_of_1 = map(_block_of_layer, (64, 16, 2, 1))


@numba.njit(inline="always")
def _dense(own: Any, kernel: int, bias: int, height: int, width: int, x: Any, y: Any) -> None:
    """`y = x @ kernel + bias`, where the last two are given by their offsets in `own`."""
    for column in range(0, width - 63, 64):
        _block_of_64(own, kernel + column, bias + column, height, width, x, y[column:])
    for column in range(width - width % 64, width - 15, 16):
        _block_of_16(own, kernel + column, bias + column, height, width, x, y[column:])
    for column in range(width - width % 16, width - 1, 2):
        _block_of_2(own, kernel + column, bias + column, height, width, x, y[column:])
    for column in range(width - width % 2, width):
        _block_of_1(own, kernel + column, bias + column, height, width, x, y[column:])


@numba.njit(inline="always")
def _measure(own: Any, layers: Any, squares: Any, scales: Any) -> None:
    """Fills in, for each layer, the length of its kernel's longest column and its largest bias."""
    for layer in range(len(layers)):
        height, width, bias = layers[layer, 2], layers[layer, 3], own[layers[layer, 1] :]
        for column in range(width):
            squares[column] = 0
        for entry in range(height):
            kernel = own[layers[layer, 0] + entry * width :]
            for column in range(width):
                squares[column] += kernel[column] * kernel[column]
        longest, largest = 0.0, 0.0
        for column in range(width):
            longest, largest = max(longest, squares[column]), max(largest, abs(bias[column]))
        scales[layer, 0], scales[layer, 1] = np.sqrt(longest), largest


@numba.njit(
    "void(f4[:, ::1], i8[:, ::1], f8[:, :, ::1], f4[:, ::1], i8[::1], b1[:], f8[:, :, ::1], i8[::1], i1[:, :, ::1], "
    "i8, i8[::1], f4[:, ::1], f4[:, ::1])",
    **_FAST,
)
def choose(
    weights: Any, layers: Any, scales: Any, scratch: Any,
    owners: Any, is_idle: Any, noise: Any, noise_rows: Any, masks: Any,
    start: int, taken: Any, inputs: Any, chosen: Any,
) -> None:  # fmt: skip
    """Marks in `chosen` the legal action with the highest output plus noise, by a 1. NaN marks a row that is unsure.

    Row `i` has the flat `weights[owners[i]]`, `noise[t, noise_rows[i]]` and `masks[t, i]`, unless `masks` is empty.
    `t` is `start + taken[0]`. Idle rows are left as they are. `layers` is from `LoadedGraph.dense_layers`.
    `scales` starts as NaN, and keeps each candidate's from `_measure`. `scratch` has two rows, each with 16 entries
    more than the widest layer.
    """
    weights, scratch, scales = uncounted(weights), uncounted(scratch), uncounted(scales)
    t = start + taken[0]
    for row in range(len(owners)):
        owner, error, largest = owners[row], 0.0, np.float32(0)
        if is_idle[row]:
            continue
        own, x, y = weights[owner], scratch[0], scratch[1]
        if np.isnan(scales[owner, 0, 0]):
            _measure(own, layers, x, scales[owner])
        for entry in range(inputs.shape[1]):
            x[entry] = inputs[row, entry]
            error += 0.0 * x[entry]  # This makes it NaN if the observation isn't finite.
            largest = max(largest, abs(x[entry]))
        for layer in range(len(layers)):
            height, width, activation = layers[layer, 2], layers[layer, 3], layers[layer, 4]
            _dense(own, layers[layer, 0], layers[layer, 1], height, width, x, y)
            gain, offset = scales[owner, layer, 0], scales[owner, layer, 1]
            error = gain * error + _ROUNDING * np.sqrt(height) * (gain * largest + offset)
            if activation == TANH:
                for column in range(0, width, 16):
                    _tanh_of_16(y[column:])
                error, largest = error + _TANH_ERROR, np.float32(1)
            else:
                largest = np.float32(0)
                for column in range(width):
                    if activation == RELU and y[column] < 0:
                        y[column] = 0
                    error += 0.0 * y[column]
                    largest = max(largest, abs(y[column]))
            x, y = y, x
        best, second_best, best_action = -np.inf, -np.inf, 0
        for action in range(chosen.shape[1]):
            chosen[row, action] = 0
            if not masks.size or masks[t, row, action]:
                score = x[action] + noise[t, noise_rows[row], action]
                second_best = max(second_best, min(score, best))
                if score > best:
                    best, best_action = score, action
        is_sure = best - second_best > _SAFETY * (error + _ROUNDING * (1 + largest))
        chosen[row, best_action] = 1 if is_sure else np.nan
