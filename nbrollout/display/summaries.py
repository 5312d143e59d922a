"""The short descriptions and small HTML tables with which results, such as a `Batch`, show in a notebook."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbrollout.display.markup import literal
from nbrollout.display.text import precise

# Inline styles survive in an untrusted notebook, and translucent greys suit both themes.
_CELL = "text-align:left;padding:3px 18px 3px 0;border:none;border-top:1px solid rgba(128,128,128,0.25)"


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
        return f"1 episode, return {precise(returns[0])}"
    return f"{len(returns):,} episodes, return {spread(returns)}"


def spread(values: np.ndarray) -> str:
    if values.min() == values.max():
        return f"{precise(values[0])} in each" if len(values) > 1 else precise(values[0])
    extent = f"from {precise(values.min())} to {precise(values.max())}"
    return f"{precise(values.mean())} ± {precise(values.std(), 3)} ({extent})"


def heading_html(title: str) -> str:
    return f'<div style="font-weight:600;padding:4px 0">{literal(title)}</div>'


def table(title: str, rows: Sequence[tuple[str, str]]) -> str:
    """Returns a titled table of names and values. All of them are escaped."""
    body = "".join(
        f'<tr style="background:transparent"><th scope="row" style="{_CELL};font-weight:normal;opacity:0.7">'
        f'{literal(name)}</th><td style="{_CELL}">{literal(value)}</td></tr>'
        for name, value in rows
    )
    return (
        f"<div>{heading_html(title)}"
        f'<table style="border-collapse:collapse;table-layout:auto;margin:0 0 6px 0;font-size:13px">'
        f"{body}</table></div>"
    )
