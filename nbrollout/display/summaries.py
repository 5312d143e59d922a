"""Short descriptions with which `Batch` and `Episodes` show themselves in the notebook."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbrollout.display.html_table import table_html

table = table_html


def shapes(value: Any) -> str:
    """Describes the dtype and shape of each array in nested dicts and tuples, as in "{image: uint8[84, 84]}"."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {shapes(part)}" for key, part in value.items()) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(shapes, value)) + ")"
    return f"{np.asarray(value).dtype}{list(np.shape(value))}"


def outcome(returns: np.ndarray) -> str:
    if not len(returns):
        return "no whole episode"
    if len(returns) == 1:
        return f"1 episode, return {returns[0]:.4g}"
    return f"{len(returns):,} episodes, return {spread(returns)}"


def spread(values: np.ndarray) -> str:
    return f"{values.mean():.4g} ± {values.std():.3g} (from {values.min():.4g} to {values.max():.4g})"
