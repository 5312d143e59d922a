"""Keeps track of which notebook cell is running, and of how long cells have run.

Outside IPython, the whole program counts as one cell that never ends.
"""

import contextlib
import contextvars
import uuid
from collections.abc import Iterator
from time import monotonic

from nbrollout.platform import ipython


class CellClock:
    """A clock that advances only while a cell runs, so that it leaves out the time that the user reads and types."""

    def __init__(self) -> None:
        self.run_id: str | None = uuid.uuid4().hex
        """An id that is different for each run of a cell. It is None between cells."""
        self.context = contextvars.copy_context()
        """The context variables of the latest cell."""
        self._depth = 0
        # This is the clock's reading, and the moment since which it has advanced, or None if it is stopped. They are
        # one tuple so that another thread never sees a new reading with an old moment.
        self._state: tuple[float, float | None] = (0.0, monotonic())

    def follow_cells(self) -> None:
        """Has IPython start and stop this clock from now on. Until that is called, the clock always runs."""
        shell = ipython.shell()
        if shell is not None and self.cell_began not in shell.events.callbacks["pre_run_cell"]:
            self.context = contextvars.copy_context()
            shell.events.register("pre_run_cell", self.cell_began)
            shell.events.register("post_run_cell", self.cell_ended)

    def seconds(self) -> float:
        reading, since = self._state
        return reading if since is None else reading + monotonic() - since

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out the time of the block, which is for nbrollout's own work in the middle of a cell."""
        was_running = self._state[1] is not None
        try:
            self._state = (self.seconds(), None)
            yield
        finally:
            self._state = (self.seconds(), monotonic() if was_running else None)

    def cell_began(self, *_: object) -> None:
        # A magic such as %%capture runs its body as a cell inside the cell.
        if not self._depth:
            self.run_id = uuid.uuid4().hex
            self._state = (self.seconds(), monotonic())
            self.context = contextvars.copy_context()
        self._depth += 1

    def cell_ended(self, *_: object) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth:
            self.run_id = None
            self._state = (self.seconds(), None)


clock = CellClock()


def is_running(run_id: str | None) -> bool:
    """Returns whether `run_id` is that of the cell which is running now."""
    return run_id is not None and run_id == clock.run_id
