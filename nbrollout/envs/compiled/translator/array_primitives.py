"""The operations on arrays that the translator emits directly. See `primitives`."""

from dataclasses import replace

import numpy as np

from nbrollout.envs.compiled.translator import arrays, scalars, ufunc_loops, values
from nbrollout.envs.compiled.translator.builder import Builder
from nbrollout.envs.compiled.translator.emitter import Refusal, Word
from nbrollout.envs.compiled.translator.primitives import as_dtype, bool_scalar, primitive, whole_numbers
from nbrollout.envs.compiled.translator.values import NOTHING, Array, Composite, List, Scalar, Value, is_tuple


def _lengths(code: Builder, shape: Value) -> list[Word]:
    if isinstance(shape, List):
        raise Refusal("Give a shape as a tuple, as in (rows, columns).")
    parts = shape.items if is_tuple(shape) else (shape,)
    return [scalars.expect(code, each, values.WHOLE).value for each in parts]


@primitive
def new_array(code: Builder, shape: Value, dtype: Value) -> Array:
    if shape == Composite(tuple):
        raise Refusal("An array with no dimensions doesn't compile. Use the number itself.")
    return arrays.new(code, as_dtype(dtype), _lengths(code, shape))


@primitive
def ordered_like(code: Builder, result: Array, source: Array) -> Array:
    return arrays.ordered_like(code, result, [source])


@primitive
def flagged(code: Builder, array: Array, flags: Scalar) -> Array:
    return replace(array, flags=code.integer("or", array.flags, flags.value))


@primitive
def is_contiguous(code: Builder, array: Array) -> Scalar:
    return bool_scalar(arrays.is_contiguous(code, array))


@primitive
def shape_of(code: Builder, array: Array) -> Composite:
    return whole_numbers(array.shape)


@primitive
def strides_of(code: Builder, array: Array) -> Composite:
    return whole_numbers(array.strides)


@primitive
def restrided(code: Builder, array: Array, shape: Value, strides: Value = NOTHING) -> Array:
    """Another view of the same elements. Without `strides`, they lie side by side."""
    lengths = _lengths(code, shape)
    usual = arrays.at_address(code, 0, array.dtype, lengths).strides
    return replace(array, shape=tuple(lengths), strides=usual if strides == NOTHING else tuple(_lengths(code, strides)))


@primitive
def can_hold(code: Builder, target: Array, source: Array) -> Scalar:
    return bool_scalar(np.can_cast(source.dtype, target.dtype, "same_kind") and len(source.shape) == len(target.shape))


@primitive
def choose_elements(code: Builder, *operands: Value) -> Value:
    """`np.where` with three arguments."""
    if not any(isinstance(each, Array) for each in operands):
        raise Refusal("np.where compiles only for arrays. Write: a if condition else b")

    def of_elements(condition: Scalar, yes: Scalar, no: Scalar) -> Scalar:
        return code.switch(scalars.truth(code, condition), [lambda: no, lambda: yes])

    return arrays.apply(code, np.where, operands, of_elements)


@primitive
def sum_of_floats(code: Builder, row: Array) -> Scalar:
    """Calls NumPy's own loop. That adds floats up in pairs, and any other order would round differently."""
    code.guard(code.compare("<=", row.shape[0], np.getbufsize()), "it sums a very large array")
    total = code.on_stack(0)
    ufunc_loops.run(
        code,
        np.add,
        row.dtype,
        addresses=[total, row.data, total],
        sizes=[row.shape[0]],
        strides=[0, row.strides[0], 0],
    )
    return arrays.read(code, row.dtype, total)


@primitive
def dot_of_floats(code: Builder, a: Array, b: Array) -> Scalar:
    total = code.on_stack(0)
    strides = [0, 0, 0, a.strides[0], b.strides[0]]
    ufunc_loops.run(code, np.vecdot, a.dtype, addresses=[a.data, b.data, total], sizes=[1, a.shape[0]], strides=strides)
    return arrays.read(code, a.dtype, total)
