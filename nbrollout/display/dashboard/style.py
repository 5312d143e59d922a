"""The dashboard's colours, and the small HTML elements that it is built from.

The layout is in inline styles, which an untrusted notebook keeps. It drops `static/dashboard.css`, so that holds only
refinements. Text takes the notebook's own colour and backgrounds are translucent, so nothing needs to know the theme.
"""

from collections.abc import Iterable

from nbrollout.core.status import State

BLUE = "#2f86de"
GREEN = "#1ba672"
AMBER = "#e69f00"
RED = "#e0453a"
GREY = "#8b929c"
KERNEL = "rgba(139,146,156,0.5)"
OTHERS = "rgba(176,137,92,0.6)"
RETURN = "#d9569b"
EVALUATION = "#1f83c4"
TINT = "rgba(128,128,128,0.07)"
ERROR_TINT = "rgba(224,69,58,0.1)"
TEXT = "font-size:13px;line-height:1.4;text-align:left"
STATE_COLORS = {
    State.STARTING: BLUE,
    State.IDLE: GREY,
    State.RUNNING: GREEN,
    State.STALLED: AMBER,
    State.RESTARTING: BLUE,
    State.FAILED: RED,
    State.CLOSED: GREY,
}
TIME_COLORS = {
    "env": "#8467d7",
    "policy": "#e377ae",
    "transfer": "#f0ad32",
    "kernel": "#1fb2cf",
    "slower_workers": "rgba(128,128,128,0.8)",
    "other": "rgba(176,137,92,0.7)",
    "between_calls": "rgba(128,128,128,0.35)",
}
"""A colour for each field of a `TimeSplit`."""

# These run from dark to light as well as blue to green, so their order shows without hue. Red is kept for faults.
_RAMP = ("#4a5fd9", "#3a7fe3", "#2b9be0", "#1fb2cf", "#22c1b0", "#4bcb8c", "#83d06b", "#b9d04f")
BANDS = len(_RAMP)


def band_colors(count: int) -> list[str]:
    """Returns `count` colours, at most `BANDS`, spread evenly over the ramp."""
    # A few workers get neighbouring colours, away from the ramp's darkest and palest ends.
    first = 1 if count < 4 else 0
    last = 2 * count if count < 4 else BANDS - 1
    return [_RAMP[first + round(n * (last - first) / max(count - 1, 1))] for n in range(count)]


def swatch(color: str, *, dot: bool = False) -> str:
    return (
        f'<span style="display:inline-block;width:9px;height:9px;margin-right:6px;border-radius:{5 if dot else 2}px;'
        f'background-color:{color}"></span>'
    )


def dim(html: str) -> str:
    return f'<span style="opacity:0.68;font-weight:normal">{html}</span>'


def bar(pieces: Iterable[tuple[float, str]], height: int) -> str:
    """Returns a horizontal bar made of pieces, each a share of the width and a colour."""
    inside = "".join(
        f'<div style="width:{100 * min(share, 1):.1f}%;background-color:{color}"></div>'
        for share, color in pieces
        if share > 0
    )
    return (
        f'<div style="display:flex;height:{height}px;border-radius:{min(4, height // 2)}px;overflow:hidden;'
        f'background-color:rgba(128,128,128,0.14)">{inside}</div>'
    )


def row(items: Iterable[str], *, gap: int = 14, style: str = "") -> str:
    """Lays items side by side, and wraps them where the column is narrow."""
    return (
        f'<div style="display:flex;flex-wrap:wrap;align-items:baseline;column-gap:{gap}px;row-gap:2px;{style}">'
        f"{''.join(f'<div>{item}</div>' for item in items if item)}</div>"
    )


def spread(left: str, right: str, *, style: str = "") -> str:
    return row([left, right], style=f"justify-content:space-between;{style}")
