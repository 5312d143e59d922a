"""The record of a training run, which a learner returns in the notebook."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import numpy as np

from nbrollout.data.dataframes import dataframe
from nbrollout.display.learning_curve import curve_html
from nbrollout.learn.checkpoints import RunState
from nbrollout.platform import cells
from nbrollout.policy.frozen import FrozenPolicy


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
        unit: The name of the column that counts progress: "steps" or "generations".
        ending: "running", "finished", "out of time", "stopped by the callback", "interrupted" or "failed".
        best: With `eval_every=`, the policy that had the highest `eval_return`, as a `FrozenPolicy`. Otherwise None.
    """

    _drawn_in: str | None = None
    """The run of the cell that shows this history's live curve."""

    def __init__(self, name: str, unit: str) -> None:
        self.name, self.unit = name, unit
        self.ending = Ending.RUNNING
        self.best: FrozenPolicy | None = None
        self._rows: list[dict[str, float]] = []
        self._state: RunState | None = None
        """What `resume=` needs. It is set when the run ends."""

    @property
    def columns(self) -> list[str]:
        """The names of all columns."""
        return list(dict.fromkeys([self.unit, "seconds", *(name for row in self._rows for name in row)]))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, at: Any) -> Any:
        if not isinstance(at, str):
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
        return dataframe({name: self[name] for name in self.columns})

    def plot(self, *columns: str) -> "Picture":
        """Draws columns against the steps or generations.

        Args:
            *columns: Their names. By default, the returns are drawn.

        Returns:
            A chart that a notebook shows.

        Raises:
            KeyError: There is no such column.
        """
        series = {name: self[name] for name in columns} or self._returns()
        y_label = ", ".join(columns) or "return per episode"
        return Picture(curve_html(self._summary(), self[self.unit], series, x_label=self.unit, y_label=y_label))

    def _returns(self) -> dict[str, Any]:
        names = [name for name in self.columns if name.endswith("_return")]
        return {name.removesuffix("_return"): [row.get(name, np.nan) for row in self._rows] for name in names}

    def _summary(self) -> str:
        last = self._rows[-1] if self._rows else {}
        mean = last.get("mean_return", np.nan)
        outcome = f", mean return {mean:.4g}" if np.isfinite(mean) else ""
        return f"{self.name}, {self.ending}: {last.get(self.unit, 0):,} {self.unit}{outcome}"

    def __repr__(self) -> str:
        return f"<History of {self._summary()}>"

    def _repr_html_(self) -> str | None:
        return None if cells.is_running(self._drawn_in) else self.plot()._repr_html_()


class Picture:
    """A chart that a notebook shows as HTML."""

    def __init__(self, html: str, text: str = "<A chart: show it in a notebook>") -> None:
        self._html, self._text = html, text

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html
