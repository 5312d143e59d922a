"""`VectorCore`: the part that Gymnasium's and Stable-Baselines3's vector envs have in common."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, Unpack

import numpy as np

from nbrollout.envs.factories import PackedEnvs
from nbrollout.envs.group import EnvDescription
from nbrollout.envs.tasks import AttrOperation, DescribeEnvs, Encoded, EnvAttr
from nbrollout.errors import TransferError, WorkerError
from nbrollout.lifetime.owner import supervise_envs
from nbrollout.runtime import backends
from nbrollout.runtime.worker_set import WorkerLimits
from nbrollout.vector import call_effects, errors
from nbrollout.vector.client import ReplyTimeout, StepClient
from nbrollout.vector.stepper import VectorStepper
from nbrollout.vector.sync import VectorSync

T = TypeVar("T")
_CLOSING_SECONDS = 60.0  # An env may still have a video to write.


class VectorCore:
    """Owns a vector env's supervisor, runs each call of the user's, and reaches the envs' attributes.

    `deferred` names the packages that workers import lazily, as `lazy_import.defer` takes them, with parents first.
    The keyword arguments are those of `supervise_envs`.
    """

    def __init__(
        self,
        env_fns: Sequence[Any],
        deferred: Mapping[str, frozenset[str]],
        *,
        backend: str,
        num_workers: int | None,
        most_workers: int | None = None,
        **limits: Unpack[WorkerLimits],
    ) -> None:
        backends.resolve(backend, needs_tensorflow=False)  # A wrong name should fail before the pickling.
        envs = PackedEnvs(env_fns, len(env_fns))
        self.supervisor, self._sync = supervise_envs(
            envs,
            partial(VectorSync, envs, deferred),
            backend=backend,
            num_workers=num_workers,
            most_workers=most_workers,
            **limits,
        )
        self._advice = envs.advice
        self._client = StepClient(self.supervisor)
        self._title_from = envs.title_from
        self._getters: set[str] = set()
        """Methods such as `action_masks`, which gave arrays and changed nothing. They may be called at every step."""
        self.stepper = VectorStepper(self.supervisor, self._client, self._sync)
        self._owner_pid = os.getpid()
        self._calling_thread = 0

    def call(self, name: str, method: Callable[..., T], *args: object) -> T:
        """Runs `method(*args)` as one call of the user's. Whatever uses the workers must run inside this."""
        self._calling_thread = threading.get_ident()
        try:
            result: Any = self.supervisor.call(name, partial(_returning_timeout, method, args))
        except WorkerError as error:
            self._advice.add_to(error)
            raise errors.with_original_type(error) from error.__cause__
        except TransferError as error:
            self._advice.add_to(error, is_sending_envs=name == "start")
            raise
        except (ValueError, AttributeError):
            if self.supervisor.closed:  # Another thread has closed the pipes and buffers that this call was using.
                raise RuntimeError("The workers were closed during this call.") from None
            raise
        if result is ReplyTimeout:
            raise ReplyTimeout
        return result

    def describe(self) -> list[EnvDescription]:
        replies = self._client.run(dict.fromkeys(range(self.supervisor.size), DescribeEnvs()))
        envs = [env for reply in replies for env in reply]
        self.supervisor.monitor.title = self._title_from([env.name for env in envs])
        return envs

    def access(self, operation: AttrOperation, name: str, arguments: Sequence[tuple[int, Encoded]]) -> list[Any]:
        """Runs `EnvAttr` on the envs in `arguments`, and returns their results in that order."""
        self.begin_access(operation, name, arguments)
        return self.finish_access(None)

    def begin_access(self, operation: AttrOperation, name: str, arguments: Sequence[tuple[int, Encoded]]) -> None:
        shares = self._sync.shares
        self._reply_order = [next(n for n, share in enumerate(shares) if index in share) for index, _ in arguments]
        self._attr_tasks = {
            worker: EnvAttr(operation, name, [pair for pair in arguments if pair[0] in shares[worker]])
            for worker in sorted(set(self._reply_order))
        }
        is_call = operation in (AttrOperation.CALL, AttrOperation.CALL_OR_GET)
        self._is_watched = is_call and name not in call_effects.UNWATCHED and name not in self._getters
        if self._is_watched:
            self._client.send({worker: call_effects.WatchedCall(task) for worker, task in self._attr_tasks.items()})
        else:
            self._client.send(self._attr_tasks)

    def finish_access(self, seconds: float | None) -> list[Any]:
        replies = dict(zip(self._attr_tasks, self._client.receive(seconds)))
        if self._is_watched:
            replies = self._without_effects(replies)
        for worker, task in self._attr_tasks.items():
            if task.operation in (AttrOperation.SET_THROUGH, AttrOperation.SET_OUTERMOST):
                self._sync.remember(worker, task)
        results = {worker: iter(reply) for worker, reply in replies.items()}
        return [next(results[worker]) for worker in self._reply_order]

    def _without_effects(self, replies: dict[int, Any]) -> dict[int, list[Any]]:
        """Remembers what a `WatchedCall` has changed, and returns its results."""
        for worker, (_, changed) in replies.items():
            self._sync.remember_fields(worker, changed)
        if all(isinstance(results[0], np.ndarray | list) and not changed for results, changed in replies.values()):
            self._getters.update(task.name for task in self._attr_tasks.values())
        return {worker: results for worker, (results, _) in replies.items()}

    def refresh_stats(self) -> None:
        """Ends the step sessions if no call is running, because a worker reports its counters when a request ends."""
        if self._calling_thread == threading.get_ident() and self._is_open and self.supervisor.monitor.progress is None:
            self._client.end_sessions_if_idle()

    def close(self, seconds: float | None, *, is_pending: bool) -> None:
        """Gives a pending call `seconds` to end, and then gives the envs as long again to close."""
        grace = _CLOSING_SECONDS if seconds is None else seconds
        try:
            if grace and self._is_open:
                self._client.end_sessions(seconds if is_pending else min(grace, 1.0))
        finally:
            self.supervisor.close(grace=grace)
            self.stepper.close()

    @property
    def _is_open(self) -> bool:
        return not self.supervisor.closed and self._owner_pid == os.getpid()


def _returning_timeout(method: Callable[..., object], args: Sequence[object]) -> object:
    """Returns `ReplyTimeout` instead of raising it, or the supervisor would cancel the work and kill a slow worker."""
    try:
        return method(*args)
    except ReplyTimeout:
        return ReplyTimeout
