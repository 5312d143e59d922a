"""A tournament's table: each player's rating with its interval, and how it did against each other player."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbrollout.display.markup import escape, literal, printable
from nbrollout.display.summaries import heading_html
from nbrollout.display.text import counted

# Inline styles survive in an untrusted notebook, and translucent colours suit both themes.
_CELL = "padding:3px 8px;border:none;border-top:1px solid rgba(128,128,128,0.25);white-space:nowrap;text-align:"
_BLUE = "47,134,222"
_AMBER = "230,159,0"
_LEGEND = (
    "± is the 95% interval. The grid has the share of the points, in percent, that the row's player took from the "
    "column's: blue above half, amber below. A draw is half a point."
)


class Standing(NamedTuple):
    """One player's row."""

    name: str
    elo: float
    half_width: float
    results: np.ndarray
    """Its wins, draws and losses against each row's player."""
    forfeits: Sequence[str]


def as_html(title: str, rows: Sequence[Standing]) -> str:
    names = ["", "player", "Elo", "", "won", "drawn", "lost"]
    head = [_cell(name, "left" if name == "player" else "right", "th") for name in names]
    head += [_cell(str(rank), "center", "th", title=row.name) for rank, row in enumerate(rows, 1)]
    lines = [head]
    for rank, row in enumerate(rows, 1):
        cells = [_cell(str(rank)), _cell(row.name, "left"), _cell(f"{row.elo:.0f}", style="font-weight:600")]
        cells.append(_cell(f"± {row.half_width:.0f}", "left", style="opacity:0.72;padding-left:0"))
        cells += [_cell(f"{count:,}") for count in row.results.sum(0)]
        lines.append(cells + [_share(row.name, other.name, result) for other, result in zip(rows, row.results)])
    body = "".join(f'<tr style="background:transparent">{"".join(cells)}</tr>' for cells in lines)
    table = f'<table style="border-collapse:collapse;table-layout:auto;margin:0;font-size:13px">{body}</table>'
    notes = "".join(f'<div style="padding-top:4px">{literal(note)}</div>' for note in _forfeits(rows))
    return (
        f'<div>{heading_html(_title(title, rows))}<div style="overflow-x:auto">{table}</div>'
        f'<div style="font-size:12px;max-width:700px"><div style="opacity:0.72;padding-top:4px">{_LEGEND}</div>'
        f"{notes}</div></div>"
    )


def as_text(title: str, rows: Sequence[Standing]) -> str:
    width = max(len(row.name) for row in rows)
    lines = [_title(title, rows)]
    for rank, row in enumerate(rows, 1):
        wins, draws, losses = row.results.sum(0)
        record = f"{wins:,} won, {draws:,} drawn, {losses:,} lost"
        lines.append(f"{rank:>3}. {row.name:<{width}}  {row.elo:4.0f} ± {row.half_width:<3.0f}  {record}")
    return "\n".join(printable(line).replace("\n", " ") for line in lines + _forfeits(rows))


def _title(game: str, rows: Sequence[Standing]) -> str:
    each = max(int(row.results.sum(1).max()) for row in rows)
    return f"{game}: {len(rows)} players, {counted(each, 'game')} for each pair"


def _forfeits(rows: Sequence[Standing]) -> list[str]:
    return [
        f"{row.name} forfeited {counted(len(row.forfeits), 'game')}. {row.forfeits[0]}" for row in rows if row.forfeits
    ]


def _share(name: str, other: str, result: np.ndarray) -> str:
    wins, draws, losses = result
    if not result.any():
        return _cell("")
    share = (wins + draws / 2) / result.sum()
    colour = f"background:rgba({_BLUE if share > 0.5 else _AMBER},{abs(share - 0.5):.2f})"
    title = f"{name} against {other}: {wins} won, {draws} drawn, {losses} lost"
    return _cell(f"{100 * share:.0f}", "center", style=colour, title=title)


def _cell(text: str, align: str = "right", tag: str = "td", *, style: str = "", title: str = "") -> str:
    tooltip = f' title="{escape(title)}"' if title else ""
    return f'<{tag} style="{_CELL}{align};{style}"{tooltip}>{literal(text)}</{tag}>'
