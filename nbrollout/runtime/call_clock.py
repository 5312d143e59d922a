"""Times the user's calls, from which the dashboard works out the throughput and where the time goes."""

import threading
from collections.abc import Callable, Collection
from time import monotonic

from nbrollout.core.status import Timing, Work
from nbrollout.platform import cells


class CallClock:
    """Adds up the time inside the calls that take steps, and between them. Any thread may `read` it.

    What the workers do before the first such call, and in a call that is set apart, is left out of the rates.
    """

    def __init__(self, timed_calls: Collection[str], work: Callable[[], tuple[Work, ...]]) -> None:
        """`work` returns what each worker has done so far."""
        self._timed_calls = timed_calls
        self._work = work
        # The total and the start of the present call are one value, so that any thread sees a matching pair.
        self._in_calls: tuple[float, float | None] = 0.0, None
        self._awaited_seconds = 0.0
        self._between_seconds = 0.0
        self._last_end: tuple[int, float, float] | None = None
        """The thread that made the last timed call, and when that ended by the wall clock and by the cells' clock."""
        self._apart: tuple[Work, ...] = ()
        """The work of each worker that is left out of the rates."""
        self._timed_work: tuple[Work, ...] | None = None
        """During a call that is set apart, the work that counted when it began."""

    def begin(self, name: str, now: float) -> None:
        if name not in self._timed_calls:
            return
        if self._last_end is None:
            self._apart = self._work()
        else:
            thread, wall_time, cell_time = self._last_end
            # A learner in a background thread goes on between cells, where the cells' clock stands still.
            is_background = thread != threading.main_thread().ident and thread == threading.get_ident()
            self._between_seconds += now - wall_time if is_background else cells.clock.seconds() - cell_time
        self._in_calls = self._in_calls[0], now

    def add_awaited(self, seconds: float) -> None:
        """Adds time that the present call has spent only waiting for a reply."""
        if self._in_calls[1] is not None:
            self._awaited_seconds += seconds

    def set_call_apart(self) -> None:
        """Keeps the present call out of the rates, because its steps are slower than the usual ones."""
        self._in_calls = self._in_calls[0], None
        self._timed_work = _differences(self._work(), self._apart)

    def end(self) -> None:
        seconds, began = self._in_calls
        if self._timed_work is not None:
            self._apart = _differences(self._work(), self._timed_work)
            self._timed_work = None
        elif began is None:
            return
        now = monotonic()
        if began is not None:
            seconds = seconds + now - began
        self._in_calls = seconds, None
        self._last_end = threading.get_ident(), now, cells.clock.seconds()

    def read(self, work: tuple[Work, ...]) -> Timing:
        """Returns the timing that goes with `work`, which is what the workers have done by now."""
        seconds, began = self._in_calls
        timed_work = self._timed_work
        return Timing(
            call_seconds=seconds if began is None else seconds + monotonic() - began,
            awaited_seconds=self._awaited_seconds,
            between_seconds=self._between_seconds,
            apart=self._apart if timed_work is None else _differences(work, timed_work),
            is_apart=timed_work is not None,
        )


def _differences(totals: tuple[Work, ...], parts: tuple[Work, ...]) -> tuple[Work, ...]:
    return tuple(total.without(part) for total, part in zip(totals, parts))
