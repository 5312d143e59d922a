"""Checks the user's arguments in the notebook, and raises errors that say what would be right."""

import math
import numbers
from collections.abc import Sequence
from typing import Any


def count(name: str, value: Any, *, least: int = 1, most: int | None = None) -> int:
    """Returns `value` as an int, if it is a whole number in the range. `name` is the argument's name, for errors."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    number = int(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number:,}.")
    if most is not None and number > most:
        raise ValueError(f"{name}={number:,} is over the limit of {most:,}.")
    return number


def number(name: str, value: Any, *, least: float = -math.inf, most: float = math.inf) -> float:
    """Returns `value` as a float, if it is a finite number in the range."""
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        result = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, not {value!r}.") from None
    if not (least <= result <= most and math.isfinite(result)):
        raise ValueError(f"{name} must be a finite number from {least:g} to {most:g}, not {result:g}.")
    return result


def seconds(name: str, value: Any) -> float | None:
    """Returns a time limit as a positive float, or None for no limit, which infinity also means."""
    if value is None or value == math.inf:
        return None
    if (result := number(name, value)) <= 0:
        raise ValueError(f"{name} must be more than 0 seconds, or None for no limit, not {result:g}.")
    return result


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    """Returns `value` if it is one of `options`."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return str(value)


class TooLarge(Exception):
    """Raised while a file is read, with the words that complete "it claims an absurd size, as ..."."""


def check_fits_in_memory(size: int, what: str) -> None:
    """For sizes that a saved file states, before anything of that size is made."""
    import psutil  # Workers import this module, and seldom need it.

    if size > (total := psutil.virtual_memory().total):
        raise TooLarge(f"{what} would take {size:,} bytes, and this machine has {total:,}")
