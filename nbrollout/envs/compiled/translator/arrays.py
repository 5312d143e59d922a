"""Emits code for NumPy's arrays: views, assignment, and arithmetic on each element."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from nbrollout.envs.compiled.translator import lists, scalars, values
from nbrollout.envs.compiled.translator.builder import Builder, packed
from nbrollout.envs.compiled.translator.emitter import Refusal, Word, is_known
from nbrollout.envs.compiled.translator.values import (
    DTYPES,
    NOTHING,
    READ_ONLY,
    STAND_IN,
    UNKNOWN_ORDER,
    Array,
    Composite,
    KnownObject,
    Scalar,
    ScalarType,
    Value,
)

_SHAPES_DIFFER = "two arrays' shapes don't fit together"


def supported(dtype: DTypeLike) -> np.dtype:
    for each in DTYPES:
        if np.dtype(dtype).type is each.type and np.dtype(dtype).isnative:
            return each
    raise Refusal(f"An array of {np.dtype(dtype)} doesn't compile. Use bool, whole numbers, float32 or float64.")


def at_address(code: Builder, data: Word, dtype: np.dtype, shape: Sequence[Word], owner: Word = 0) -> Array:
    """A view of elements that lie side by side."""
    strides = [dtype.itemsize]
    for length in reversed(shape[1:]):
        strides.insert(0, code.multiply(strides[0], length))
    return Array(
        dtype, frozenset(), data=data, owner=owner, flags=0, shape=tuple(shape), strides=tuple(strides[: len(shape)])
    )


def lasting_mark(code: Builder, mark: int) -> int:
    """The address of a mark for memory that outlives the step."""
    return code.keep_bytes(packed([mark]))


def new(code: Builder, dtype: np.dtype, shape: Sequence[Word]) -> Array:
    count: Word = dtype.itemsize
    for length in shape:
        code.guard(code.compare(">=", length, 0), "an array has a negative length")
        count = code.checked("mul", count, length)
    owner = code.allocate(8)
    code.store(owner, values.UNSHARED)
    return at_address(code, code.allocate(count), dtype, shape, owner)


def constant(code: Builder, array: np.ndarray) -> Array:
    dtype = supported(array.dtype)
    data = code.keep_bytes(array.tobytes())
    result = at_address(code, data, dtype, array.shape, lasting_mark(code, values.ONLY_READ))
    return replace(result, flags=READ_ONLY if array.flags.c_contiguous else READ_ONLY | UNKNOWN_ORDER)


def size(code: Builder, array: Array) -> Word:
    return functools.reduce(code.multiply, array.shape, 1)


def has_flag(code: Builder, array: Array, flag: int) -> Word:
    return code.compare("!=", code.integer("and", array.flags, flag), 0)


def is_contiguous(code: Builder, array: Array) -> Word:
    """Whether NumPy's array is sure to be in C order with no gaps, as ours then is."""
    expected = at_address(code, 0, array.dtype, array.shape).strides
    agree = [code.compare("==", *pair) for pair in zip(array.strides, expected)]
    return code.both(code.negate(has_flag(code, array, UNKNOWN_ORDER)), *agree)


def ordered_like(code: Builder, result: Array, sources: Sequence[Array]) -> Array:
    """The result, flagged if NumPy's might not be in C order, as when it is made from a transposed array."""
    is_usual: Word = 1
    for source in sources:
        if len(source.shape) > 1:
            steps = [code.larger(stride, code.subtract(0, stride)) for stride in source.strides]
            descend = [code.compare(">=", *pair) for pair in itertools.pairwise(steps)]
            is_usual = code.both(is_usual, code.negate(has_flag(code, source, UNKNOWN_ORDER)), *descend)
    return replace(result, flags=code.select(is_usual, 0, UNKNOWN_ORDER)) if len(result.shape) > 1 else result


def read(code: Builder, dtype: np.dtype, address: Word) -> Scalar:
    word = code.load(address, dtype)
    if dtype == np.uint64:
        code.guard(code.compare(">=", word, 0), "a uint64 is 2**63 or more")
    return values.scalar(dtype.type, word)


def write(code: Builder, dtype: np.dtype, address: Word, value: Value) -> None:
    code.store(address, scalars.converted(code, value, dtype.type).value, dtype)


def begin_edit(code: Builder, array: Array) -> None:
    """Refuses or doubts a change to an array that must not be changed. Call it before any write."""
    if is_known(array.flags) and array.flags & (READ_ONLY | STAND_IN) == READ_ONLY:
        raise Refusal(lists.CONSTANT_ADVICE)
    code.findings.edited_fields |= array.fields
    code.guard(code.negate(has_flag(code, array, READ_ONLY)), "it changes an array that is read-only or shared")


def flat_address(code: Builder, array: Array, position: Word) -> Word:
    """The address of `array.flat[position]`."""
    address = array.data
    for length, stride in zip(array.shape[:0:-1], array.strides[:0:-1]):
        address = code.add(address, code.multiply(code.integer("urem", position, length), stride))
        position = code.integer("udiv", position, length)
    return code.add(address, code.multiply(position, array.strides[0])) if array.shape else address


def row(code: Builder, array: Array, position: Word) -> Array | Scalar:
    data = code.add(array.data, code.multiply(position, array.strides[0]))
    if len(array.shape) == 1:
        return read(code, array.dtype, data)
    return replace(array, data=data, shape=array.shape[1:], strides=array.strides[1:])


def _is_slice(part: Value) -> TypeGuard[Composite]:
    return isinstance(part, Composite) and part.label is slice


def is_basic(index: Value) -> bool:
    """Whether the index gives an element or a view."""
    parts = index.items if values.is_tuple(index) else [index]
    return all(isinstance(part, Scalar) or _is_slice(part) or part == KnownObject(...) for part in parts)


def view(code: Builder, array: Array, index: Value) -> Array:
    """`array[index]`, for an index that `is_basic`. A single element is a view with no dimensions."""
    parts = list(index.items if values.is_tuple(index) else [index])
    if KnownObject(...) not in parts:
        parts.append(KnownObject(...))
    rest = len(array.shape) - len([part for part in parts if part not in (NOTHING, KnownObject(...))])
    if rest < 0 or parts.count(KnownObject(...)) > 1:
        code.doubt("an array has too many indices")
    data = array.data
    axes = iter(zip(array.shape, array.strides))
    kept: list[tuple[Word, Word]] = []
    for part in parts:
        if part == KnownObject(...):
            kept += [next(axes) for _ in range(rest)]
        elif part == NOTHING:
            kept.append((1, 0))
        else:
            length, stride = next(axes)
            if _is_slice(part):
                first, step, count = lists.slice_of(code, part, length)
                kept.append((count, code.multiply(stride, step)))
            else:
                first = lists.position(code, scalars.expect(code, part, values.WHOLE).value, length)
            data = code.add(data, code.multiply(first, stride))
    return replace(array, data=data, shape=tuple([each[0] for each in kept]), strides=tuple([each[1] for each in kept]))


def _stretched(code: Builder, array: Array, shape: Sequence[Word]) -> Array:
    """Broadcasts an array to this shape."""
    extra = len(array.shape) - len(shape)
    for length in array.shape[: max(extra, 0)]:
        code.guard(code.compare("==", length, 1), _SHAPES_DIFFER)
    strides: list[Word] = [0] * len(shape)
    for axis, length, stride in zip(reversed(range(len(shape))), reversed(array.shape), reversed(array.strides)):
        is_same = 1 if length == shape[axis] else code.compare("==", length, shape[axis])
        code.guard(code.either(is_same, code.compare("==", length, 1)), _SHAPES_DIFFER)
        strides[axis] = code.select(is_same, stride, 0)
    return replace(array, shape=tuple(shape), strides=tuple(strides))


@contextlib.contextmanager
def _each_element(code: Builder, arrays: Sequence[Array]) -> Iterator[list[Word]]:
    """Loops over arrays of one shape, and yields the address of the element in each."""
    addresses = [array.data for array in arrays]
    with contextlib.ExitStack() as loops:
        for axis, length in enumerate(arrays[0].shape):
            at = loops.enter_context(code.loop(length))
            addresses = [
                code.add(start, code.multiply(at, array.strides[axis])) for start, array in zip(addresses, arrays)
            ]
        yield addresses


def copy_into(code: Builder, target: Array, source: Array) -> None:
    """Copies the elements of `source`, which must not overlap `target`."""
    with _each_element(code, [target, _stretched(code, source, target.shape)]) as (to, start):
        write(code, target.dtype, to, read(code, source.dtype, start))


def copied(code: Builder, array: Array) -> Array:
    result = new(code, array.dtype, array.shape)
    copy_into(code, result, array)
    return result


def assign(code: Builder, target: Array, source: Array | Scalar) -> None:
    begin_edit(code, target)
    if isinstance(source, Scalar):
        value = scalars.converted(code, source, target.dtype.type)
        with _each_element(code, [target]) as (address,):
            code.store(address, value.value, target.dtype)
        return

    def apart() -> Array:
        # NumPy doesn't always notice that two such slices overlap, and its result then differs from that of a copy.
        if len(target.shape) == 1 and source.shape:
            ours = target.strides[0]
            theirs = source.strides[-1]
            are_opposed = code.compare("<", code.integer("xor", ours, theirs), 0)
            code.guard(code.either(are_opposed, code.compare("==", ours, theirs)), "slices with unequal steps overlap")
        return copied(code, source)

    may_overlap = code.compare("==", target.owner, source.owner) if target.dtype == source.dtype else 0
    copy_into(code, target, code.switch(may_overlap, [lambda: source, apart]))


@functools.lru_cache(None, typed=True)
def _result_dtype(function: scalars.Operation, *types: np.dtype | ScalarType) -> np.dtype | None:
    samples = [np.ones(1, each) if isinstance(each, np.dtype) else each(1) for each in types]
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
            return function(*samples).dtype
    except Exception:
        return None


def apply(
    code: Builder, function: scalars.Operation, operands: Sequence[Any], of_elements: Callable[..., Scalar]
) -> Any:
    """One of NumPy's functions that works on each element, where at least one operand is an array."""
    arrays = [each for each in operands if isinstance(each, Array)]
    operands = [each if isinstance(each, Array) else scalars.expect(code, each) for each in operands]
    if not all(array.shape for array in arrays):
        raise Refusal("An array with no dimensions doesn't compile. Give it the shape (1,), and use array[0].")
    shape: list[Word] = [1] * max(len(array.shape) for array in arrays)
    for array in arrays:
        for axis, length in enumerate(array.shape, len(shape) - len(array.shape)):
            shape[axis] = code.select(code.compare("==", shape[axis], 1), length, shape[axis])
    stretched = [_stretched(code, array, shape) for array in arrays]
    dtypes: list[np.dtype | None] = []

    def position_of_dtype(*scalar_types: ScalarType) -> int:
        remaining = iter(scalar_types)
        dtype = _result_dtype(
            function, *[each.dtype if isinstance(each, Array) else next(remaining) for each in operands]
        )
        if not any(dtype is each for each in dtypes):
            dtypes.append(dtype)
        return next(at for at, each in enumerate(dtypes) if each is dtype)

    def computed(dtype: np.dtype | None) -> Array:
        if dtype is None:
            code.doubt("the operation doesn't suit these arrays")
        result = new(code, supported(dtype), shape)
        with _each_element(code, [result, *stretched]) as (target, *sources):
            elements = iter([read(code, array.dtype, address) for array, address in zip(arrays, sources)])
            value = of_elements(*[next(elements) if isinstance(each, Array) else each for each in operands])
            write(code, result.dtype, target, value)
        return ordered_like(code, result, arrays)

    which = scalars.by_type(code, [each for each in operands if isinstance(each, Scalar)], position_of_dtype)
    return code.switch(which, [functools.partial(computed, dtype) for dtype in dtypes])
