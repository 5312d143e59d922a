"""`History`: the record of a training run, which a learner returns."""

import copy
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import numpy as np

from nbrollout.data.batch import Batch
from nbrollout.data.dataframes import dataframe
from nbrollout.display.learning_curve import curve_html
from nbrollout.display.text import precise
from nbrollout.learn.run.checkpoints import RunState
from nbrollout.platform import cells
from nbrollout.policy.keeping.frozen import FrozenPolicy


class Ending(StrEnum):
    """Why a run ended, or that it hasn't yet."""

    RUNNING = "running"
    FINISHED = "finished"
    OUT_OF_TIME = "out of time"
    CALLBACK = "stopped by the callback"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


class History(Sequence[dict[str, float]]):
    """The record of a training run, with a row per update or generation. A notebook shows it as the learning curve.

    `history[-1]` is a row, as a dict. `history["mean_return"]` is a column, as an array.

    Attributes:
        name: The learner's name.
        unit: The name of the column that counts progress: "steps", "generations" or "epochs".
        ending: "running", "finished", "out of time", "stopped by the callback", "interrupted" or "failed".
        best: With `eval_every=`, the policy that had the highest `eval_return`, as a `FrozenPolicy`; the latest of
            equals. Without `eval_env=`, once the envs have been changed, it is the one that did best on them
            among those evaluated since. Without `eval_every=` it is None.
        batch: In a callback, the `Batch` that was just collected and learnt from. At other times it is None, and so it
            is for the searches and `clone`, which collect none.
    """

    _drawn_in: str | None = None
    """The run of the cell that shows this history's live curve."""

    def __init__(self, name: str, unit: str) -> None:
        self.name = name
        self.unit = unit
        self.ending = Ending.RUNNING
        self.best: FrozenPolicy | None = None
        self.batch: Batch | None = None
        self._rows: list[dict[str, Any]] = []
        self._state: RunState | None = None
        """What `resume=` needs. It is set when the run ends."""

    @property
    def columns(self) -> list[str]:
        """The names of all columns."""
        # Each row's names are copied first, because a background job may be adding one.
        return list(dict.fromkeys([self.unit, "seconds", *(name for row in self._rows for name in list(row))]))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, at: Any) -> Any:
        if not isinstance(at, str):
            if not self._rows and not isinstance(at, slice):
                raise IndexError(f"This history has no row yet, because no update of {self.name} has ended.")
            return self._rows[at]
        if self._rows and at not in self.columns:
            raise KeyError(f"There is no column {at!r}, only {', '.join(self.columns)}.")
        return np.array([row.get(at, np.nan) for row in self._rows])

    def to_dataframe(self) -> Any:
        """Makes a table of the rows.

        Returns:
            A pandas DataFrame.

        Raises:
            ImportError: pandas is missing.
        """
        now = self._as_it_is_now()
        return dataframe({name: now[name] for name in now.columns})

    def plot(self, *columns: str) -> "Picture":
        """Draws columns against the steps or generations.

        Args:
            *columns: Their names. By default, the returns are drawn; or the losses, if there are no returns.

        Returns:
            A chart that a notebook shows.

        Raises:
            KeyError: There is no such column.
        """
        now = self._as_it_is_now()
        series, y_label = now._curve()
        if columns:
            series = {name: now[name] for name in columns}
            y_label = ", ".join(columns)
        return Picture(curve_html(now._summary(), now[now.unit], series, x_label=now.unit, y_label=y_label))

    def _as_it_is_now(self) -> "History":
        """A copy whose columns are all of one length, even if a background job adds a row between two of them."""
        now = copy.copy(self)
        now._rows = [row.copy() for row in list(self._rows)]
        return now

    def _curve(self) -> tuple[dict[str, Any], str]:
        """The learning curve's lines by name, and the label of their axis."""
        returns = [name for name in self.columns if name.endswith("_return")]
        losses = [name for name in self.columns if name.endswith("loss")]
        if losses and not returns:
            return {name: self[name] for name in losses}, "loss"
        return {name.removesuffix("_return"): self[name] for name in returns}, "return per episode"

    def _summary(self) -> str:
        last = self._rows[-1] if self._rows else {}
        mean = last.get("mean_return", np.nan)
        outcome = f", mean return {precise(mean)}" if np.isfinite(mean) else ""
        return f"{self.name}, {self.ending}: {last.get(self.unit, 0):,} {self.unit}{outcome}"

    def __repr__(self) -> str:
        return f"<History of {self._summary()}>"

    def _repr_html_(self) -> str | None:
        return None if cells.is_running(self._drawn_in) else self.plot()._repr_html_()


def make_plain(row: dict[str, Any]) -> None:
    """Turns what a callback has put in a row into Python's own numbers, which every chart, log and file takes."""
    for name, value in list(row.items()):
        if type(value) not in (int, float, str):
            try:
                row[name] = str(value) if isinstance(value, str) else float(np.asarray(value, float).item())
            except (TypeError, ValueError):
                del row[name]
                raise TypeError(f"The column {name!r} must hold one number or a string, not {value!r:.80}.") from None


class Picture:
    """A chart that a notebook shows as HTML."""

    def __init__(self, html: str, text: str = "<A chart: show it in a notebook>") -> None:
        self._html = html
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str | None:
        return self._html
