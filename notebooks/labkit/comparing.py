"""Compares an answer with the right one, and with what each usual mistake would give."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


class Unanswered(Exception):
    """The function is still as it was handed out."""


class Wrong(Exception):
    """Its text is the hint."""


def call(answer: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it on copies of the arrays, and objects if it changes them."""
    given = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
    result = answer(*given)
    if result is Ellipsis:
        raise Unanswered
    if result is None:
        raise Wrong("It returns None. End it with a return statement.")
    if any(isinstance(old, np.ndarray) and not np.array_equal(old, new) for old, new in zip(arguments, given)):
        raise Wrong("It changes an array that it was given, which the caller still needs. Write into a new one.")
    return result


def numbers(result: Any, what: str = "The result") -> np.ndarray:
    try:
        return np.asarray(result, float)
    except (TypeError, ValueError):
        raise Wrong(f"{what} should be a number or one array of numbers, not {result!r:.80}.") from None


def compare(result: Any, right: Any, mistakes: Mapping[str, Any], case: str, what: str = "The result") -> None:
    """`mistakes` maps a hint to the result that earns it. `case` describes the input, for when none fits."""
    result, right = numbers(result, what), np.asarray(right, float)
    if _same(result, right):
        return
    for hint, mistaken in mistakes.items():
        if _same(result, np.asarray(mistaken, float)):
            raise Wrong(hint)
    if result.shape != right.shape:
        wanted = f"have shape {right.shape}" if right.ndim else "be one number"
        raise Wrong(f"{what} has shape {result.shape}, and should {wanted}.")
    raise Wrong(f"For {case}:\n  {what.lower()} is {shown(result)}\n  and should be {shown(right)}")


def shown(values: Any) -> str:
    values = np.asarray(values)
    return str((values.round(4) if values.dtype.kind == "f" else values).tolist())


def described(**arguments: Any) -> str:
    return ", ".join(f"{name}={shown(value)}" for name, value in arguments.items())


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and np.allclose(one, other, rtol=1e-4, atol=1e-6)
