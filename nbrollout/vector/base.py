"""What the two vector envs have in common."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.async_vector_env import AsyncState

from nbrollout.owner import WorkerOwner
from nbrollout.status import WorkerStatus
from nbrollout.vector.core import VectorCore
from nbrollout.vector.tasks import EnvDescription


class VectorEnvBase(WorkerOwner):
    closed: bool
    _state = AsyncState.DEFAULT

    @property
    def workers(self) -> tuple[WorkerStatus, ...]:
        """A snapshot of each worker. Any thread may read it, also during a call."""
        self._engine.rest()
        return super().workers

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _starting(self, env_fns: Sequence[Any], **settings: Any) -> Iterator[list[EnvDescription]]:
        """Builds the envs. If that or the block fails the workers end at once, whoever keeps the traceback."""
        self._engine = engine = VectorCore(env_fns, **settings)
        try:
            self._start(engine.supervisor, progress=False)  # No call here has a total to count up to.
            yield engine.call("start", engine.describe)
        except BaseException:
            engine.close(0.2, is_pending=False)
            raise

    def _arrange(
        self, observations: gym.Space, actions: gym.Space, mode: AutoresetMode, shared: bool, copies: bool
    ) -> None:
        self._engine.call("start", partial(self._engine.arrange, observations, actions, mode, shared, copies))

    def _refuse_if_closed(self) -> None:
        if self.closed or self._supervisor.closed:
            raise ClosedEnvironmentError(f"Trying to operate on `{type(self).__name__}`, after a call to `close()`.")

    def _refuse_unless_free(self, name: str) -> None:
        self._refuse_if_closed()
        if self._state is not AsyncState.DEFAULT:
            pending = self._state.value
            text = f"Calling `{name}` while waiting for a pending call to `{pending}` to complete."
            raise AlreadyPendingCallError(f"{text} Call `{pending}_wait` first.", pending)
