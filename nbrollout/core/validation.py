"""Checks the user's arguments, and raises errors that say what would be right."""

import contextlib
import math
import numbers
import os
import re
from collections.abc import Sequence
from typing import Any

_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}
"""The power of 1024 that each prefix of a size stands for."""


def count(name: str, value: object, *, least: int = 1, most: int | None = None) -> int:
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


def seconds(name: str, value: object) -> float | None:
    """Returns a time limit as a positive float, or None for no limit, which infinity also means."""
    if value is None or value == math.inf:
        return None
    result = number(name, value)
    if result <= 0:
        raise ValueError(f"{name} must be more than 0 seconds, or None for no limit, not {result:g}.")
    return result


def choice(name: str, value: object, options: Sequence[str]) -> str:
    """Returns `value` if it is one of `options`."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return str(value)


def parse_bytes(value: float | str, name: str) -> int:
    """Reads a number of bytes, or text such as "500MB" or "2G". Units are powers of 1024, as in JupyterHub."""
    match = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e\+?\d\d?)?)\s*([KMGT]?)(?:i?B)?\s*", str(value), re.IGNORECASE)
    size = int(float(match[1]) * 1024 ** _UNITS[match[2].upper()]) if match else 0
    if size < 1:
        raise ValueError(f'{name} must be a positive number of bytes or text such as "500MB", not {value!r}.')
    return size


class TooLarge(Exception):
    """Raised if a file states a size that can't be right. Its text completes "it claims an absurd size, as ..."."""


class UnboundedGraph(Exception):
    """Raised if nothing limits the memory that a file's graph would take. The file's weights can still be used."""


def check_fits_in_memory(size: int, what: str) -> None:
    """Raises `TooLarge` if `size` bytes exceed the memory. Call it before making anything whose size a file states."""
    import psutil  # These imports are here because every worker imports this module, and few call this function.

    from nbrollout.platform import cgroups

    limits = [psutil.virtual_memory().total]
    limits += [limit for _, limit in cgroups.memory_limits(cgroups.ROOT, cgroups.MEMBERSHIP)]
    with contextlib.suppress(ValueError):
        limits.append(parse_bytes(os.environ.get("MEM_LIMIT", ""), "MEM_LIMIT"))
    if size > min(limits):
        raise TooLarge(f"{what} would take {size:,} bytes, and there are {min(limits):,} in all")
