"""NumPy's functions that make, reshape and index arrays, in a form that the translator can inline.

See `python_library` for how this code is run, and `numpy_math` for the functions that compute.
"""

from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator.array_primitives import (
    choose_elements,
    flagged,
    is_contiguous,
    new_array,
    ordered_like,
    restrided,
    strides_of,
)
from nbrollout.envs.compiled.translator.primitives import (
    doubt,
    dtype_of,
    holds_scalars,
    is_fixed_tuple,
    is_scalar,
    python_scalar,
    refuse,
    require,
    widest,
)
from nbrollout.envs.compiled.translator.python_library import MAX_WRITTEN_OUT, is_sequence
from nbrollout.envs.compiled.translator.sequence_primitives import fixed_tuple, is_often_empty, joined_tuples
from nbrollout.envs.compiled.translator.values import READ_ONLY, STAND_IN, UNKNOWN_ORDER

SHAPES_DIFFER = "two arrays' shapes don't fit together"

# Making arrays


def _shape(items: Any) -> tuple[int, ...]:
    if isinstance(items, np.ndarray):
        return items.shape
    if not is_sequence(items):
        return ()
    return (len(items),) if holds_scalars(items) else joined_tuples((len(items),), _shape(items[0]))


def _widest(items: Any) -> Any:
    """A zero of the type that an array of these items would have."""
    if not is_sequence(items):
        return widest(items, items)
    # An empty list gives an array of floats. Allowing for that doubles the code that follows, so it is done only for
    # lists that are often empty. For any other, an empty one is a doubt.
    if is_often_empty(items) and holds_scalars(items) and len(items) == 0:
        return np.float64(0)
    require(len(items) > 0, "it makes an array of an empty list, with no dtype")
    zero = _widest(items[0])
    if is_fixed_tuple(items) and len(items) <= MAX_WRITTEN_OUT:
        return zero if len(items) == 1 else widest(zero, _widest(items[1:]))
    for item in items:
        zero = widest(zero, _widest(item))
    return zero


def _fill(target: np.ndarray, items: Any) -> None:
    if isinstance(items, np.ndarray):
        require(items.shape == target.shape, "an array's rows differ in length")
        target[...] = items
        return
    require(is_sequence(items) and len(items) == len(target), "an array's rows differ in length")
    for at in range(len(items)):
        if target.ndim > 1:
            _fill(target[at], items[at])
        else:
            item = items[at]
            require(is_scalar(item), "an array's rows differ in length")
            target[at] = item


def array(object: Any, dtype: Any = None) -> np.ndarray:
    if isinstance(object, np.ndarray):
        return astype(object, object.dtype if dtype is None else dtype)
    if not is_sequence(object):
        refuse("An array can be made of a list, a tuple, a range or an array. Use a single number as it is.")
    result = new_array(_shape(object), dtype_of(_widest(object)) if dtype is None else dtype)
    _fill(result, object)
    return result


def asarray(a: Any, dtype: Any = None) -> np.ndarray:
    if isinstance(a, np.ndarray) and (dtype is None or new_array(0, dtype).dtype is a.dtype):
        return a
    return array(a, dtype)


def operand(value: Any) -> Any:
    """What NumPy makes of an argument that may be a single number."""
    return array(value) if is_sequence(value) else value


def astype(a: np.ndarray, dtype: Any) -> np.ndarray:
    result = new_array(a.shape, dtype)
    result[...] = a
    return ordered_like(result, a)


def copy(a: np.ndarray) -> np.ndarray:
    result = new_array(a.shape, a.dtype)
    result[...] = a
    return result


def copy_function(a: Any) -> np.ndarray:
    return array(a)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> np.ndarray:
    result = new_array(shape, dtype_of(_widest(fill_value)) if dtype is None else dtype)
    result[...] = fill_value
    return result


def zeros(shape: Any, dtype: Any = None) -> np.ndarray:
    return full(shape, 0.0, dtype)


def ones(shape: Any, dtype: Any = None) -> np.ndarray:
    return full(shape, 1.0, dtype)


def full_like(a: Any, fill_value: Any, dtype: Any = None) -> np.ndarray:
    a = asarray(a)
    return ordered_like(full(a.shape, fill_value, a.dtype if dtype is None else dtype), a)


def zeros_like(a: Any, dtype: Any = None) -> np.ndarray:
    return full_like(a, 0, dtype)


def ones_like(a: Any, dtype: Any = None) -> np.ndarray:
    return full_like(a, 1, dtype)


def arange(*bounds: Any, dtype: Any = int) -> np.ndarray:
    if any(not isinstance(each, (int, np.int64)) for each in bounds):
        doubt("np.arange gets something other than whole numbers")
    return array(range(*bounds), dtype)


def eye(N: int, *, dtype: Any = None) -> np.ndarray:
    result = zeros((N, N), dtype)
    for at in range(N):
        result[at, at] = 1
    return result


def concatenate(arrays: Any, /, axis: int = 0) -> np.ndarray:
    require(axis == 0, "np.concatenate has an axis other than 0")
    if is_fixed_tuple(arrays) and len(arrays) <= MAX_WRITTEN_OUT:
        first = asarray(arrays[0])
        return copy(first) if len(arrays) == 1 else _joined(first, concatenate(arrays[1:]))
    result = array(arrays[0])
    for at in range(1, len(arrays)):
        result = _joined(result, asarray(arrays[at]))
    return result


def _joined(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    require(a.shape[1:] == b.shape[1:], SHAPES_DIFFER)
    result = new_array(joined_tuples((len(a) + len(b),), a.shape[1:]), dtype_of(widest(a, b)))
    result[: len(a)] = a
    result[len(a) :] = b
    return flagged(result, UNKNOWN_ORDER) if a.ndim > 1 else result


def append(arr: Any, values: Any) -> np.ndarray:
    return _joined(flatten(asarray(arr)), flatten(asarray((values,) if is_scalar(values) else values)))


def hstack(tup: Any) -> np.ndarray:
    if is_fixed_tuple(tup) and len(tup) > 1:
        return _joined(_vector_of(tup[0]), hstack(tup[1:]))
    result = copy(_vector_of(tup[0]))
    for at in range(1, len(tup)):
        result = _joined(result, _vector_of(tup[at]))
    return result


def _vector_of(part: Any) -> np.ndarray:
    return as_vector((part,) if is_scalar(part) else part)


def stack(arrays: Any) -> np.ndarray:
    result = array(list(arrays))
    return flagged(result, UNKNOWN_ORDER) if result.ndim > 2 else result


def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> np.ndarray:
    a = as_vector(array)
    if is_scalar(pad_width):
        before = pad_width
        after = pad_width
    else:
        before, after = pad_width
    require(mode == "constant" and before >= 0 and after >= 0 and is_scalar(constant_values), "np.pad has another mode")
    result = full(before + len(a) + after, constant_values, a.dtype)
    result[before : before + len(a)] = a
    return result


def delete(arr: Any, obj: Any) -> np.ndarray:
    a = as_vector(arr)
    require(not isinstance(obj, bool), "np.delete gets a bool")
    at = range(len(a))[range(obj).stop]
    return _joined(a[:at], a[at + 1 :])


# Attributes and views


def ndim(a: np.ndarray) -> int:
    return len(a.shape)


def size(a: np.ndarray) -> int:
    return _product(a.shape)


def _product(lengths: tuple[int, ...]) -> int:
    return 1 if len(lengths) == 0 else lengths[0] * _product(lengths[1:])


def transpose(a: Any) -> np.ndarray:
    a = asarray(a)
    return restrided(a, a.shape[::-1], strides_of(a)[::-1])


def flatten(a: np.ndarray) -> np.ndarray:
    return restrided(copy(a), a.size)


def ravel(a: Any) -> np.ndarray:
    a = asarray(a)
    return _reshaped(a, (a.size,))


def _reshaped(a: np.ndarray, shape: Any) -> np.ndarray:
    if is_contiguous(a):
        return restrided(a, shape)
    # Whether NumPy gives a view or a copy doesn't matter, as long as the result is only read, and at once.
    return flagged(restrided(copy(a), shape), READ_ONLY | STAND_IN | UNKNOWN_ORDER)


def _completed(shape: tuple[int, ...], missing: int) -> tuple[int, ...]:
    """The shape with `missing` in place of each length of -1."""
    if len(shape) == 0:
        return ()
    return joined_tuples((missing if shape[0] < 0 else shape[0],), _completed(shape[1:], missing))


def reshape(a: Any, *lengths: Any) -> np.ndarray:
    a = asarray(a)
    shape = lengths[0] if len(lengths) == 1 and not is_scalar(lengths[0]) else lengths
    if not is_fixed_tuple(shape):
        refuse("Give a shape as a tuple, as in (rows, columns).")
    given = _product(_completed(shape, 1))
    # With 2 in place of each -1, the product at most doubles unless there are several.
    require(given > 0 and _product(_completed(shape, 2)) <= 2 * given, "a shape has a 0, or two lengths of -1")
    shape = _completed(shape, a.size // given)
    require(_product(shape) == a.size, "an array doesn't fit its new shape")
    return _reshaped(a, shape)


def reshape_function(a: Any, shape: Any, /) -> np.ndarray:
    return reshape(a, shape)


def flipud(m: Any) -> np.ndarray:
    return asarray(m)[::-1]


def fliplr(m: Any) -> np.ndarray:
    return asarray(m)[:, ::-1]


def is_last_axis(a: np.ndarray, axis: int) -> bool:
    if a.ndim > 2:
        refuse("An axis compiles only for arrays of one or two dimensions. Write a loop.")
    return range(a.ndim)[axis] == a.ndim - 1


def flip(m: Any, axis: int | None = None) -> np.ndarray:
    m = asarray(m)
    if axis is None:
        return flip(flip(m, 0), -1) if m.ndim > 1 else m[::-1]
    return m[..., ::-1] if is_last_axis(m, axis) else m[::-1]


def _matrix(a: Any) -> np.ndarray:
    a = asarray(a)
    if a.ndim != 2:
        refuse("This function compiles only for arrays of two dimensions.")
    return a


def rot90(m: Any, k: int = 1) -> np.ndarray:
    m = _matrix(m)
    require(isinstance(k, (int, np.integer)), "np.rot90 gets a float")
    if k % 4 == 0:
        return m
    if k % 4 == 2:
        return m[::-1, ::-1]
    return m[:, ::-1].T if k % 4 == 1 else m.T[:, ::-1]


def diagonal(a: Any) -> np.ndarray:
    a = _matrix(a)
    down, right = strides_of(a)
    return flagged(restrided(a, min(a.shape[0], a.shape[1]), down + right), READ_ONLY)


def roll(a: Any, shift: int, axis: int | None = None) -> np.ndarray:
    a = asarray(a)
    if axis is None and a.ndim > 1:
        return restrided(roll(flatten(a), shift), a.shape)
    result = new_array(a.shape, a.dtype)
    source = a
    target = result
    if axis is not None and is_last_axis(
        a, axis
    ):  # The loop rolls the first axis, so both arrays are transposed for it.
        source = a.T
        target = result.T
    for at in range(len(source)):
        target[(at + range(shift).stop) % len(source)] = source[at]
    return ordered_like(result, a)


# Indexing


def unravel_index(indices: Any, shape: Any) -> Any:
    if not is_fixed_tuple(shape):
        refuse("Give a shape as a tuple, as in (rows, columns).")
    # Indexing these ranges makes a doubt of an index that is negative, too large or not whole.
    position = range(_product(shape))[range(indices + 1)[-1]]
    return _unraveled(np.int64(position), shape)


def _unraveled(position: Any, shape: Any) -> Any:
    if len(shape) == 1:
        return (position,)
    return joined_tuples(_unraveled(position // shape[-1], shape[:-1]), (position % shape[-1],))


def _places(a: np.ndarray) -> Any:
    """The index of each element that is true."""
    return [_unraveled(at, a.shape) for at in range(a.size) if a.flat[at]]


def argwhere(a: Any) -> np.ndarray:
    a = asarray(a)
    places = _places(a)
    result = new_array((len(places), a.ndim), int)
    _fill(result, places)
    return flagged(result, UNKNOWN_ORDER)


def nonzero(a: Any) -> Any:
    return tuple(argwhere(a).T)


def flatnonzero(a: Any) -> np.ndarray:
    a = asarray(a)
    return array([at for at in range(a.size) if a.flat[at]], int)


def where(condition: Any, *choices: Any) -> Any:
    if len(choices) == 0:
        return nonzero(condition)
    yes, no = choices
    return choose_elements(operand(condition), operand(yes), operand(no))


def _positions(index: Any) -> Any:
    if not (is_sequence(index) or isinstance(index, np.ndarray)) or len(_shape(index)) != 1:
        refuse("This kind of index doesn't compile. Use numbers and slices, a mask, or lists of positions.")
    return index


def _picked(a: np.ndarray, index: Any) -> Any:
    """The plain indices that a mask or lists of positions stand for, and the shape of what they pick."""
    if isinstance(index, np.ndarray) and index.dtype.kind == "b":
        require(index.shape == a.shape[: index.ndim], "a mask doesn't have its array's shape")
        places = _places(index)
        return places, joined_tuples((len(places),), a.shape[index.ndim :])
    if isinstance(index, tuple) and len(index) == 2:
        rows = _positions(index[0])
        columns = _positions(index[1])
        require(len(rows) == len(columns) and a.ndim >= 2, SHAPES_DIFFER)
        return list(zip(rows, columns)), joined_tuples((len(rows),), a.shape[2:])
    positions = _positions(index[0] if isinstance(index, tuple) and len(index) == 1 else index)
    if isinstance(index, tuple) and len(index) != 1:
        refuse("This kind of index doesn't compile. Use numbers and slices, a mask, or lists of positions.")
    require(is_sequence(positions) or positions.dtype.kind in ("i", "u"), "an index is not made of whole numbers")
    return list(positions), joined_tuples((len(positions),), a.shape[1:])


def _is_loose_tuple(index: Any) -> bool:
    """Whether the index is a tuple whose length isn't known while translating."""
    return isinstance(index, tuple) and not is_fixed_tuple(index)


def item_of(a: np.ndarray, index: Any) -> Any:
    if _is_loose_tuple(index):
        return a[fixed_tuple(index, a.ndim)]
    places, shape = _picked(a, index)
    result = new_array(shape, a.dtype)
    for at in range(len(places)):
        result[at] = a[places[at]]
    return ordered_like(result, a)


def assign_item(value: Any, a: np.ndarray, index: Any) -> None:
    if _is_loose_tuple(index):
        a[fixed_tuple(index, a.ndim)] = value
    elif not is_scalar(value) and not isinstance(value, np.ndarray):
        given = array(value, a.dtype)
        require(given.ndim <= len(_shape(a[index])), SHAPES_DIFFER)
        a[index] = given
    else:
        places, shape = _picked(a, index)
        require(len(_shape(value)) <= len(shape), SHAPES_DIFFER)
        given = full(shape, value, a.dtype)
        for at in range(len(places)):
            a[places[at]] = given[at]


def fill(a: np.ndarray, value: Any, /) -> None:
    require(is_scalar(value), "fill gets several values")
    a[...] = value


def item(a: Any) -> Any:
    if isinstance(a, np.ndarray):
        require(a.size == 1, "item is called on several values")
        return python_scalar(a.flat[0])
    require(isinstance(a, np.generic), "item is called on one of Python's numbers")
    return python_scalar(a)


def tolist(a: Any) -> Any:
    return [tolist(row) for row in a] if isinstance(a, np.ndarray) else item(a)


def as_vector(a: Any) -> np.ndarray:
    a = asarray(a)
    if a.ndim != 1:
        refuse("This function compiles only for arrays of one dimension.")
    return a
