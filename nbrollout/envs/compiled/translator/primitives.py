"""The operations on types and numbers that the translator emits directly. The libraries are written with these.

Each takes the `Builder` first, which its callers leave out. Some are also Python's own functions: see `allowed`.
`array_primitives` and `sequence_primitives` have those for arrays and for containers.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator import arrays, indexing, scalars, values
from nbrollout.envs.compiled.translator.builder import Builder
from nbrollout.envs.compiled.translator.emitter import Refusal, Word, is_known
from nbrollout.envs.compiled.translator.values import (
    NOTHING,
    REALS,
    Array,
    Composite,
    KnownObject,
    List,
    Scalar,
    ScalarType,
    Symbol,
    Value,
    describe,
    is_tuple,
    python_type,
    scalar,
)


@dataclass(frozen=True)
class Primitive:
    """A function that isn't inlined, but emits its own code."""

    emit: Callable[..., Value | None]


def primitive(emit: Callable[..., Value | None]) -> Any:
    """Makes a `Primitive`. To mypy it is `Any`, because the libraries call it with other arguments than `emit` has."""
    return Primitive(emit)


def bool_scalar(truth: Word) -> Scalar:
    return scalar(bool, int(truth) if is_known(truth) else truth)


def whole_numbers(words: Iterable[Word]) -> Composite:
    return Composite(tuple, tuple([scalar(int, word) for word in words]))


# Refusals and doubts


@primitive
def refuse(code: Builder, advice: Scalar) -> None:
    raise Refusal(advice.in_python)


@primitive
def require(code: Builder, condition: Scalar, cause: Scalar) -> None:
    code.guard(truth_of(code, condition), cause.in_python)


@primitive
def doubt(code: Builder, cause: Scalar) -> None:
    code.doubt(cause.in_python)


@primitive
def require_no_nan(code: Builder, value: Value) -> None:
    if isinstance(value, Scalar) and value.is_real:
        code.guard(code.compare("==", value.value, value.value), "a number is NaN")


# Types


@primitive
def is_instance(code: Builder, value: Value, classes: Value, /) -> Scalar:
    options: tuple[Any, ...] = classes.items if is_tuple(classes) else (classes,)
    if not all(isinstance(each, KnownObject) and type(each.value) is type for each in options):
        raise Refusal("isinstance compiles only with plain classes, such as int or np.ndarray.")
    wanted = tuple([each.value for each in options])
    if not isinstance(value, Scalar):
        return bool_scalar(issubclass(python_type(value) or object, wanted))
    matching = [
        each for each in value.types if issubclass(type(each.value) if isinstance(each, Symbol) else each, wanted)
    ]
    return bool_scalar(scalars.has_type(code, value, matching))


@primitive
def is_scalar(code: Builder, value: Value) -> Scalar:
    return bool_scalar(isinstance(value, Scalar))


@primitive
def is_fixed_tuple(code: Builder, value: Value) -> Scalar:
    return bool_scalar(is_tuple(value))


@primitive
def holds_scalars(code: Builder, items: Value) -> Scalar:
    kinds: tuple[Value | None, ...] = ()
    if is_tuple(items):
        kinds = items.items
    elif isinstance(items, List):
        kinds = (items.item,)
    return bool_scalar(all(kind is None or isinstance(kind, Scalar) for kind in kinds))


@primitive
def container_of(code: Builder, items: Value) -> KnownObject:
    return KnownObject(tuple if is_tuple(items) else python_type(items))


@primitive
def is_same(code: Builder, a: Value, b: Value) -> Scalar:
    for one, other in ((a, b), (b, a)):
        if isinstance(one, KnownObject):
            return bool_scalar(one == other)
        if isinstance(one, Scalar) and one.types <= {values.NONE, bool}:
            if not isinstance(other, Scalar):
                return bool_scalar(False)
            is_equal = code.compare("==", scalars.truth(code, one), scalars.truth(code, other))
            return bool_scalar(code.both(code.compare("==", one.tag, other.tag), is_equal))
    raise Refusal("is compiles only with None, True and False. Use == instead.")


def as_dtype(value: Value) -> np.dtype:
    if isinstance(value, Scalar) and value.is_known:
        given = value.in_python
    elif isinstance(value, KnownObject):
        given = value.value
    else:
        raise Refusal("Write the dtype out, as in dtype=np.float32.")
    try:
        return arrays.supported(given)
    except TypeError:
        raise Refusal(f"{given!r:.40} is not a dtype.") from None


def _numpy_type(kind: ScalarType) -> ScalarType:
    return np.dtype(kind).type


@primitive
def widest(code: Builder, a: Value, b: Value) -> Scalar:
    """A zero of the type that an array gets from these two numbers or arrays."""
    numbers = [scalar(each.dtype.type) if isinstance(each, Array) else scalars.expect(code, each) for each in (a, b)]
    types = set()

    def tag_for(*pair: ScalarType) -> int:
        kind = np.promote_types(*pair).type
        types.add(kind)
        return values.tag_of(kind)

    tag = scalars.by_type(code, numbers, tag_for)
    return Scalar(frozenset(types), 0 if REALS.isdisjoint(types) else 0.0, tag)


@primitive
def dtype_of(code: Builder, value: Value) -> Value:
    number = scalars.expect(code, value)
    dtypes = sorted({np.dtype(kind) for kind in number.types}, key=values.DTYPES.index)
    which = scalars.by_type(code, [number], lambda kind: dtypes.index(np.dtype(kind)))
    return code.switch(which, [functools.partial(KnownObject, arrays.supported(dtype)) for dtype in dtypes])


@primitive
def numpy_scalar(code: Builder, value: Value) -> Scalar:
    return _retyped(code, value, _numpy_type)


@primitive
def python_scalar(code: Builder, value: Value) -> Scalar:
    return _retyped(code, value, lambda kind: type(_numpy_type(kind)(0).item()))


def _retyped(code: Builder, value: Value, type_for: Callable[[ScalarType], ScalarType]) -> Scalar:
    number = scalars.expect(code, value)
    tag = scalars.by_type(code, [number], lambda kind: values.tag_of(type_for(kind)))
    return Scalar(frozenset(map(type_for, number.types)), number.value, tag)


# Numbers


def truth_of(code: Builder, value: Value) -> Word:
    if isinstance(value, Scalar):
        return scalars.truth(code, value)
    if isinstance(value, Array):
        code.guard(code.compare("==", arrays.size(code, value), 1), "it asks whether a whole array is true")
        return scalars.truth(code, arrays.read(code, value.dtype, value.data))
    return code.compare("!=", indexing.length_of(code, value), 0)


@primitive
def to_bool(code: Builder, value: Value = NOTHING, /) -> Scalar:
    return bool_scalar(truth_of(code, value))


@primitive
def negation(code: Builder, value: Value) -> Scalar:
    return bool_scalar(code.negate(truth_of(code, value)))


@primitive
def to_float(code: Builder, value: Value, /) -> Scalar:
    if isinstance(value, Scalar) and value.is_known and value.in_python in ("inf", "-inf", "nan"):
        return scalars.known(float(value.in_python))
    return scalar(float, scalars.real(code, value))


def to_int(rounding: str) -> Any:
    return primitive(lambda code, value, /: scalar(int, scalars.whole(code, value, rounding)))


def to_numpy_type(kind: ScalarType) -> Any:
    return primitive(lambda code, value, /: scalars.converted(code, value, kind))


def math_function(function: Callable[..., object]) -> Any:
    """A function of `math` that only calls the C library's."""

    def emit(code: Builder, *operands: Value) -> Scalar:
        wanted = 2 if function in (math.pow, math.atan2, math.copysign, math.fmod) else 1
        if len(operands) != wanted:
            code.doubt("a function gets the wrong number of arguments")
        words = [scalars.real(code, each) for each in operands]
        # The argument is checked and not the result. With no guard between a sine and a cosine, LLVM can compute both
        # with one call.
        if function in (math.sin, math.cos):
            return scalar(float, code.intrinsic(function.__name__, scalars.finite(code, words[0])))
        call = code.intrinsic if function in (math.sqrt, math.fabs, math.copysign) else code.math
        return scalar(float, scalars.finite(code, call(function.__name__, *words)))

    return primitive(emit)


def python_function(function: Callable[..., object]) -> Any:
    return primitive(lambda code, *operands: scalars.call_python(code, function, operands))


@primitive
def elementwise(code: Builder, function: KnownObject, *operands: Any) -> Value:
    """An operator or a ufunc, on numbers and arrays."""
    if not any(isinstance(each, Array) for each in operands):
        for each in operands:
            if not isinstance(each, Scalar):
                raise Refusal(f"This operation doesn't compile for {describe(each)}.")
        return scalars.apply(code, function.value, *operands)
    ufunc = scalars.UFUNCS.get(function.value, function.value)
    if function.value is operator.pow and isinstance(operands[0], Array):
        base, exponent = operands
        if base.dtype.kind == "b":
            raise Refusal("** doesn't compile for an array of bool. Use astype(int) first.")
        # NumPy has short cuts for these exponents, whose last digit can differ from that of a general power.
        if exponent == scalars.known(2) or (base.dtype.kind == "f" and exponent == scalars.known(2.0)):
            ufunc = np.square
            operands = (base,)
        elif base.dtype.kind == "f" and exponent == scalars.known(0.5):
            ufunc = np.sqrt
            operands = (base,)
    return arrays.apply(code, ufunc, operands, functools.partial(scalars.apply, code, ufunc))
