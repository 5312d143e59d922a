"""The speed ratios as one picture."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Row

_OWN = ("`jit_compile=False`", "the first release", "the target")
"""Rows that have no peer are left out."""


def draw(rows: Sequence[Row], path: Path) -> None:
    shown = [row for row in reversed(rows) if (row.goal or 0) >= 1 and not row.lower_is_better and row.peer not in _OWN]
    figure = Figure((9, 0.48 * len(shown) + 1.2), layout="constrained")
    axes, places = figure.subplots(), range(len(shown))
    colours = ["#0072B2" if row.ratio >= 1 else "#E69F00" for row in shown]
    bars = axes.barh(places, [row.ratio - 1 for row in shown], 0.6, left=1, color=colours)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.bar_label(bars, [f"{row.ratio:.1f}×" for row in shown], padding=5, fontsize=9)
    labels = [textwrap.fill(f"{row.work} / {row.peer}".replace("`", ""), 52) for row in shown]
    axes.set_yticks(places, labels, fontsize=8.5)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5×", "1×", "2×", "5×", "10×", "20×", "50×"])
    axes.set_xlim(0.7 * min(1, *[row.ratio for row in shown]), 1.5 * max(row.ratio for row in shown))
    axes.set_xlabel("times as fast as the peer (log scale)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
