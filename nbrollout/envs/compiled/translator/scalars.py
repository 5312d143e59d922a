"""Emits arithmetic on single numbers. Python and NumPy themselves are asked for the type of each result."""

import functools
import math
import operator
import platform
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator import ufunc_loops
from nbrollout.envs.compiled.translator.builder import Builder
from nbrollout.envs.compiled.translator.emitter import Refusal, Word
from nbrollout.envs.compiled.translator.values import (
    BOOLS,
    NUMBERS,
    REALS,
    WHOLE,
    Scalar,
    ScalarType,
    Symbol,
    Value,
    describe,
    scalar,
    scalar_type,
    tag_of,
)

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"

Operation = Any
"""One of Python's operators, which are the keys of `UFUNCS`, or one of NumPy's ufuncs."""

UFUNCS: dict[Operation, Operation] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.pow: np.power,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.lshift: np.left_shift,
    operator.rshift: np.right_shift,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    abs: np.absolute,
}
"""What each of Python's operators is for arrays."""
_SIGNS = {
    np.less: "<",
    np.less_equal: "<=",
    np.equal: "==",
    np.not_equal: "!=",
    np.greater: ">",
    np.greater_equal: ">=",
}
_BITWISE = {np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor"}
_LOGICAL = {np.logical_and: "and", np.logical_or: "or", np.logical_xor: "xor"}
_ARITHMETIC = {np.add: "add", np.subtract: "sub", np.multiply: "mul"}
_INTRINSICS = {
    np.absolute: "fabs",
    np.fabs: "fabs",
    np.floor: "floor",
    np.ceil: "ceil",
    np.trunc: "trunc",
    np.rint: "rint",
    np.sqrt: "sqrt",
}
_TESTS = (np.isnan, np.isinf, np.isfinite)
_NUMPYS_OWN = [
    np.sin,
    np.cos,
    np.tan,
    np.arcsin,
    np.arccos,
    np.arctan,
    np.arctan2,
    np.sinh,
    np.cosh,
    np.tanh,
    np.hypot,
    np.exp,
    np.exp2,
    np.expm1,
    np.log,
    np.log2,
    np.log10,
    np.log1p,
    np.cbrt,
    np.copysign,
    np.deg2rad,
    np.rad2deg,
    np.radians,
    np.degrees,
]
"""These round their last digit in a way that depends on the CPU, so the machine code calls NumPy's own loops."""
ALLOWED_UFUNCS = {*UFUNCS.values(), *_LOGICAL, *_INTRINSICS, *_TESTS, *_NUMPYS_OWN}
ALLOWED_UFUNCS |= {np.minimum, np.maximum, np.sign, np.square, np.logical_not}
_MAX_FOLDED_EXPONENT = 1024
"""A larger power or shift is not worked out while translating, since Python could spend minutes on a huge number."""


def known(value: Any) -> Scalar:
    """A Python number, None or string as a `Scalar`."""
    kind = scalar_type(value)
    if isinstance(kind, Symbol):
        return scalar(kind)
    if kind in REALS:
        return scalar(kind, float(value))
    if not -(2**63) <= int(value) < 2**63:
        raise Refusal(f"{value!r:.40} doesn't fit in 64 bits. Use a float, such as math.inf, or a smaller number.")
    return scalar(kind, int(value))


def has_type(code: Builder, value: Scalar, types: Collection[ScalarType]) -> Word:
    return by_type(code, [value], lambda kind: int(kind in types))


def by_type(code: Builder, operands: Sequence[Scalar], word_for: Callable[..., Word]) -> Word:
    """The word that `word_for(*types)` gives for the types that the operands turn out to have at run time."""
    if not operands:
        return word_for()
    first = operands[0]
    tags = sorted((tag_of(kind), kind) for kind in first.types)
    table = {tag: by_type(code, operands[1:], functools.partial(word_for, kind)) for tag, kind in tags}
    return code.look_up(first.tag, table)


def narrowed(code: Builder, value: Scalar, types: Collection[ScalarType]) -> Scalar:
    """The value, where it is known to have one of these types."""
    result = Scalar(value.types & set(types), value.value, value.tag)
    word = code.to_integer(value.value) if value.is_real and not result.is_real else value.value
    return Scalar(result.types, word, tag_of(*result.types) if len(result.types) == 1 else value.tag)


def expect(code: Builder, value: Value, types: Collection[ScalarType] = NUMBERS) -> Scalar:
    """The value, with a doubt unless it has one of these types."""
    if not isinstance(value, Scalar):
        raise Refusal(f"A single number is needed here, and this is {describe(value)}.")
    if all(isinstance(kind, Symbol) and isinstance(kind.value, str) for kind in value.types):
        raise Refusal("A string can only be stored, compared with == or in, and indexed. Use numbers for the rest.")
    code.guard(has_type(code, value, types), "a value has a type that doesn't suit the operation")
    return narrowed(code, value, types)


def index(code: Builder, value: Value) -> Word:
    """The word of a whole number or a Python bool, as in an index of a list."""
    return expect(code, value, WHOLE | {bool}).value


def real(code: Builder, value: Value) -> Word:
    number = expect(code, value)
    return number.value if number.is_real else code.to_real(number.value)


def whole(code: Builder, value: Value, rounding: str = "trunc") -> Word:
    """The word of `int(value)`, after rounding with one of LLVM's functions."""
    number = expect(code, value)
    if not number.is_real:
        return number.value
    code.guard(code.compare("<", code.intrinsic("fabs", number.value), 2.0**63), "a float is too large, or is NaN")
    return code.to_integer(number.value if rounding == "trunc" else code.intrinsic(rounding, number.value))


def truth(code: Builder, value: Scalar) -> Word:
    is_nonzero = code.compare("!=", value.value, 0.0 if value.is_real else 0)
    return by_type(code, [value], lambda kind: int(bool(kind.value)) if isinstance(kind, Symbol) else is_nonzero)


def converted(code: Builder, value: Value, kind: ScalarType) -> Scalar:
    """`kind(value)` for one of NumPy's types, which is also what an array of that type stores."""
    number = expect(code, value)
    if kind in BOOLS:
        return scalar(kind, truth(code, number))
    if kind is np.float32:
        word = number.value if number.is_real else code.exact_real(number.value)
        return scalar(kind, word if number.types == {kind} else code.to_single(word))
    if kind in REALS:
        return scalar(kind, real(code, number))
    word = whole(code, number)
    return scalar(kind, word if number.types == {kind} else _within(code, word, kind))


def _within(code: Builder, word: Word, kind: ScalarType) -> Word:
    """The word, with a doubt if this type of whole number can't hold it."""
    if kind not in (int, np.int64):
        limits = np.iinfo(kind)
        fits = code.both(code.compare(">=", word, limits.min), code.compare("<=", word, min(limits.max, 2**63 - 1)))
        code.guard(fits, f"a number doesn't fit in {kind.__name__}")
    return word


def _is_finite(code: Builder, word: Word) -> Word:
    return code.compare("<", code.intrinsic("fabs", word), math.inf)


def finite(code: Builder, word: Word) -> Word:
    """The word, with a doubt if it is NaN or infinite, because there Python would raise or NumPy would warn."""
    code.guard(_is_finite(code, word), "a function meets NaN or infinity")
    return word


@functools.cache
def result_type(function: Operation, *types: ScalarType) -> ScalarType:
    """The type of the function's result for numbers of these types, or None if it raises or is unfit for compiling."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
            return scalar_type(function(*[kind(1) for kind in types]))
    except Exception:
        return None


def _working_type(function: Operation, types: tuple[ScalarType, ...]) -> ScalarType:
    """The type in which the function computes."""
    ufunc = UFUNCS.get(function, function)
    kind = result_type(function, *types)
    if kind is None:
        return None
    if ufunc in _SIGNS or ufunc in _TESTS:
        kind = int if REALS.isdisjoint(types) else result_type(operator.add, types[0], types[-1])
    return {int: np.int64, float: np.float64, bool: np.bool_}.get(kind, kind)


def apply(code: Builder, function: Operation, *operands: Any) -> Scalar:
    """Applies one of Python's operators or of `ALLOWED_UFUNCS`.

    The operands may have several types each. The combinations that compute in the same type share their code.
    """
    if function in (operator.eq, operator.ne) and not all(each.types <= set(NUMBERS) for each in operands):
        return _compare_symbols(code, function, *operands)
    numbers = [expect(code, each) for each in operands]
    if all(each.is_known for each in numbers):
        result = _folded(function, numbers)
        if result is not None:
            return result
    groups: dict[tuple[ScalarType, bool], list[tuple[ScalarType, ...]]] = {}

    def group_of(*types: ScalarType) -> int:
        working = _working_type(function, types)
        way = working, working is not None and _is_promoted_power(function, types)
        groups.setdefault(way, []).append(types)
        return list(groups).index(way)

    def compute(working: ScalarType, is_promoted_power: bool) -> Scalar:
        if working is None:
            code.doubt("the operation doesn't suit these types")
        members = groups[working, is_promoted_power]
        own = [narrowed(code, each, types) for each, types in zip(numbers, zip(*members))]
        results = {types: result_type(function, *types) for types in members}
        tag = by_type(code, own, lambda *types: tag_of(results.get(types, results[members[0]])))
        if is_promoted_power:
            words = [converted(code, each, working).value for each in own]
            word = finite(code, ufunc_loops.call(code, np.power, np.dtype(working), words, are_scalars=True))
        else:
            word = _computed(code, function, working, own)
        return Scalar(frozenset(results.values()), word, tag)

    which = by_type(code, numbers, group_of)
    return code.switch(which, [functools.partial(compute, *way) for way in groups])


def _is_promoted_power(function: Operation, types: tuple[ScalarType, ...]) -> bool:
    """Whether NumPy hands this `**` to its ufunc, whose last digit can differ from the C library's.

    It does so if the result is a float of a type that neither operand has, as in `0.99 ** np.int64(3)`.
    """
    if function is not operator.pow:
        return False
    result = result_type(function, *types)
    return result in (np.float32, np.float64) and result not in types


def _folded(function: Operation, numbers: list[Scalar]) -> Scalar | None:
    """The result for numbers that are known already, or None if working it out is left to the machine code."""
    if function in (operator.pow, operator.lshift) and abs(numbers[1].value) > _MAX_FOLDED_EXPONENT:
        return None
    try:
        with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
            result = function(*[each.in_python for each in numbers])
        return known(result) if scalar_type(result) else None
    except Exception:
        return None


def _compare_symbols(code: Builder, function: Operation, a: Scalar, b: Scalar) -> Scalar:
    """`==` or `!=`, where an operand may be None or a string."""

    def of_numbers() -> Scalar:
        return apply(code, function, narrowed(code, a, NUMBERS), narrowed(code, b, NUMBERS))

    def of_others() -> Scalar:
        def type_for(*types: ScalarType) -> ScalarType:
            return type(function(*[each.value if isinstance(each, Symbol) else each(1) for each in types]))

        types = frozenset(type_for(x, y) for x in a.types for y in b.types if Symbol in (type(x), type(y)))
        tag = by_type(code, [a, b], lambda *pair: tag_of(type_for(*pair))) if len(types) > 1 else tag_of(*types)
        return Scalar(types, code.compare("==" if function is operator.eq else "!=", a.tag, b.tag), tag)

    return code.switch(code.both(has_type(code, a, NUMBERS), has_type(code, b, NUMBERS)), [of_others, of_numbers])


def _computed(code: Builder, function: Operation, working: ScalarType, operands: list[Scalar]) -> Word:
    ufunc: Operation = UFUNCS.get(function, function)
    if ufunc is np.logical_not:
        return code.negate(truth(code, operands[0]))
    if ufunc in _LOGICAL:
        return code.integer(_LOGICAL[ufunc], *[truth(code, each) for each in operands])
    # Python compares and divides whole numbers exactly, however large. A double can't, so a huge one is a doubt.
    if (ufunc in _SIGNS or ufunc is np.divide) and working in REALS:
        for each in operands:
            if not each.is_real:
                code.exact_real(each.value)
    words = [converted(code, each, working).value for each in operands]
    if ufunc in _SIGNS:
        return code.compare(_SIGNS[ufunc], *words)
    if ufunc in _TESTS:
        word = words[0] if working in REALS else 0.0
        if ufunc is np.isinf:
            return code.compare("==", code.intrinsic("fabs", word), math.inf)
        return code.compare("!=", word, word) if ufunc is np.isnan else _is_finite(code, word)
    if ufunc in (np.minimum, np.maximum):
        if working in REALS:
            code.guard(code.both(*[code.compare("==", word, word) for word in words]), "a number is NaN")
        return code.smaller(*words) if ufunc is np.minimum else code.larger(*words)
    if ufunc is np.positive:
        return words[0]
    if ufunc is np.square:
        return _computed(code, np.multiply, working, operands * 2)
    if working is np.bool_:
        return _of_bools(code, ufunc, *words)
    if working in WHOLE:
        return _within(code, _of_whole_numbers(code, ufunc, working, *words), working)
    if function is np.power or ufunc in _NUMPYS_OWN:
        return finite(code, ufunc_loops.call(code, ufunc, np.dtype(working), words))
    if ufunc is np.power:
        return finite(code, code.single_power(*words) if working is np.float32 else _power(code, *words))
    if working is np.float32 and ufunc is np.floor_divide:
        raise Refusal("// doesn't compile for float32. Use float64.")
    # A double has over twice the digits of a float32, so that rounding twice gives the same as rounding once.
    word = _of_reals(code, ufunc, *words)
    return code.to_single(word) if working is np.float32 else word


def _power(code: Builder, base: Word, exponent: Word) -> Word:
    """The C library's `pow`. For a square, that is called only where it might round otherwise than a product does.

    glibc's result is within 0.54 units in the last place of the true one. So if the product is within 0.45, as it is
    nine times in ten, the two are the same number. Otherwise `pow` takes a sixth of compiled Pendulum's time.
    """
    if exponent != 2 or not _HAS_GLIBC:
        return code.math("pow", base, exponent)
    product = code.real("fmul", base, base)
    rounded_off = code.intrinsic("fma", base, base, code.real("fneg", product))
    nudged = code.real("fadd", product, code.real("fmul", rounded_off, 1.125))
    # Near the smallest doubles, what was rounded off is itself lost.
    is_sure = code.both(code.compare("==", nudged, product), code.compare(">", product, 1e-280))
    result = code.variable(product)
    with code.when(code.negate(is_sure)):
        code.write(result, code.math("pow", base, exponent))
    return code.read(result)


def _of_bools(code: Builder, ufunc: Operation, a: Word, b: Word = None) -> Word:
    if b is None:
        return code.negate(a) if ufunc is np.invert else a
    return code.integer((_BITWISE | {np.add: "or", np.multiply: "and"})[ufunc], a, b)


def _of_whole_numbers(code: Builder, ufunc: Operation, working: ScalarType, a: Word, b: Word = None) -> Word:
    if ufunc in _ARITHMETIC:
        return code.checked(_ARITHMETIC[ufunc], a, b)
    if ufunc in _BITWISE:
        return code.integer(_BITWISE[ufunc], a, b)
    if ufunc in (np.floor_divide, np.remainder):
        code.guard(code.both(code.compare("!=", b, 0), code.compare("!=", a, -(2**63))), "it divides by zero")
        rest = code.integer("srem", a, b)
        # The machine's division rounds toward zero and Python's downward, so they differ if the signs do.
        is_off = code.both(code.compare("!=", rest, 0), code.compare("<", code.integer("xor", rest, b), 0))
        if ufunc is np.remainder:
            return code.select(is_off, code.add(rest, b), rest)
        return code.subtract(code.integer("sdiv", a, b), is_off)
    if ufunc in (np.left_shift, np.right_shift):
        code.guard(code.is_below(b, 63), "it shifts by 63 bits or more")
        if ufunc is np.right_shift:
            return code.integer("ashr", a, b)
        return code.checked("mul", a, code.integer("shl", 1, b))
    if ufunc is np.power:
        code.guard(code.compare(">=", b, 0), "a whole number has a negative power")
        product = code.variable(1)
        # Only -1, 0 and 1 have 64th powers that fit, and for those it matters only whether the exponent is odd.
        with code.loop(code.smaller(b, code.add(64, code.integer("and", b, 1)))):
            code.write(product, code.checked("mul", code.read(product), a))
        return code.read(product)
    if ufunc is np.invert:
        is_unsigned = np.dtype(working).kind == "u" and working is not np.uint64
        return code.integer("xor", a, np.iinfo(working).max if is_unsigned else -1)
    if ufunc is np.sign:
        return code.subtract(code.compare(">", a, 0), code.compare("<", a, 0))
    if ufunc in (np.negative, np.absolute):
        opposite = code.checked("sub", 0, a)
        return opposite if ufunc is np.negative else code.larger(a, opposite)
    assert ufunc in (np.floor, np.ceil, np.trunc)
    return a


def _of_reals(code: Builder, ufunc: Operation, a: Word, b: Word = None) -> Word:
    if ufunc in _ARITHMETIC:
        return code.real("f" + _ARITHMETIC[ufunc], a, b)
    if ufunc is np.negative:
        return code.real("fneg", a)
    if ufunc is np.sqrt:
        code.guard(code.compare(">=", a, 0.0), "it takes the root of a negative number")
    if ufunc in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[ufunc], a)
    if ufunc is np.sign:
        code.guard(code.compare("==", a, a), "a number is NaN")
        return code.to_real(code.subtract(code.compare(">", a, 0.0), code.compare("<", a, 0.0)))
    code.guard(code.compare("!=", b, 0.0), "it divides by zero")
    if ufunc is np.divide:
        return code.real("fdiv", a, b)
    rest = finite(code, code.real("frem", a, b))
    is_exact = code.compare("==", rest, 0.0)
    signs_differ = code.integer("xor", code.compare("<", b, 0.0), code.compare("<", rest, 0.0))
    is_off = code.both(code.negate(is_exact), signs_differ)
    if ufunc is np.remainder:
        rest = code.select(is_off, code.real("fadd", rest, b), rest)
        return code.select(is_exact, code.intrinsic("copysign", 0.0, b), rest)
    # This follows Python's own steps for `//`. The quotient should be whole, but rounding may have left it just off.
    quotient = code.real("fsub", code.real("fdiv", code.real("fsub", a, rest), b), code.to_real(is_off))
    below = code.intrinsic("floor", quotient)
    nearest = code.real("fadd", below, code.to_real(code.compare(">", code.real("fsub", quotient, below), 0.5)))
    zero = code.intrinsic("copysign", 0.0, code.real("fdiv", a, b))
    return code.select(code.compare("==", quotient, 0.0), zero, nearest)


def call_python(code: Builder, function: Callable[..., object], operands: Sequence[Value]) -> Scalar:
    """Calls a built-in function from numbers to a float, for which Python has an algorithm of its own."""
    code.kept.append(function)
    numbers = [expect(code, each) for each in operands]
    result = code.variable(math.nan)
    with code.holding_python_lock():
        arguments = code.call_python_api("PyTuple_New", len(numbers))
        for at, number in enumerate(numbers):
            boxing = "PyFloat_FromDouble" if number.is_real else "PyLong_FromLongLong"
            boxed = code.call_python_api(boxing, number.value)
            code.call_python_api("PyTuple_SetItem", arguments, at, boxed)
        returned = code.call_python_api("PyObject_CallObject", id(function), arguments)
        with code.when(returned):
            code.write(result, code.call_python_api("PyFloat_AsDouble", returned, gives_real=True))
        code.call_python_api("PyErr_Clear")
        code.call_python_api("Py_DecRef", returned)
        code.call_python_api("Py_DecRef", arguments)
    return scalar(float, finite(code, code.read(result)))
