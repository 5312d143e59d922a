"""`Sweep`: what a sweep has found, as numbers and as `compare`'s picture."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nbrollout.data.dataframes import dataframe
from nbrollout.display.charts import PALETTE, Series
from nbrollout.display.text import precise
from nbrollout.learn.run.comparison import compared, comparison_html
from nbrollout.learn.run.history import History, Picture
from nbrollout.learn.sweeping.grid import Trial
from nbrollout.learn.sweeping.trial_task import CurveSoFar, column_of
from nbrollout.platform import cells


class _Drawing(NamedTuple):
    """What `comparison_html` takes."""

    lines: list[Series]
    rows: list[tuple[str, str]]
    unit: str
    column: str


class Sweep(Picture):
    """The runs of a sweep. A notebook shows each label's mean and interval, and printing it gives where they end.

    Attributes:
        histories: For each label, such as "learning_rate=0.001", the histories of its finished runs, by their seeds'
            order. A label with no finished run is left out.
        errors: For each run that failed, by its label and seed, the exception.
    """

    _drawn_in: str | None = None
    """The run of the cell that shows this sweep's live chart."""

    def __init__(self, trials: Sequence[Trial], outcomes: Mapping[Trial, History | BaseException]) -> None:
        self._trials = trials
        self._outcomes = dict(outcomes)
        groups: dict[str, list[History]] = {trial.label: [] for trial in trials}
        self.errors: dict[tuple[str, int], BaseException] = {}
        for trial in trials:
            outcome = outcomes.get(trial)
            if isinstance(outcome, History):
                groups[trial.label].append(outcome)
            elif outcome is not None:
                self.errors[trial.label, trial.seed] = outcome
        self._labels = list(groups)
        self.histories = {label: histories for label, histories in groups.items() if histories}

    @property
    def best(self) -> dict[str, Any]:
        """The settings whose runs end with the highest `mean_return`, on average; or, for `clone`, the lowest loss.

        Settings under which a run has failed come last, since the mean of their other runs flatters them.
        """
        column = self._column()
        sign = -1 if column.endswith("loss") else 1
        failed = {label for label, _ in self.errors}
        ranks = {}
        for label, histories in self.histories.items():
            mean = np.mean([_last_value(history, column) for history in histories])
            if not math.isnan(mean):
                ranks[label] = (label not in failed, sign * mean)
        if not ranks:
            raise ValueError(f"No settings have a value of {column!r} in all of their runs, so none are best.")
        label = max(ranks, key=ranks.__getitem__)
        return next(dict(trial.settings) for trial in self._trials if trial.label == label)

    def to_dataframe(self) -> Any:
        """Makes a table with a row for each run that has ended.

        Returns:
            A pandas DataFrame of the `label`, the settings, the `seed`, each column's last value, the `ending` and
            the `error`.

        Raises:
            ImportError: pandas is missing.
        """
        order = {label: at for at, label in enumerate(self._labels)}
        rows = []
        for trial in sorted(self._outcomes, key=lambda trial: (order[trial.label], trial.seed)):
            outcome = self._outcomes[trial]
            row = {"label": trial.label, **trial.settings, "seed": trial.seed}
            if isinstance(outcome, History):
                row |= {name: _last_value(outcome, name) for name in outcome.columns if name not in row}
                rows.append(row | {"ending": str(outcome.ending), "error": None})
            else:
                rows.append(row | {"ending": "failed", "error": summary_of(outcome)})
        last = ["ending", "error"]
        names = [*dict.fromkeys(name for row in rows for name in row if name not in last), *last]
        return dataframe({name: [row.get(name, math.nan) for row in rows] for name in names})

    def _column(self) -> str:
        return next((column_of(each[0]) for each in self.histories.values()), "mean_return")

    def _color(self, label: str) -> str:
        """A label keeps its colour while others come in."""
        return PALETTE[self._labels.index(label) % len(PALETTE)]

    @cached_property
    def _finished(self) -> _Drawing:
        column = self._column()
        unit = next((each[0].unit for each in self.histories.values()), "steps")
        lines = []
        rows = []
        for label, histories in self.histories.items():
            try:
                (line,), (row,), own_unit = compared({label: histories}, column)
            except ValueError as error:
                rows.append((label, f"not drawn: {error}"))
                continue
            rows.append(row)
            if own_unit == unit:
                lines.append(dataclasses.replace(line, color=self._color(label)))
        for (label, seed), failure in self.errors.items():
            rows.append((f"{label}, seed {seed}", f"failed: {summary_of(failure)}"))
        return _Drawing(lines, rows, unit, column)

    def _picture(self, running: Mapping[Trial, CurveSoFar | None]) -> str:
        """Runs that are under way are dashed lines of their own, and count toward no mean yet."""
        lines = list(self._finished.lines)
        rows = list(self._finished.rows)
        unit = self._finished.unit
        column = self._finished.column
        for trial, curve in running.items():
            if curve is None:
                rows.append((str(trial), "starting"))
                continue
            value = f"{precise(curve.y[-1])} " if math.isfinite(curve.y[-1]) else ""
            rows.append((str(trial), f"running: {value}after {curve.x[-1]:,} {curve.unit}"))
            if not lines:
                unit = curve.unit
                column = curve.column
            if (curve.unit, curve.column) == (unit, column):
                lines.append(Series(str(trial), curve.x, curve.y, color=self._color(trial.label), dashed=True))
        return comparison_html(lines, rows, unit, column)

    def __repr__(self) -> str:
        return "\n".join(map(": ".join, self._finished.rows)) or "<A sweep with no finished run>"

    def _repr_html_(self) -> str | None:
        return None if cells.is_running(self._drawn_in) else self._picture({})


def summary_of(error: BaseException) -> str:
    """The error's kind and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}".removesuffix(": ")


def _last_value(history: History, column: str) -> Any:
    """A column such as `eval_return` has a value only in some rows."""
    values = (row.get(column, math.nan) for row in reversed(history))
    return next((each for each in values if isinstance(each, str) or not math.isnan(each)), math.nan)
