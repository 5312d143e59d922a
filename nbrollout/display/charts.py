"""Draws every chart that a notebook shows, as HTML that needs no script and no stylesheet.

The lines are an SVG image that stretches to any width. The labels are ordinary text around it, so they keep their size
and take the theme's colour. The lines' colours can be read on white and on black.
"""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nbrollout.display.markup import escape, literal

# Okabe and Ito's colour-blind-safe hues, with indigo and wine after Paul Tol in place of their yellow and black.
PALETTE = ("#1f83c4", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7566d6", "#a8456b")
INK = "#757c86"
PICTURE_WIDTH = 640
_LINE = 16
"""The height of a line of text, in pixels."""
_MARGIN = 1.5
"""The percentage of the image's width that lies outside each end of the x axis. The stylesheet has it too."""
_DIM = "opacity:0.78"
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
    dots: bool = False
    """Whether each point is marked, which suits a few measurements."""
    gaps: bool = False
    """Whether the line breaks where a point is left out."""


def chart_html(
    series: Sequence[Series],
    *,
    x_label: str,
    y_label: str,
    height: int = 200,
    x_ticks: int = 5,
    legend: bool = True,
    stacked: bool = False,
    limit: tuple[str, float] | None = None,
    x_cover: Sequence[float] = (),
    cursor: bool = False,
) -> str:
    """Returns a chart that is as wide as its container. Give units in the labels, as in "time (s)".

    `height` is that of the plot alone, in pixels. With `stacked`, the series are areas piled up from zero, and must
    have the same `x`. `limit` is a label and a value for a dashed horizontal line. The x axis runs exactly from the
    least to the greatest of the data and `x_cover`. A `cursor` needs the shared stylesheet, which says how to move it.
    """
    lines = _points(series, stacked)
    bands = [_outline(one) for one in series]
    xs = np.concatenate([x_cover, *(x for x, _ in lines)])
    y_cover = [0.0] if stacked else []
    if limit:
        y_cover.append(limit[1])
    ys = np.concatenate([y_cover, *(y for _, y in lines + bands)])
    plot = _Plot(_Axis.over(xs, x_ticks, snap=False), _Axis.over(ys, max(2, height // 45), snap=True), height)
    colors = [escape(one.color or PALETTE[index % len(PALETTE)]) for index, one in enumerate(series)]
    y_ticks = plot.y.ticks if len(xs) else [(plot.y.low, "")]

    shapes = [
        plot.rule(value, f'stroke="{INK}" opacity="{0.7 if value == plot.y.low else 0.25}"') for value, _ in y_ticks
    ]
    shapes += [plot.area(plot.points(*band), color, 0.22) for band, color in zip(bands, colors)]
    if stacked:
        shapes += plot.piled(lines, colors)
    else:
        shapes += [plot.line(one, *line, color) for one, line, color in zip(series, lines, colors)]
    heading = f"<div>{literal(y_label)}{'' if len(xs) else ': nothing yet'}</div>"
    if limit:
        shapes.append(plot.rule(limit[1], f'stroke="{PALETTE[5]}" stroke-dasharray="5 3" stroke-width="1.5"'))
        heading += f"<div>{_key(Series(limit[0], (), (), dashed=True), PALETTE[5])}</div>"

    size = f"display:block;margin:0;width:100%;max-width:none;height:{height + _LINE}px"
    image = image_html(plot.svg(shapes), f"{y_label} against {x_label}", style=size)
    if cursor:
        image += '<div class="nbr-plot"><div class="nbr-cursor"></div></div>'
    y_texts = "".join(f"<div>{label}</div>" for _, label in reversed(y_ticks))
    keys = "".join(f"<div>{_key(one, color)}</div>" for one, color in zip(series, colors)) if legend else ""
    return (
        f'<div class="nbr-chart" style="font-size:12px;line-height:{_LINE}px;text-align:left">'
        f'<div style="display:flex;justify-content:space-between;{_DIM}">{heading}</div><div style="display:flex">'
        f'<div style="display:flex;flex-direction:column;justify-content:space-between;height:{height + _LINE}px;'
        f'min-width:30px;padding-right:2px;text-align:right;white-space:nowrap;{_DIM}">{y_texts}</div>'
        '<div style="flex-grow:1;width:0;padding-right:10px">'
        f'<div class="nbr-chart-area">{image}</div>{_x_texts(plot.x) if len(xs) else ""}'
        f'<div style="text-align:center;{_DIM}">{literal(x_label)}</div></div></div>'
        f'<div style="display:flex;flex-wrap:wrap;column-gap:16px;row-gap:2px;padding-left:32px">{keys}</div></div>'
    )


@dataclass(frozen=True)
class _Plot:
    """Draws what lies between a chart's axes, as an SVG image that stretches to any width and has no text."""

    x: "_Axis"
    y: "_Axis"
    height: int

    def svg(self, shapes: list[str]) -> str:
        # The margins hold the half of a line or a dot that lies outside the axes.
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="{self.height + _LINE}">'
            "<style>path{vector-effect:non-scaling-stroke}</style>"
            f'<svg x="{_MARGIN}%" y="{_LINE // 2}" width="{100 - 2 * _MARGIN}%" height="{self.height}" '
            f'viewBox="0 0 {_GRID} {_GRID}" preserveAspectRatio="none" overflow="visible" fill="none" '
            f'stroke-linejoin="round">{"".join(shapes)}</svg></svg>'
        )

    def points(self, x: np.ndarray, y: np.ndarray) -> list[str]:
        return _pairs(*_thinned(self.x.share(x) * _GRID, (1 - self.y.share(y)) * _GRID))

    def rule(self, value: float, style: str) -> str:
        return f'<path d="M0,{(1 - self.y.share(value)) * _GRID:.0f}H{_GRID}" {style}/>'

    def area(self, outline: list[str], color: str, opacity: float) -> str:
        return f'<path d="M{" ".join(outline)}z" fill="{color}" opacity="{opacity}"/>' if outline else ""

    def piled(self, lines: list[tuple[np.ndarray, np.ndarray]], colors: list[str]) -> list[str]:
        areas = []
        floor = [f"{_GRID},{_GRID}", f"0,{_GRID}"]
        for line, color in zip(lines, colors):
            if top := self.points(*line):
                areas.append(self.area(top + floor, color, 0.92))
                floor = top[::-1]
        return areas

    def line(self, one: Series, x: np.ndarray, y: np.ndarray, color: str) -> str:
        breaks = np.empty(0, int)
        if one.gaps:
            kept = np.isfinite(np.asarray(one.x, float)) & np.isfinite(np.asarray(one.y, float))
            breaks = np.flatnonzero(np.diff(np.flatnonzero(kept)) > 1) + 1
        pieces = [self.points(*piece) for piece in zip(np.split(x, breaks), np.split(y, breaks))]
        path = "".join(f"M{' '.join(piece)}" for piece in pieces if len(piece) > 1)
        # A dot is a thick line of no length. A point with no neighbour would not show otherwise.
        dots = "".join(f"M{point}h0" for piece in pieces if one.dots or len(piece) == 1 for point in piece)
        drawn = f'<path d="{path}" {_stroke(one, color, 1.2 if one.faint else 2)}/>' if path else ""
        return drawn + (f'<path d="{dots}" stroke="{color}" stroke-width="7" stroke-linecap="round"/>' if dots else "")


def _x_texts(axis: "_Axis") -> str:
    """Each label is centred on a box of no width. An untrusted notebook would drop `position`, but keeps margins."""
    places = [_MARGIN + (100 - 2 * _MARGIN) * axis.share(value) for value, _ in axis.ticks]
    labels = "".join(
        f'<div style="display:flex;justify-content:center;width:0;margin-left:{gap:.2f}%">{label}</div>'
        for gap, (_, label) in zip(np.diff(places, prepend=0.0), axis.ticks)
    )
    return f'<div style="display:flex;white-space:nowrap;{_DIM}">{labels}</div>'


def _key(one: Series, color: str) -> str:
    """Returns an entry of a legend. Its mark has the series' shape as well as its colour."""
    if one.dots:
        shape = f"width:9px;height:9px;border-radius:5px;background-color:{color}"
    else:
        shape = f"width:18px;border-top:3px {'dashed' if one.dashed else 'solid'} {color}"
    opacity = 0.45 if one.faint else 1
    style = f"display:inline-block;margin-right:6px;vertical-align:middle;opacity:{opacity};{shape}"
    return f'<span style="{style}"></span>{literal(one.label)}'


def image_html(svg: str, alt: str, *, style: str = "max-width:100%") -> str:
    """Wraps SVG in an `<img>` with a data URI. An untrusted notebook keeps that, but strips inline SVG."""
    data = base64.b64encode(svg.encode()).decode()
    return f'<img src="data:image/svg+xml;base64,{data}" alt="{escape(alt)}" style="{escape(style)}">'


def sparkline(values: Sequence[float], top: float, color: str, name: str) -> str:
    """Returns a word-sized chart from 0 to `top`, as inline SVG. Images would cost the browser a document each."""
    # This avoids NumPy, whose overhead on a few dozen points would be most of the time of a redraw.
    scale = 56 / (top or 1)
    across = 240 / max(len(values) - 1, 1)
    heights = [68 - round(scale * value) if 0 < value <= top else 68 for value in values]
    points = " ".join([f"{round(across * n)},{height}" for n, height in enumerate(heights)])
    # The sides and the base lie outside the picture, so one path is both the line and the shade under it.
    path = f'<path d="M-8,80V{heights[0]}L{points}H248V80" stroke="{color}" fill="{color}30"/>' if points else ""
    label = f'role="img" aria-label="{escape(name)}"'
    return f'<svg {label} width="60" height="18" viewBox="0 0 240 72" stroke-width="5">{path}</svg>'


@dataclass(frozen=True)
class _Axis:
    """The range of an axis, and its ticks as values with labels."""

    low: float
    high: float
    ticks: list[tuple[float, str]]

    @classmethod
    def over(cls, values: np.ndarray, count: int, *, snap: bool) -> "_Axis":
        """Makes an axis that covers `values` with about `count` round ticks. With `snap`, both its ends are ticks."""
        low = float(values.min()) if len(values) else 0.0
        high = float(values.max()) if len(values) else 0.0
        if high - low <= max(1e-9 * abs(high), 1e-300):
            pad = abs(high) / 10 if abs(high) > 1e-290 else 0
            low = low - pad if pad else 0.0
            high = high + pad if pad else 1.0
        rough = high / count - low / count
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.8)
        if snap:
            low = math.floor(low / step + 1e-9) * step
            high = math.ceil(high / step - 1e-9) * step
        places = [n * step for n in range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)]
        size = max(abs(low), abs(high))
        scales = ((1e12, 1, ""), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (2e3, 1e3, "k"), (0, 1, ""))
        scale, suffix = next((scale, suffix) for least, scale, suffix in scales if size >= least)
        return cls(low, high, [(place, f"{place / scale:.10g}{suffix}" if place else "0") for place in places])

    def share(self, value: Any) -> Any:
        """Returns how far along the axis a number lies, from 0 to 1, or an array of that for an array."""
        return (value - self.low) / (self.high - self.low)


def _points(series: Sequence[Series], stacked: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    lines: list[tuple[np.ndarray, np.ndarray]] = []
    for one in series:
        x = np.asarray(one.x, float)
        y = np.asarray(one.y, float)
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
    x = np.asarray(one.x, float)
    y = np.asarray(one.y, float)
    band = np.asarray(one.band, float)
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
