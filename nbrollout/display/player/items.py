"""What the player's cards can hold. An item is a short list for `player.js`, which shows all of its texts as text."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbrollout.display.markup import printable
from nbrollout.display.text import precise

Item = list[Any]
Shower = Callable[[int], list[Item]]
"""Gives a card's items at a step."""
Bar = tuple[float, float]
"""Where a bar begins and ends, in percent."""


def row(label: str, text: str, bar: Bar | None = None, mark: str = "") -> Item:
    """An action's `mark` is "taken", "open" or "illegal"."""
    return ["row", printable(label), printable(text), bar, mark]


def heading(text: str) -> Item:
    return ["heading", printable(text)]


def block(texts: Sequence[str]) -> Item:
    """Texts side by side, in a font whose letters line up."""
    return ["block", list(map(printable, texts))]


def picture(data_uris: Sequence[str]) -> Item:
    return ["picture", data_uris]


def bell(text: str, mean: float, std: float, taken: float, axis: tuple[float, float], *, is_squashed: bool) -> Item:
    """A Gaussian's density over `axis`, with a mark at `taken`. If it is squashed, tanh is stretched to the axis."""
    figures = [float(f"{each:.6g}") for each in (mean, std, taken, *axis)]
    return ["bell", text, list(map(number, axis)), figures if np.isfinite(figures).all() else None, is_squashed]


def number(value: Any) -> str:
    """Four significant digits, but every digit of a whole number or of one in the thousands."""
    if not isinstance(value, float | np.floating):
        return str(int(value))
    if math.isnan(value):
        return "NaN"
    return precise(float(value) + 0.0)  # Adding zero turns -0 into 0.


def percent(chance: float) -> str:
    """A chance that isn't quite 0 or 1 is never rounded to that."""
    if math.isnan(chance):
        return "NaN"
    if 0 < chance < 0.001 or 0.999 < chance < 1:
        return "<0.1%" if chance < 0.5 else ">99.9%"
    return f"{chance:.1%}"


def finite_range(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def bars(values: np.ndarray) -> Callable[[float], Bar | None]:
    """Makes the function that gives a value's bar, which starts at zero, on a scale that all of `values` fit."""
    low, high = finite_range(np.append(values, 0.0))

    def place(value: float) -> float:
        # Halving first keeps the widest range of floats from overflowing.
        return round(100 * ((float(value) / 2 - low / 2) / (high / 2 - low / 2 or 1)), 1)

    zero = place(0.0)
    return lambda value: (zero, place(value)) if math.isfinite(value) else None
