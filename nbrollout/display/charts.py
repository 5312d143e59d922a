"""Draws charts for the notebook as SVG text.

A chart has no `viewBox`. Horizontal positions are percentages of its width, so it fills any column while its text and
lines keep their size. It has no background, and its colours can be read on white and on black, so it suits both themes.
"""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nbrollout.display.markup import escape

# Okabe and Ito's colour-blind-safe hues, with indigo and wine after Paul Tol in place of their yellow and black.
PALETTE = ("#1f83c4", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7566d6", "#a8456b")
INK = "#757c86"
PICTURE_WIDTH = 640
# An image can't take the page's text colour, so it is brightened in the dark themes of JupyterLab, VS Code and Colab.
_DARK_THEME = (
    '<style>:is([data-jp-theme-light="false"],.vscode-dark,html[theme="dark"]) .nbr-picture img'
    "{filter:brightness(1.35)}</style>"
)
_FONT = "system-ui,-apple-system,Segoe UI,Helvetica,Arial,sans-serif"
_LETTER = 6.4
"""A generous width for one letter, in pixels."""
_GRID = 1000
"""Path coordinates are whole thousandths of the plot's width and height."""
_HUGE = 1e300
"""Values are clipped to this, because the length of a longer axis would overflow."""


@dataclass(frozen=True)
class Series:
    """One line of a chart. Points that are NaN or infinite are left out."""

    label: str
    x: ArrayLike
    y: ArrayLike
    color: str | None = None
    dashed: bool = False
    faint: bool = False
    band: ArrayLike | None = None
    """How far a shaded band reaches above and below each point. All points must then be finite."""


def line_chart(
    series: Sequence[Series],
    *,
    x_label: str,
    y_label: str,
    width: int = 640,
    height: int = 300,
    legend: bool = True,
    stacked: bool = False,
    limit: tuple[str, float] | None = None,
    fluid: bool = False,
    x_cover: Sequence[float] = (),
) -> str:
    """Returns a chart as SVG. Give units in the labels, as in "time (s)".

    With `stacked`, the series are areas piled up from zero, and must have the same `x`. `limit` is a label and a value
    for a dashed horizontal line. A `fluid` chart is as wide as its container, which should be at least `width`. The x
    axis covers the values in `x_cover` as well as the data.
    """
    lines = _points(series, stacked)
    bands = [_outline(one) for one in series]
    xs = np.concatenate([x_cover, *(x for x, _ in lines)])
    ys = np.concatenate([[0.0] * stacked, [limit[1]] if limit else [], *(y for _, y in lines + bands)])
    x_axis, y_axis = _Axis.over(xs, max(4, width // 80), snap=False), _Axis.over(ys, max(3, height // 55), snap=True)
    colors = [escape(one.color or PALETTE[index % len(PALETTE)]) for index, one in enumerate(series)]

    # A fluid chart's margin shrinks with it, where its container is a little too narrow.
    margin = (14 if fluid else 8) + _LETTER * max(3, *(len(label) for _, label in y_axis.ticks))
    left, span = 100 * margin / width, 100 * (width - margin - 12) / width
    key, key_height = _legend(series, colors, margin, width, height) if legend else ("", 0)
    top = 24
    tall = max(20, height - top - 34 - key_height)

    def across(value: float) -> str:
        return f"{left + span * x_axis.share(value):.1f}%"

    def down(value: float) -> int:
        return round(top + tall * (1 - y_axis.share(value)))

    def rule(value: float, style: str) -> str:
        return f'<line x1="{left:.1f}%" x2="{left + span:.1f}%" y1="{down(value)}.5" y2="{down(value)}.5" {style}/>'

    parts = [f'<text y="11">{escape(y_label)}</text>']
    for value, label in y_axis.ticks if len(xs) else [(y_axis.low, "")]:
        parts.append(rule(value, f'stroke="{INK}" opacity="{0.6 if value == y_axis.low else 0.2}"'))
        parts.append(f'<text x="{left:.1f}%" dx="-6" y="{down(value) + 4}" text-anchor="end">{label}</text>')
    for value, label in x_axis.ticks if len(xs) else []:
        parts.append(f'<text x="{across(value)}" y="{top + tall + 15}" text-anchor="middle">{label}</text>')
    parts.append(
        f'<text x="{left + span / 2:.1f}%" y="{top + tall + 30}" text-anchor="middle">{escape(x_label)}</text>'
        f'<svg x="{left:.1f}%" y="{top}" width="{span:.1f}%" height="{tall}" viewBox="0 0 {_GRID} {_GRID}" '
        'preserveAspectRatio="none" overflow="visible" fill="none" stroke-linejoin="round" stroke-linecap="round">'
    )
    for color, (x, y) in zip(colors, bands):
        if outline := _pairs(x_axis.share(x) * _GRID, (1 - y_axis.share(y)) * _GRID):
            parts.append(f'<path d="M{" ".join(outline)}z" fill="{color}" opacity="0.22"/>')
    floor = f"{_GRID},{_GRID} 0,{_GRID}"
    for one, color, (x, y) in zip(series, colors, lines):
        points = _pairs(*_thinned(x_axis.share(x) * _GRID, (1 - y_axis.share(y)) * _GRID))
        if not points:
            continue
        if stacked:
            parts.append(f'<path d="M{" ".join(points)} {floor}z" fill="{color}" opacity="0.92"/>')
            floor = " ".join(reversed(points))
        else:
            # A lone point is drawn as a dot: a thick line of no length.
            path, thickness = (points * 2, 6) if len(points) == 1 else (points, 1.2 if one.faint else 2)
            parts.append(
                f'<path d="M{" ".join(path)}" {_stroke(one, color, thickness)} vector-effect="non-scaling-stroke"/>'
            )
    parts.append("</svg>")
    if limit:
        parts.append(rule(limit[1], f'stroke="{PALETTE[5]}" stroke-dasharray="5 3" stroke-width="1.5"'))
        parts.append(
            f'<text x="{left + span:.1f}%" y="{down(limit[1]) - 4}" text-anchor="end" fill="{PALETTE[5]}">'
            f"{escape(limit[0])}</text>"
        )
    if not len(xs):
        middle = f'x="{left + span / 2:.1f}%" y="{top + tall // 2 + 4}"'
        parts.append(f'<text {middle} text-anchor="middle">nothing yet</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{"100%" if fluid else width}" height="{height}" role="img" '
        f'aria-label="{escape(y_label)} against {escape(x_label)}" font-family="{_FONT}" font-size="11" fill="{INK}">'
        f"{''.join(parts)}{key}</svg>"
    )


def image_html(svg: str, alt: str, *, style: str = "max-width:100%") -> str:
    """Wraps a chart in an `<img>` with a data URI. An untrusted notebook keeps that, but strips inline SVG."""
    data = base64.b64encode(svg.encode()).decode()
    return f'<img src="data:image/svg+xml;base64,{data}" alt="{escape(alt)}" style="{escape(style)}">'


def picture_html(series: Sequence[Series], alt: str, *, x_label: str, y_label: str) -> str:
    """Returns a chart as an image that fits any column up to `PICTURE_WIDTH`, while its text keeps its size."""
    chart = line_chart(series, x_label=x_label, y_label=y_label, width=320, height=280, fluid=True)
    image = image_html(chart, alt, style="display:block;margin:0;width:100%;height:280px")
    return f'<div class="nbr-picture" style="max-width:{PICTURE_WIDTH}px">{_DARK_THEME}{image}</div>'


def sparkline(values: Sequence[float], top: float, color: str, *, standalone: bool) -> str:
    """Returns a word-sized chart from 0 to `top`, as SVG. A `standalone` one can be used as an image file."""
    # This avoids NumPy, whose overhead on a few dozen points would be most of the time of a redraw.
    scale, across = 56 / (top or 1), 240 / max(len(values) - 1, 1)
    heights = [68 - round(scale * value) if 0 < value <= top else 68 for value in values]
    points = " ".join([f"{round(across * n)},{height}" for n, height in enumerate(heights)])
    namespace = ' xmlns="http://www.w3.org/2000/svg"' if standalone else ""
    # The sides and the base lie outside the picture, so one path is both the line and the shade under it.
    path = f'<path d="M-8,80V{heights[0]}L{points}H248V80" stroke="{color}" fill="{color}30"/>' if points else ""
    return f'<svg{namespace} width="60" height="18" viewBox="0 0 240 72" stroke-width="5">{path}</svg>'


@dataclass(frozen=True)
class _Axis:
    """The range of an axis, and its ticks as values with labels."""

    low: float
    high: float
    ticks: list[tuple[float, str]]

    @classmethod
    def over(cls, values: np.ndarray, count: int, *, snap: bool) -> "_Axis":
        """Makes an axis that covers `values` with about `count` round ticks. With `snap`, both its ends are ticks."""
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
        if high - low <= max(1e-9 * abs(high), 1e-300):
            pad = abs(high) / 10 if abs(high) > 1e-290 else 0
            low, high = (low - pad, high + pad) if pad else (0.0, 1.0)
        rough = high / count - low / count
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.8)
        if snap:
            low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
        places = [n * step for n in range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)]
        size = max(abs(low), abs(high))
        scales = ((1e12, 1, ""), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (2e3, 1e3, "k"), (0, 1, ""))
        scale, suffix = next((scale, suffix) for least, scale, suffix in scales if size >= least)
        return cls(low, high, [(place, f"{place / scale:.10g}{suffix}" if place else "0") for place in places])

    def share(self, value: Any) -> Any:
        return (value - self.low) / (self.high - self.low)


def _points(series: Sequence[Series], stacked: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    lines: list[tuple[np.ndarray, np.ndarray]] = []
    for one in series:
        x, y = np.asarray(one.x, float), np.asarray(one.y, float)
        if x.ndim != 1 or x.shape != y.shape:
            raise ValueError(f"Series {one.label!r} needs 1-D x and y of one length; got {x.shape} and {y.shape}.")
        if stacked:
            if lines and not np.array_equal(x, lines[0][0]):
                raise ValueError(f"Stacked series must share their x; that of {one.label!r} differs.")
            lines.append((x, np.where(np.isfinite(y), y, 0) + (lines[-1][1] if lines else 0)))
        else:
            kept = np.isfinite(x) & np.isfinite(y)
            lines.append((x[kept].clip(-_HUGE, _HUGE), y[kept].clip(-_HUGE, _HUGE)))
    return lines


def _outline(one: Series) -> tuple[np.ndarray, np.ndarray]:
    """The points along the top of a series' band and back along its bottom."""
    if one.band is None:
        return np.empty(0), np.empty(0)
    x, y, band = (np.asarray(each, float) for each in (one.x, one.y, one.band))
    return np.concatenate([x, x[::-1]]), np.concatenate([y + band, (y - band)[::-1]]).clip(-_HUGE, _HUGE)


def _thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drops points that are too close to tell apart, but keeps each stretch's extremes so that no spike is lost."""
    if len(x) <= _GRID:
        return x, y
    kept = {0, len(x) - 1}
    for stretch in np.array_split(np.arange(len(x)), _GRID // 2):
        kept |= {int(stretch[y[stretch].argmin()]), int(stretch[y[stretch].argmax()])}
    return x[sorted(kept)], y[sorted(kept)]


def _pairs(x: np.ndarray, y: np.ndarray) -> list[str]:
    return [f"{a},{b}" for a, b in zip(x.round().astype(int).tolist(), y.round().astype(int).tolist())]


def _stroke(one: Series, color: str, thickness: float) -> str:
    dashes = ' stroke-dasharray="5 5"' if one.dashed else ""
    faint = ' opacity="0.45"' if one.faint else ""
    return f'stroke="{color}" stroke-width="{thickness}"{dashes}{faint}'


def _legend(series: Sequence[Series], colors: list[str], left: float, width: int, height: int) -> tuple[str, int]:
    """Returns the legend, wrapped along the bottom of the chart, and its height."""
    parts, x, y = [], left, 0
    for one, color in zip(series, colors):
        needed = 36 + _LETTER * len(one.label)
        if x > left and x + needed > width:
            x, y = left, y + 17
        parts.append(
            f'<path d="M{x:.0f},{y - 4}h16" {_stroke(one, color, 3)}/>'
            f'<text x="{x + 21:.0f}" y="{y}">{escape(one.label)}</text>'
        )
        x += needed
    return f'<g transform="translate(0,{height - y - 5})">{"".join(parts)}</g>', y + 20
