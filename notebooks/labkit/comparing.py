"""Compares an answer with the right one, and with what each usual mistake would give."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Answer = Callable[..., Any]
_MOST_SHOWN = 24
_DIGITS = 4


class Unanswered(Exception):
    """The function is still as it was handed out."""


class Wrong(Exception):
    """Its text is the hint."""


def call(answer: Answer, *arguments: Any, if_none: str = "End it with a return statement.") -> Any:
    """Calls it on copies of the arrays, and objects if it changes them."""
    given = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
    with np.errstate(all="ignore"):
        result = answer(*given)
    if result is Ellipsis:
        raise Unanswered
    if result is None:
        raise Wrong(f"It returns None. {if_none}")
    if any(isinstance(old, np.ndarray) and not np.array_equal(old, new) for old, new in zip(arguments, given)):
        raise Wrong("It changes an array that it was given, which the caller still needs. Write into a new one.")
    return result


def numbers(result: Any, what: str = "The result") -> np.ndarray:
    """The labs pass every result through `np.asarray` too, so a list is as good as an array."""
    try:
        if (array := np.asarray(result)).dtype.kind in "biuf":
            return array.astype(float)
    except (TypeError, ValueError):
        pass
    raise Wrong(f"{what} should be a number or one array of numbers, not {result!r:.80}.")


def compare(result: Any, right: Any, mistakes: Mapping[str, Any], case: str, what: str = "The result") -> None:
    """`mistakes` maps a hint to the result that earns it, or to a tuple of them. `case` describes the input."""
    result, right = numbers(result, what), np.asarray(right, float)
    if is_same(result, right):
        return
    for hint, mistaken in mistakes.items():
        if any(is_same(result, each) for each in (mistaken if isinstance(mistaken, tuple) else [mistaken])):
            raise Wrong(hint)
    if result.shape != right.shape:
        wanted = f"have shape {right.shape}" if right.ndim else "be one number"
        raise Wrong(f"For {case}:\n  {what.lower()} has shape {result.shape}, and should {wanted}.")
    at = tuple(np.argwhere(~_is_close(result, right))[0].tolist())
    digits = _DIGITS if abs(result[at] - right[at]) > 2 * 10**-_DIGITS else _DIGITS + 3
    if right.size > _MOST_SHOWN:
        what, result, right = f"entry {list(at)} of {what}", result[at], right[at]
    raise Wrong(f"For {case}:\n  {what.lower()} is {shown(result, digits)}\n  and should be {shown(right, digits)}")


def shown(values: Any, digits: int = _DIGITS) -> str:
    values = np.asarray(values)
    if values.size > _MOST_SHOWN:
        return f"an array of shape {values.shape}"
    return str((values.astype(float).round(digits) if values.dtype.kind == "f" else values).tolist())


def described(**arguments: Any) -> str:
    return ", ".join(f"{name}={shown(value)}" for name, value in arguments.items())


def is_same(one: Any, other: Any) -> bool:
    return np.shape(one) == np.shape(other) and bool(_is_close(one, other).all())


def _is_close(result: Any, right: Any) -> np.ndarray:
    """It allows for float32, in which a sum near zero carries the rounding of the large terms that made it."""
    largest = np.max(np.abs(right), initial=1.0, where=np.isfinite(right))
    return np.isclose(result, right, rtol=1e-4, atol=1e-5 * largest)


def varied(rng: np.random.Generator, shape: Any, kind: int) -> np.ndarray:
    """Random numbers, in turn of either sign, all negative, all positive, and whole with many ties and zeros."""
    values = rng.normal(0, 5, shape).round(2)
    return [values, -abs(values) - 1, abs(values) + 1, (values / 5).round()][kind % 4]
