"""`set_attr` and `call_everywhere` in the notebook: every env gets a change, or none keeps it."""

from collections.abc import Sequence
from typing import Any

from nbrollout import serialization
from nbrollout.envs.changes import EnvChange, without_superseded
from nbrollout.envs.tasks import EnvTask
from nbrollout.errors import warn
from nbrollout.pool.sync import ChangeLog, PoolSync, run_on_all
from nbrollout.rollout import tasks
from nbrollout.runtime.supervisor import Supervisor

_CALL_UNDONE = "No env keeps this call. Any that ran it are made again, and begin new episodes."


class EnvChanger:
    """Adds a change to the log that workers follow, and removes it again if any env refuses it."""

    def __init__(self, supervisor: Supervisor, sync: PoolSync) -> None:
        self._supervisor, self._sync = supervisor, sync
        self._count = 0

    def apply(self, name: str, payloads: Sequence[serialization.Payload], *, is_call: bool) -> tuple[Any, ...]:
        """Makes a change and returns each env's result. `payloads` has one entry per env."""
        self._count += 1
        before = self._sync.log.changes
        changes = without_superseded([*before, EnvChange(self._count, name, is_call, tuple(payloads))])
        self._sync.log = ChangeLog(changes, before)
        self._send_to_workers()
        return run_on_all(self._supervisor, tasks.CommitChange())

    def finish_interrupted(self) -> None:
        """Runs before every other call, so that no env takes a step with a change that may yet be refused."""
        log = self._sync.log
        if log.before is not None:
            try:
                self._send_to_workers()
            except Exception as error:
                warn(f"The interrupted change of {log.changes[-1].name} failed, and no env keeps it: {error}")

    def _send_to_workers(self) -> None:
        log = self._sync.log
        assert log.before is not None
        try:
            run_on_all(self._supervisor, EnvTask())
        except BaseException as error:
            is_call = log.changes[-1].is_call
            # An interrupted `set_attr` is finished later. An interrupted call is undone, since it may never return.
            if is_call or isinstance(error, Exception):
                self._sync.log = ChangeLog(log.before)
            if is_call:
                error.add_note(_CALL_UNDONE)
            raise
        self._sync.log = ChangeLog(log.changes)
