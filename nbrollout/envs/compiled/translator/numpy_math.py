"""NumPy's reductions, products, clipping and sorting, in a form that the translator can inline.

See `python_library` for how this code is run.
"""

import math
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator.array_primitives import dot_of_floats, is_contiguous, restrided, sum_of_floats
from nbrollout.envs.compiled.translator.numpy_library import (
    SHAPES_DIFFER,
    array,
    as_vector,
    asarray,
    astype,
    copy,
    diagonal,
    flatten,
    is_last_axis,
)
from nbrollout.envs.compiled.translator.primitives import (
    is_scalar,
    numpy_scalar,
    refuse,
    require,
    require_no_nan,
    widest,
)

_MAX_ADDED_IN_TURN = 7
"""NumPy adds up to this many floats one after another. It adds more in pairs, if they lie side by side in memory."""
_MAX_EXACT_SUM = 2**24
"""Whole numbers whose sum stays below this add up exactly, even in float32."""


def _reduced(reduce: Any, a: Any, axis: int | None) -> Any:
    a = asarray((a,) if is_scalar(a) else a)
    if axis is None:
        return reduce(a)
    is_last = is_last_axis(a, axis)
    return reduce(a) if a.ndim == 1 else array([reduce(line) for line in (a if is_last else a.T)])


def _sum(a: np.ndarray) -> Any:
    if a.dtype.kind != "f":
        return sum(a.flat, np.uint64(0) if a.dtype.kind == "u" else np.int64(0))
    if a.ndim == 1:
        return sum_of_floats(a)
    if is_contiguous(a):
        return sum_of_floats(restrided(a, a.size))
    _require_exact_sum(a)
    return sum_of_floats(flatten(a))


def _require_exact_sum(a: np.ndarray) -> None:
    """Leaves a sum to Python unless it is exact, since we don't know in which order NumPy would add and round."""
    for each in a.flat:
        is_modest = each == np.floor(each) and abs(each) * a.size < _MAX_EXACT_SUM
        require(is_modest, "it sums floats across a turned or sliced array. Sum a .copy(), or write a loop")


def _check_order(a: Any, axis: int | None) -> None:
    """Requires an exact sum wherever NumPy might add along this axis in another order than we do."""
    if axis is not None and not is_scalar(a):
        a = asarray(a)
        if a.dtype.kind != "f" or a.ndim <= 1 or a.shape[axis] <= _MAX_ADDED_IN_TURN:
            return
        if not (is_last_axis(a, axis) and is_contiguous(a)):
            _require_exact_sum(a)


def total(a: Any, axis: int | None = None) -> Any:
    _check_order(a, axis)
    return _reduced(_sum, a, axis)


def _mean(a: np.ndarray) -> Any:
    if a.dtype.kind == "f":
        return _sum(a) / a.size
    require(_sum(abs(a)) < 2**53, "it takes the mean of huge numbers")
    return _sum(a) / a.size


def mean(a: Any, axis: int | None = None) -> Any:
    _check_order(a, axis)
    return _reduced(_mean, a, axis)


def var(a: Any, *, ddof: int = 0) -> Any:
    a = asarray(a)
    require(a.size > ddof, "it takes the variance of too few numbers")
    deviations = a - _mean(a)
    return _sum(deviations * deviations) / (a.size - ddof)


def std(a: Any, *, ddof: int = 0) -> Any:
    return np.sqrt(var(a, ddof=ddof))


def _position_of_best(a: np.ndarray, is_largest: bool) -> Any:
    best = a.flat[0]
    position = 0
    for at in range(a.size):
        each = a.flat[at]
        require_no_nan(each)
        if each > best if is_largest else each < best:
            best = each
            position = at
    return np.int64(position)


def argmax(a: Any, axis: int | None = None) -> Any:
    return _reduced(lambda line: _position_of_best(line, True), a, axis)


def argmin(a: Any, axis: int | None = None) -> Any:
    return _reduced(lambda line: _position_of_best(line, False), a, axis)


def _best(a: np.ndarray, is_largest: bool) -> Any:
    best = a.flat[_position_of_best(a, is_largest)]
    if a.dtype.kind == "f" and best == 0:  # Whether NumPy picks 0.0 or -0.0 from a tie depends on the CPU.
        for each in a.flat:
            require(each != 0 or math.copysign(1, each) == math.copysign(1, best), "0.0 and -0.0 tie for max or min")
    return best


def largest(a: Any, axis: int | None = None) -> Any:
    return _reduced(lambda line: _best(line, True), a, axis)


def smallest(a: Any, axis: int | None = None) -> Any:
    return _reduced(lambda line: _best(line, False), a, axis)


def any_true(a: Any, axis: int | None = None) -> Any:
    return _reduced(lambda line: np.bool_(any(line.flat)), a, axis)


def all_true(a: Any, axis: int | None = None) -> Any:
    return _reduced(lambda line: np.bool_(all(line.flat)), a, axis)


_COUNT_TYPE = type(np.count_nonzero(np.zeros(1)))
"""`np.count_nonzero` gives an int in some versions of NumPy, and one of NumPy's integers in others."""


def count_nonzero(a: Any, axis: int | None = None) -> Any:
    return _reduced(lambda line: _COUNT_TYPE(_sum(line != 0)), a, axis)


def trace(a: Any) -> Any:
    return _sum(diagonal(a))


def cumsum(a: Any) -> np.ndarray:
    a = flatten(asarray(a))
    result = astype(a, _sum(a[:0]).dtype)
    for at in range(1, len(result)):
        result[at] += result[at - 1]
    return result


def dot(a: Any, b: Any) -> Any:
    a = asarray(a)
    b = asarray(b)
    if a.ndim != 1 or b.ndim != 1:
        refuse("A product compiles only for two vectors. Write a loop over the rows.")
    require(len(a) == len(b), SHAPES_DIFFER)
    zero = widest(a, b)
    if isinstance(zero, np.floating):
        require(len(a) < 2 or (is_contiguous(a) and is_contiguous(b)), "it takes a product of slices with steps")
        return dot_of_floats(asarray(a, zero.dtype), asarray(b, zero.dtype))
    return sum(a * b, zero)


def norm(x: Any, ord: Any = None) -> Any:
    x = asarray(x)
    if x.ndim != 1:
        refuse("np.linalg.norm compiles only for a vector.")
    floats = copy(x) if x.dtype.kind == "f" else astype(x, float)
    if ord is None or ord == 2:
        return np.sqrt(dot(floats, floats))
    require(ord == 1, "np.linalg.norm has an ord other than 1 or 2")
    return _sum(abs(floats))


def array_equal(a1: Any, a2: Any) -> bool:
    a = asarray(a1)
    b = asarray(a2)
    return a.shape == b.shape and bool((a == b).all())


_CLIP_KEEPS_TIES = bool(np.signbit(np.clip(-0.0, 0.0, 1.0)))
"""Whether -0.0 stays as it is at a bound of 0.0, if both bounds are single numbers."""


def clip(a: Any, a_min: Any, a_max: Any) -> Any:
    require(a_min is not None or a_max is not None, "np.clip gets no bounds")
    result = numpy_scalar(a) if is_scalar(a) else asarray(a)
    if _CLIP_KEEPS_TIES and a_min is not None and a_max is not None and is_scalar(a_min) and is_scalar(a_max):
        return np.minimum(a_max, np.maximum(a_min, result))  # At a tie, these give their second argument.
    if a_min is not None:
        result = np.maximum(result, a_min)
    return result if a_max is None else np.minimum(result, a_max)


def clip_method(a: Any, min: Any = None, max: Any = None) -> Any:
    return clip(a, min, max)


def sort(a: Any) -> np.ndarray:
    a = as_vector(a)
    return array(sorted(a), a.dtype)


def sort_in_place(a: np.ndarray) -> None:
    a[:] = sort(a)


def argsort(a: Any, *, kind: str | None = None) -> np.ndarray:
    a = as_vector(a)
    order = array(sorted(range(len(a)), key=lambda at: a[at]), int)
    if kind != "stable":
        require(kind is None, "np.argsort has another kind than stable")
        for at in range(1, len(a)):
            require(a[order[at]] != a[order[at - 1]], 'np.argsort meets equal numbers. Give it kind="stable"')
    return order
