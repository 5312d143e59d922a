"""What pools, vector envs and executors share: starting workers, showing them, and ending them."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from nbrollout.core.status import ENV_TERMS, WorkerStatus
from nbrollout.display.observer import DisplayObserver
from nbrollout.lifetime import notebook_cleanup
from nbrollout.platform import interrupts
from nbrollout.runtime import backends
from nbrollout.runtime.supervisor import StateSync, Supervisor
from nbrollout.runtime.worker_set import WorkerLimits

if TYPE_CHECKING:  # An executor has no need of Gymnasium.
    from nbrollout.envs.factories import PackedEnvs

Sync = TypeVar("Sync", bound=StateSync)


def supervise_envs(
    envs: "PackedEnvs",
    make_sync: Callable[[list[range]], Sync],
    *,
    backend: str,
    num_workers: int | None,
    most_workers: int | None = None,
    needs_tensorflow: bool = False,
    **limits: Unpack[WorkerLimits],
) -> tuple[Supervisor, Sync]:
    """Chooses a backend and a number of workers for `envs`, and makes their supervisor, which is not yet started.

    `make_sync` gets the indices of each worker's envs, and returns the object that says which tasks a new or replaced
    worker needs. `needs_tensorflow` is for what the workers will run beside the envs.
    """
    needs_tensorflow |= envs.needs_tensorflow
    backend = backends.resolve(backend, needs_tensorflow=needs_tensorflow)
    most = min(envs.count, most_workers or envs.count)
    count = backends.count_workers(num_workers, backend=backend, most=most, needs_tensorflow=needs_tensorflow)
    shares = envs.shares(count)
    sync = make_sync(shares)
    return Supervisor(list(map(len, shares)), sync, backend=backend, title=envs.title, terms=ENV_TERMS, **limits), sync


class WorkerOwner:
    """An object whose workers end when it is closed or dropped, and that shows them on a dashboard.

    Nothing that the supervisor holds may refer back to this object, or dropping it would not end the workers.
    """

    _nbrollout_stays = True  # The pickler refuses to send such an object to a worker.
    _supervisor: Supervisor

    @contextlib.contextmanager
    def _starting(self, supervisor: Supervisor, *, when_dropped: Callable[[], None] | None = None) -> Iterator[None]:
        """Starts the workers. If that or the block fails they end at once, even if a traceback keeps this alive."""
        self._supervisor = supervisor
        self._observer = DisplayObserver(supervisor.monitor.report, progress=False)
        supervisor.observer = self._observer
        close = when_dropped or functools.partial(supervisor.close, grace=supervisor.bounded_grace)
        weakref.finalize(self, finalise, close)
        interrupts.repeat_when_dropped()
        try:
            notebook_cleanup.follow(self, supervisor)
            supervisor.start()
            yield
        except BaseException:
            supervisor.close(grace=0.2)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()  # type: ignore[attr-defined]

    @property
    def workers(self) -> tuple[WorkerStatus, ...]:
        """A snapshot of each worker, with fields such as `pid`, `state`, `steps_per_second` and `memory_bytes`.

        Any thread may read it, also during a call.
        """
        return self._supervisor.monitor.workers()

    @property
    def backend(self) -> str:
        """The backend that is in use, such as "spawn". It is never "auto"."""
        return self._supervisor.backend

    @property
    def dashboard(self) -> Any:
        """The live widget that shows the workers. It also appears when this object is a cell's last line."""
        return self._observer.widget

    def history(self) -> list[dict[str, Any]]:
        """The samples behind the dashboard's charts.

        Returns:
            A dict for each worker and moment, ready for `pandas.DataFrame`.
        """
        return self._supervisor.monitor.history()

    def _ipython_display_(self, **_: Any) -> None:
        self._observer.display()


def finalise(close: Callable[[], None]) -> None:
    """Ends the workers of an object that was dropped."""
    if threading.current_thread().name.startswith("nbrollout"):
        # Garbage collection can run in one of the threads that closing waits for.
        with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter exits.
            return threading.Thread(target=close, name="nbrollout_close", daemon=False).start()
    try:
        close()
    except KeyboardInterrupt:
        interrupts.repeat_soon()
