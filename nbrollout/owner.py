"""What the pool, the vector envs and the executor have in common: workers that show themselves and end with them."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from nbrollout import notebook_cleanup
from nbrollout.display.observer import DisplayObserver
from nbrollout.platform import interrupts
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.status import WorkerStatus


class WorkerOwner:
    """Nothing that the supervisor holds may refer back to this object, or dropping it would not end the workers."""

    _nbrollout_stays = True
    _supervisor: Supervisor

    def _start(self, supervisor: Supervisor, *, progress: bool = True, when_dropped: Any = None) -> None:
        self._supervisor = supervisor
        self._watch = supervisor.observer = DisplayObserver(supervisor.monitor.report, progress=progress)
        close = when_dropped or functools.partial(supervisor.close, grace=supervisor.bounded_grace)
        weakref.finalize(self, _finalise, close)
        notebook_cleanup.follow(self, supervisor)
        supervisor.start()

    @property
    def workers(self) -> tuple[WorkerStatus, ...]:
        """A snapshot of each worker. Any thread may read it, also during a call."""
        return self._supervisor.monitor.workers()

    @property
    def backend(self) -> str:
        """The backend that runs, never "auto"."""
        return self._supervisor.backend

    @property
    def dashboard(self) -> Any:
        """The live widget."""
        return self._watch.widget

    def history(self) -> list[dict[str, Any]]:
        """The dashboard's samples: a row per worker and moment, ready for `pandas.DataFrame`."""
        return self._supervisor.monitor.history()

    def _ipython_display_(self, **_: Any) -> None:
        self._watch.display()


def _finalise(close: Callable[[], None]) -> None:
    if threading.current_thread().name.startswith("nbrollout"):
        # Garbage collection can run in one of the threads that closing waits for.
        with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter exits.
            return threading.Thread(target=close, name="nbrollout_close", daemon=False).start()
    try:
        close()
    except KeyboardInterrupt:
        interrupts.repeat_soon()
