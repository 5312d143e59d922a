"""Python's built-in functions of numbers and iterables, in a form that the translator can inline.

Python never runs this code. A test of a type is settled while translating, so only the branch that applies is emitted.
Where Python would raise, these leave the step to it, with `require` or `doubt`.
The arguments are whatever the user's code passes, so most are annotated as `Any`.

`range(x).stop` is the way to say "x as an index": it is a doubt unless x is a whole number.
"""

import math
import operator
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbrollout.envs.compiled.translator.primitives import (
    container_of,
    is_scalar,
    math_function,
    numpy_scalar,
    python_function,
    refuse,
    require,
    require_no_nan,
    to_int,
    widest,
)
from nbrollout.envs.compiled.translator.sequence_primitives import as_container, joined_tuples, put

UNSET: Any = object()
"""The default of an argument for which None is a value like any other."""
_COMPENSATES_SUMS = sys.version_info >= (3, 12)
"""From Python 3.12, `sum` keeps track of what rounding loses from floats, and adds that back at the end."""
MAX_WRITTEN_OUT = 8
"""For a tuple of up to this many items, the code for each item is written out. A longer one gets a slower loop."""
_MAX_SORTED = 1000
"""Python sorts a longer list, since the time of an insertion sort grows with the square of the length."""
_round_float = python_function(round)
_nearest_int = to_int("rint")
_natural_log = math_function(math.log)


def is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple, deque, range))


def as_iterable(items: Any) -> Any:
    """A set as a list, for uses in which its order doesn't matter."""
    return as_container(items, list) if isinstance(items, set) else items


# Functions of numbers


def rounded(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        require(not isinstance(number, np.bool_), "it rounds a NumPy bool")
        return _nearest_int(number)
    if isinstance(number, np.generic):
        return numpy_round(number, ndigits)
    if isinstance(number, float):
        return _round_float(float(number), range(ndigits).stop)
    require(ndigits >= 0, "it rounds a whole number to tens")
    return int(number)


def numpy_round(a: Any, decimals: Any = 0) -> Any:
    if not isinstance(a, np.ndarray):
        a = numpy_scalar(a)
    require(isinstance(decimals, int) and 0 <= decimals <= 15, "it rounds to tens, or to over 15 digits")
    zero = widest(a, a)
    if isinstance(zero, np.integer):
        return a + 0
    require(isinstance(zero, np.floating), "it rounds a NumPy bool")
    factor = float(10**decimals)
    scaled = a * factor
    require(np.all(np.isfinite(scaled)), "it rounds NaN or a huge number")
    return np.rint(scaled) / factor


def quotient_and_rest(a: Any, b: Any, /) -> Any:
    return a // b, a % b


def power(base: Any, exp: Any) -> Any:
    return base**exp


def logarithm(x: Any, base: Any = UNSET, /) -> float:
    return _natural_log(x) if base is UNSET else _natural_log(x) / _natural_log(base)


def radians(x: Any, /) -> float:
    return float(x) * (math.pi / 180.0)


def degrees(x: Any, /) -> float:
    return float(x) * (180.0 / math.pi)


def is_nan(x: Any, /) -> bool:
    return bool(np.isnan(float(x)))


def is_infinite(x: Any, /) -> bool:
    return bool(np.isinf(float(x)))


def is_finite(x: Any, /) -> bool:
    return bool(np.isfinite(float(x)))


def distance(a: Any, b: Any, /) -> float:
    x, y = a
    other_x, other_y = b
    return math.hypot(float(x) - float(other_x), float(y) - float(other_y))


# Functions of iterables


def all_true(items: Any, /) -> bool:
    for item in as_iterable(items):  # noqa: SIM110
        if not item:
            return False
    return True


def any_true(items: Any, /) -> bool:
    for item in as_iterable(items):  # noqa: SIM110
        if item:
            return True
    return False


def total(items: Any, /, start: Any = 0) -> Any:
    result = start
    lost = 0.0
    is_all_floats = True
    for item in items:
        before = result
        result = result + item
        if _COMPENSATES_SUMS and is_scalar(result) and isinstance(result, float) and not isinstance(result, np.generic):
            # This is how `sum` tracks what rounding loses. How it treats whole numbers among the floats varies between
            # versions of Python, so such a sum is left to Python if anything was lost.
            a = float(before)
            b = float(item)
            lost += (a - result) + b if abs(a) >= abs(b) else (b - result) + a
            if is_all_floats and b != 0:
                is_all_floats = isinstance(item, float) and (a == 0 or isinstance(before, float))
        elif _COMPENSATES_SUMS:
            require(lost == 0, "sum gets both Python's floats and NumPy's")
    if _COMPENSATES_SUMS and is_scalar(result) and isinstance(result, float) and lost != 0:
        require(is_all_floats and math.isfinite(lost), "sum gets both floats and whole numbers")
        return result + lost
    return result


def _best(is_better: Any, arguments: Any, key: Any, default: Any) -> Any:
    require(len(arguments) == 1 or default is UNSET, "min or max gets several values and a default")
    if len(arguments) == 2 and key is None:
        return arguments[1] if is_better(arguments[1], arguments[0]) else arguments[0]
    best = UNSET
    for item in arguments[0] if len(arguments) == 1 else arguments:
        score = item if key is None else key(item)
        if best is UNSET or is_better(score, best[0]):
            best = score, item
    if best is not UNSET:
        return best[1]
    require(default is not UNSET, "min or max gets nothing")
    return default


def smallest(*arguments: Any, key: Any = None, default: Any = UNSET) -> Any:
    return _best(operator.lt, arguments, key, default)


def largest(*arguments: Any, key: Any = None, default: Any = UNSET) -> Any:
    return _best(operator.gt, arguments, key, default)


def first(items: Any, default: Any = UNSET, /) -> Any:
    require(container_of(items) is container_of(iter(items)), "next gets something that is no iterator")
    for item in items:
        return item
    require(default is not UNSET, "next finds nothing")
    return default


def _numbered(items: Any, number: int) -> Iterator[Any]:
    for item in items:
        yield number, item
        number += 1


def numbered(iterable: Any, start: int = 0) -> Any:
    return _numbered(iter(iterable), range(start).stop)


def _indexable(items: Any) -> Any:
    if not (is_sequence(items) or isinstance(items, (np.ndarray, np.flatiter))):
        refuse("zip and reversed compile for lists, tuples, ranges and arrays. Put anything else in list(...).")
    return items


def _all_reach(columns: Any, at: int) -> bool:
    return len(columns) == 0 or (at < len(_indexable(columns[0])) and _all_reach(columns[1:], at))


def _across(columns: Any, at: int) -> Any:
    return () if len(columns) == 0 else joined_tuples((columns[0][at],), _across(columns[1:], at))


def zipped(*columns: Any) -> Iterator[Any]:
    at = 0
    while len(columns) > 0 and _all_reach(columns, at):
        yield _across(columns, at)
        at += 1


def zipped_rows(rows: Any) -> Iterator[Any]:
    """`zip(*rows)`."""
    for at in range(min([len(_indexable(row)) for row in rows], default=0)):
        yield as_container([row[at] for row in rows], tuple)


def pairs_of(first: Any, second: Any, /) -> Any:
    """`itertools.product`, which reads its arguments at once."""
    return _pairs(list(first), list(second))


def _pairs(first: Any, second: Any) -> Iterator[Any]:
    for a in first:
        for b in second:
            yield a, b


def _backward(items: Any, count: int) -> Iterator[Any]:
    for at in range(count - 1, -1, -1):
        yield items[at]


def backward(items: Any, /) -> Any:
    return _backward(_indexable(items), len(items))


def _mapped(function: Any, items: Any) -> Iterator[Any]:
    for item in items:
        yield function(item)


def mapped(function: Any, items: Any, /) -> Any:
    return _mapped(function, iter(items))


def in_order(items: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    """An insertion sort, which like Python's keeps equal items in their order."""
    result = list(as_iterable(items))
    scores = [item if key is None else key(item) for item in result]
    require(len(result) <= _MAX_SORTED, "it sorts a long list")
    for end in range(len(result)):
        item = result[end]
        score = scores[end]
        at = end
        require_no_nan(score)
        while at > 0 and (scores[at - 1] < score if reverse else score < scores[at - 1]):
            put(result, at, result[at - 1])
            put(scores, at, scores[at - 1])
            at -= 1
        put(result, at, item)
        put(scores, at, score)
    return result
