"""The base class of Gymnasium's and Stable-Baselines3's vector envs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from gymnasium.error import ClosedEnvironmentError

from nbrollout.core.status import WorkerStatus
from nbrollout.envs.group import EnvDescription
from nbrollout.envs.tasks import AttrOperation, Encoded
from nbrollout.lifetime.owner import WorkerOwner
from nbrollout.vector.core import VectorCore


class VectorEnvBase(WorkerOwner):
    """Starts a `VectorCore`. Its subclasses translate between that and one library's interface."""

    closed: bool

    @property
    def workers(self) -> tuple[WorkerStatus, ...]:
        """A snapshot of each worker, with fields such as `pid`, `state`, `steps_per_second` and `memory_bytes`.

        Any thread may read it, also during a call.
        """
        self._core.refresh_stats()
        return super().workers

    @contextlib.contextmanager
    def _building(self, core: VectorCore) -> Iterator[list[EnvDescription]]:
        """Builds the envs and describes them. If that or the block fails, the workers and their memory are freed."""
        self._core = core
        self._stepper = core.stepper
        try:
            with self._starting(core.supervisor):
                yield core.call("start", core.describe)
        except BaseException:
            core.stepper.close()
            raise

    def _access(self, operation: AttrOperation, name: str, arguments: Sequence[tuple[int, Encoded]]) -> list[Any]:
        return self._core.call(name, self._core.access, operation, name, arguments)

    def _refuse_if_closed(self) -> None:
        if self.closed or self._supervisor.closed:
            raise ClosedEnvironmentError(f"Trying to operate on `{type(self).__name__}`, after a call to `close()`.")
