"""`JobHost`: what a `Run` does differently in a background job."""

import contextlib
from collections.abc import Callable, Iterator

from nbrollout.learn.background.controls import Controls
from nbrollout.learn.run.history import History
from nbrollout.learn.run.host import Host
from nbrollout.platform.ipython import kernel_shell
from nbrollout.policy.turns import Turns


class JobHost(Host):
    """It lets other threads have the policy between updates, and gives the job the history of its present run."""

    def __init__(self, name: str, controls: Controls, turns: Turns, show_curve: Callable[[str], None]) -> None:
        self.history = History(name, "steps")
        """The first run takes this over, so that a history which a cell got at the start is the one that grows."""
        self._controls = controls
        self._turns = turns
        self._show_curve = show_curve
        self._depth = 0
        self._is_history_taken = False

    def new_history(self, name: str, unit: str) -> History:
        self._turns.has_run = True
        if self._depth:  # A run that a callback makes is not the job's own.
            return History(name, unit)
        if self._is_history_taken:
            self.history = History(name, unit)
        self._is_history_taken = True
        self.history.name = name
        self.history.unit = unit
        return self.history

    def curve_target(self, history: History) -> Callable[[str], None] | None:
        return self._show_curve if history is self.history and kernel_shell() is not None else None

    def seconds(self) -> float:
        return self._controls.seconds()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._depth += 1
        try:
            with self._turns.holding():
                yield
        finally:
            self._depth -= 1
            self._turns.has_run = self._depth > 0

    def whole(self) -> contextlib.AbstractContextManager[None]:
        return self._turns.whole()

    @contextlib.contextmanager
    def calling_back(self) -> Iterator[None]:
        with self._turns.whole(), self._controls.in_callback():
            yield

    def rest(self, pausing: contextlib.AbstractContextManager[None]) -> None:
        with self._turns.whole():
            self._controls.rest(pausing)
