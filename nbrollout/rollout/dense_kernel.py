"""Picks discrete actions for many candidates' dense networks with Numba, in a worker that has compiled envs.

Its arithmetic rounds differently from the policy's own engine. So it tracks how large that difference could be, and
leaves to the engine every choice that is too close to call.
"""

from typing import Any

import numba
import numpy as np

from nbrollout.envs.compiled.numba_types import uncounted

_ROUNDING, _TANH_ERROR, _SAFETY = 2.0**-23, 5e-7, 8.0
_FAST: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}
TANH, RELU = 1, 2


@numba.njit(inline="always")
def _tanh(x: Any) -> Any:
    """A continued fraction for a quarter of x, doubled twice. Unlike the library's, it can be vectorised."""
    one, y = np.float32(1), min(max(x, np.float32(-10)), np.float32(10)) * np.float32(0.25)
    square = y * y
    above = y * (np.float32(945) + square * (np.float32(105) + square))
    t = above / (np.float32(945) + square * (np.float32(420) + np.float32(15) * square))
    t = (t + t) / (one + t * t)
    return (t + t) / (one + t * t)


@numba.njit(
    "i8(f4[:, ::1], i8[::1], i8[:, ::1], f8[:, :, ::1], f4[:, ::1], f8[:, ::1], i8[::1], f4[:, ::1], i8[::1])",
    nogil=True,
    **_FAST,
)
def choose(
    weights: Any,
    owners: Any,
    layers: Any,
    scales: Any,
    inputs: Any,
    noise: Any,
    noise_rows: Any,
    scratch: Any,
    actions: Any,
) -> int:
    """Fills `actions` with the index of each row's highest output plus noise, or -1. It returns how many are -1.

    Row `i` uses the flat `weights[owners[i]]`, unless its owner is -1, and `noise[noise_rows[i]]`. `layers` is from
    `LoadedGraph.dense_layers`. `scales` has the length of each kernel's longest column, and the largest bias.
    """
    weights, scratch, unsure = uncounted(weights), uncounted(scratch), 0
    for row in range(len(owners)):
        owner, error, largest = owners[row], 0.0, np.float32(0)
        if owner < 0:
            continue
        own, x, y = weights[owner], scratch[0], scratch[1]
        for entry in range(inputs.shape[1]):
            x[entry] = inputs[row, entry]
            error += 0.0 * x[entry]  # This makes it NaN if the observation isn't finite.
            largest = max(largest, abs(x[entry]))
        for layer in range(len(layers)):
            height, width, activation = layers[layer, 2], layers[layer, 3], layers[layer, 4]
            kernel, bias = own[layers[layer, 0] :], own[layers[layer, 1] :]
            for column in range(width):
                y[column] = bias[column]
            for entry in range(0, height - 3, 4):
                a, b, c, d = x[entry], x[entry + 1], x[entry + 2], x[entry + 3]
                first, second = kernel[entry * width :], kernel[(entry + 1) * width :]
                third, fourth = kernel[(entry + 2) * width :], kernel[(entry + 3) * width :]
                for column in range(width):
                    y[column] += a * first[column] + b * second[column] + c * third[column] + d * fourth[column]
            for entry in range(height - height % 4, height):
                a, first = x[entry], kernel[entry * width :]
                for column in range(width):
                    y[column] += a * first[column]
            gain, offset = scales[owner, layer, 0], scales[owner, layer, 1]
            error = gain * error + _ROUNDING * np.sqrt(height) * (gain * largest + offset)
            if activation == TANH:
                for column in range(width):
                    y[column] = _tanh(y[column])
                error, largest = error + _TANH_ERROR, np.float32(1)
            else:
                largest = np.float32(0)
                for column in range(width):
                    if activation == RELU and y[column] < 0:
                        y[column] = 0
                    error += 0.0 * y[column]
                    largest = max(largest, abs(y[column]))
            x, y = y, x
        best, second_best = -np.inf, -np.inf
        for action in range(noise.shape[1]):
            score = x[action] + noise[noise_rows[row], action]
            second_best = max(second_best, min(score, best))
            if score > best:
                best, actions[row] = score, action
        if not best - second_best > _SAFETY * (error + _ROUNDING * (1 + largest)):
            actions[row], unsure = -1, unsure + 1
    return unsure
