"""Draws several settings of a learner side by side, each as its mean and interval over seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbrollout.display import summaries
from nbrollout.display.charts import PICTURE_WIDTH, Series, chart_html
from nbrollout.display.text import precise
from nbrollout.learn.run.history import Ending, History, Picture

_POINTS = 200
_CUT_SHORT = set(Ending) - {Ending.FINISHED}


def compare(runs: Mapping[Any, Sequence[History] | History], column: str = "mean_return") -> Picture:
    """Draws each label's mean over its runs, with a band for that mean's 95% confidence interval (Student's t).

    A label's curve covers only the steps for which all of its runs have a value. Between rows it is interpolated.
    A label is marked if one of its runs ended before its total.

    Args:
        runs: For each label, the histories of its seeds. A single history gets a line with no band.
        column: The column to draw, such as "eval_return".

    Returns:
        A chart that a notebook shows, above a table of where each curve ends. Printing it gives that table.

    Raises:
        TypeError: `runs` is not a dict of histories.
        ValueError: A run has no values in that column, or the runs count progress in different units.

    Example:
        >>> def train(seed, population):
        ...     with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed), seed=seed) as pool:
        ...         return nbr.learn.cem(pool, generations=2, population=population, max_steps=20, progress=False)
        >>> nbr.learn.compare({f"{size} candidates": [train(seed, size) for seed in range(3)] for size in (5, 10)})
        5 candidates: ... ± ... after 2 generations, 3 runs
        10 candidates: ... ± ... after 2 generations, 3 runs
    """
    lines, rows, unit = compared(_checked(runs), column)
    return Picture(comparison_html(lines, rows, unit, column), "\n".join(map(": ".join, rows)))


def compared(groups: Mapping[Any, Sequence[History]], column: str) -> tuple[list[Series], list[tuple[str, str]], str]:
    """Each label's line, each label's row for the table, and the unit of the x axis."""
    units = {history.unit for histories in groups.values() for history in histories}
    if len(units) > 1:
        raise ValueError(f"These runs count {' and '.join(sorted(units))}, so they can't share an axis.")
    (unit,) = units
    lines = []
    rows = []
    for label, histories in groups.items():
        x, mean, half_width = mean_and_interval(label, histories, column)
        cut = [_how_it_was_cut(number, each) for number, each in enumerate(histories) if each.ending in _CUT_SHORT]
        lines.append(Series(f"{label} (cut short)" if cut else str(label), x, mean, band=half_width))
        spread = "" if half_width is None else f" ± {precise(half_width[-1], 3)}"
        count = "1 run" if len(histories) == 1 else f"{len(histories)} runs"
        outcome = f"{precise(mean[-1])}{spread} after {x[-1]:,.0f} {unit}, {count}"
        rows.append((str(label), f"{outcome}; cut short: {', '.join(cut)}" if cut else outcome))
    return lines, rows, unit


def comparison_html(lines: Sequence[Series], rows: Sequence[tuple[str, str]], unit: str, column: str) -> str:
    title = f"{column}: the mean and its 95% interval"
    chart = chart_html(lines, x_label=unit, y_label=column, height=230)
    table = f'<div style="margin-top:10px">{summaries.table(title, rows)}</div>'
    return f'<div style="max-width:{PICTURE_WIDTH}px">{chart}{table}</div>'


def _how_it_was_cut(number: int, history: History) -> str:
    return f"run {number} ({history.ending} at {history[-1][history.unit]:,})"


def mean_and_interval(
    label: object, histories: Sequence[History], column: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The x values, the mean at each, and half the width of its interval, which is None for a single run."""
    curves = []
    for number, history in enumerate(histories):
        y = history[column] if column in history.columns else np.array([])
        has_value = np.isfinite(y)
        if not has_value.any():
            raise ValueError(
                f"Run {number} of {label!r} has no values of {column!r}. Its columns are {history.columns}."
            )
        curves.append((history[history.unit][has_value], y[has_value]))
    start = max(x[0] for x, _ in curves)
    stop = min(x[-1] for x, _ in curves)
    if start > stop:
        raise ValueError(f"One run of {label!r} ended before another had a value of {column!r}, so they have no mean.")
    grid = np.unique(np.concatenate([x[(start <= x) & (x <= stop)] for x, _ in curves]))
    grid = grid if len(grid) <= _POINTS else np.linspace(start, stop, _POINTS)
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    count = len(curves)
    half_width = _t_quantile(count - 1) * values.std(0, ddof=1) / np.sqrt(count) if count > 1 else None
    return grid, values.mean(0), half_width


def _t_quantile(freedom: int) -> float:
    """The t that 95% of |T| lies below. With T = √freedom · tan(a), the density of a is cos(a) ** (freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def _checked(runs: Any) -> dict[Any, list[History]]:
    expected = 'compare takes a dict from labels to histories, such as {"lr 1e-3": [history_0, history_1]}'
    if not (isinstance(runs, Mapping) and runs):
        raise TypeError(f"{expected}; not {runs!r:.80}.")
    groups = {}
    for label, given in runs.items():
        groups[label] = [given] if isinstance(given, History) or not np.iterable(given) else list(given)
        if not (groups[label] and all(isinstance(each, History) for each in groups[label])):
            raise TypeError(f"{expected}; but {label!r} has {given!r:.80}.")
    return groups
