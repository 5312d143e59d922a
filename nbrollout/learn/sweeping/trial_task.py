"""What a sweep's worker runs: one call of `train`, whose curve it reports as that grows."""

import contextlib
import copy
import json
import os
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbrollout.core.task import Isolation
from nbrollout.learn.run.history import History
from nbrollout.learn.run.host import Host, this_thread
from nbrollout.worker import executor_tasks

_SECONDS_PER_REPORT = 0.5
_POINTS = 100
_COLUMNS = ("mean_return", "eval_return", "held_out_loss", "loss")
"""A sweep compares the first of these that its runs have. Those of `clone` have no `mean_return`."""


class NoHistory(NamedTuple):
    """Stands for what `train` returned in place of a history, which may be too large or impossible to send."""

    text: str


class CurveSoFar(NamedTuple):
    """The thinned curve of a run that is under way."""

    unit: str
    column: str
    x: list[float]
    y: list[float]

    @classmethod
    def read(cls, news: bytes) -> "CurveSoFar":
        return cls(*json.loads(news))


def column_of(history: History) -> str:
    return next((name for name in _COLUMNS if name in history.columns), _COLUMNS[0])


def run_trial(train: Callable[..., Any], seed: int, settings: dict[str, Any], cpus: int) -> History | NoHistory:
    """`cpus` is this run's share of the machine."""
    if executor_tasks.running_in.get().isolation is Isolation.OWN_PROCESS:
        # Otherwise each run's pool would start a worker for every CPU, and draw its own progress bar.
        os.environ.update(CPU_LIMIT=str(cpus), NBROLLOUT_PROGRESS="0")
        # Keras draws its starting weights from these, so a run doesn't depend on what its worker did before.
        random.seed(seed)
        np.random.seed(seed % 2**32)
    usual = this_thread.host
    this_thread.host = _SweepHost()
    try:
        history = train(seed=seed, **settings)
    finally:
        this_thread.host = usual
    if not isinstance(history, History):
        return NoHistory(f"{history!r:.80}")
    light = copy.copy(history)
    light._state = None  # That may hold a replay buffer of gigabytes, and the notebook keeps every run's history.
    return light


class _SweepHost(Host):
    """Reports a run's curve to the sweep, in place of drawing it."""

    shows_progress = False

    def __init__(self) -> None:
        self._history = History("train", "steps")
        self._next_report_at = 0.0

    def new_history(self, name: str, unit: str) -> History:
        self._history = History(name, unit)
        return self._history

    def rest(self, pausing: contextlib.AbstractContextManager[None]) -> None:
        history = self._history
        if time.monotonic() < self._next_report_at or not history:
            return
        column = column_of(history)
        rows = [history[at] for at in np.unique(np.linspace(0, len(history) - 1, _POINTS).astype(int))]
        x = [row[history.unit] for row in rows]
        y = [row.get(column, np.nan) for row in rows]
        executor_tasks.tell(json.dumps(CurveSoFar(history.unit, column, x, y)).encode())
        self._next_report_at = time.monotonic() + _SECONDS_PER_REPORT
