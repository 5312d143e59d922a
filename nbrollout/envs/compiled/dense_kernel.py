"""Picks discrete actions for a candidate's dense network with Numba, in a worker that has compiled envs.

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

from nbrollout.envs.compiled.episode_arrays import UNSURE, KernelNetwork

_ROUNDING = 2.0**-23
_TANH_ERROR = 5e-7
_SAFETY = 8.0
_FAST: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    # Only compiled code calls these functions, and wrappers would add to the time that compiling takes.
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}
TANH = 1
RELU = 2


@intrinsic
def uncounted(typing_context: Any, value: Any) -> Any:
    """The same array, or record of arrays, without reference counts. Those would cost more than a simple env's step."""

    def without_count(context: Any, builder: Any, kind: Any, member: Any) -> Any:
        if not isinstance(kind, numba.types.Array):
            return member
        view = context.make_array(kind)(context, builder, member)
        view.meminfo = cgutils.get_null_value(view.meminfo.type)
        return view._getvalue()

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if isinstance(value, numba.types.Array):
            return without_count(context, builder, value, arguments[0])
        members = zip(value.types, cgutils.unpack_tuple(builder, arguments[0]))
        return context.make_tuple(builder, value, [without_count(context, builder, *each) for each in members])

    return value(value), generate


@intrinsic
def _tanh_of_16(typing_context: Any, values: Any, start: Any) -> Any:
    """Replaces 16 values by their tanh at once, where the C library would take one at a time.

    A continued fraction gives the tanh of a quarter of each, and the formula for a doubled argument then applies twice.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), 16)
        first = builder.gep(context.make_array(values)(context, builder, arguments[0]).data, [arguments[1]])
        address = builder.bitcast(first, vector.as_pointer())
        add = builder.fadd
        times = builder.fmul
        over = builder.fdiv
        x = builder.load(address, align=4)
        for sign, bound in (("<", -10.0), (">", 10.0)):
            x = builder.select(builder.fcmp_ordered(sign, x, vector(bound)), vector(bound), x)
        x = times(x, vector(0.25))
        square = times(x, x)
        above = times(x, add(vector(945.0), times(square, add(vector(105.0), square))))
        x = over(above, add(vector(945.0), times(square, add(vector(420.0), times(vector(15.0), square)))))
        for _ in range(2):
            x = over(add(x, x), add(vector(1.0), times(x, x)))
        builder.store(x, address, align=4)

    return numba.void(values, numba.int64), generate


def _block_of_layer(lanes: int) -> Any:
    """Makes a function that computes so many outputs of a layer, from the one `at` on, with their sums in registers."""

    def typed(context: Any, own: Any, kernel: Any, bias: Any, height: Any, width: Any, x: Any, y: Any, at: Any) -> Any:
        return numba.void(own, kernel, bias, height, width, x, y, at), generate

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, kernel, bias, height, width, _, _, column = arguments
        kernel = builder.add(kernel, column)
        bias = builder.add(bias, column)
        weights, x, y = (
            context.make_array(signature.args[at])(context, builder, arguments[at]).data for at in (0, 5, 6)
        )
        vector = ir.VectorType(ir.FloatType(), lanes)
        first = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)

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
        builder.store(functools.reduce(builder.fadd, map(builder.load, sums)), vector_at(y, column), align=4)

    return intrinsic(typed)


_block_of_64 = _block_of_layer(64)
_block_of_16 = _block_of_layer(16)
_block_of_2 = _block_of_layer(2)
_block_of_1 = _block_of_layer(1)


@intrinsic
def _larger(typing_context: Any, a: Any, b: Any) -> Any:
    """Stands in for `max`, which Numba takes a twentieth of a second to compile for each type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[::-1]), *arguments[::-1])

    return a(a, a), generate


@numba.njit(inline="always")
def _dense(own: Any, kernel: int, bias: int, height: int, width: int, x: Any, y: Any) -> None:
    """`y = x @ kernel + bias`, where the last two are given by their offsets in `own`."""
    for column in range(0, width - 63, 64):
        _block_of_64(own, kernel, bias, height, width, x, y, column)
    for column in range(width - width % 64, width - 15, 16):
        _block_of_16(own, kernel, bias, height, width, x, y, column)
    for column in range(width - width % 16, width - 1, 2):
        _block_of_2(own, kernel, bias, height, width, x, y, column)
    for column in range(width - width % 2, width):
        _block_of_1(own, kernel, bias, height, width, x, y, column)


@numba.njit(**_FAST)
def load(candidate: np.ndarray, network: KernelNetwork) -> None:
    """Copies a candidate's flat weights into the network, and fills in its `scales`, for `choose`."""
    own, layers, scales, scratch = uncounted(network)
    squares = scratch[0]
    for at in range(len(own)):
        own[at] = candidate[at]
    for layer in range(len(layers)):
        height = layers[layer, 2]
        width = layers[layer, 3]
        bias = own[layers[layer, 1] :]
        for column in range(width):
            squares[column] = 0
        for entry in range(height):
            kernel = own[layers[layer, 0] + entry * width :]
            for column in range(width):
                squares[column] += kernel[column] * kernel[column]
        longest = 0.0
        largest = 0.0
        for column in range(width):
            longest = _larger(longest, squares[column])
            largest = _larger(largest, abs(bias[column]))
        scales[layer, 0] = np.sqrt(longest)
        scales[layer, 1] = largest


@numba.njit(**_FAST)
def choose(network: KernelNetwork, noise: np.ndarray, mask: np.ndarray) -> int:
    """The position of the legal action with the highest output plus noise, or `UNSURE`.

    An empty `mask` allows every action.
    """
    own, layers, scales, scratch = uncounted(network)
    x = scratch[0]
    y = scratch[1]
    # `error` bounds how far a layer's output may be from the engine's, and `largest` is its largest magnitude.
    error = 0.0
    largest = np.float32(0)
    for entry in range(layers[0, 2]):
        error += 0.0 * x[entry]  # This makes it NaN if the input isn't finite.
        largest = _larger(largest, abs(x[entry]))
    for layer in range(len(layers)):
        height = layers[layer, 2]
        width = layers[layer, 3]
        activation = layers[layer, 4]
        _dense(own, layers[layer, 0], layers[layer, 1], height, width, x, y)
        gain = scales[layer, 0]
        offset = scales[layer, 1]
        error = gain * error + _ROUNDING * np.sqrt(height) * (gain * largest + offset)
        if activation == TANH:
            for column in range(0, width, 16):
                _tanh_of_16(y, column)
            error = error + _TANH_ERROR
            largest = np.float32(1)
        else:
            largest = np.float32(0)
            for column in range(width):
                if activation == RELU and y[column] < 0:
                    y[column] = 0
                error += 0.0 * y[column]
                largest = _larger(largest, abs(y[column]))
        x, y = y, x  # This layer's output is the next one's input.
    best = -np.inf
    second_best = -np.inf
    best_action = 0
    for action in range(len(noise)):
        if not len(mask) or mask[action] == 1:
            score = x[action] + noise[action]
            second_best = _larger(second_best, best if score > best else score)
            if score > best:
                best = score
                best_action = action
        elif mask[action]:
            return UNSURE
    return best_action if best - second_best > _SAFETY * (error + _ROUNDING * (1 + largest)) else UNSURE
