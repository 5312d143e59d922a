"""Keeps the log of what `set_attr` and calls have changed, which every copy of a pool's envs must follow."""

from collections.abc import Sequence
from typing import Any

from nbrollout import serialization
from nbrollout.envs.changes import EnvChange, with_fewer_calls, without_overwritten
from nbrollout.envs.tasks import EnvTask
from nbrollout.errors import warn
from nbrollout.pool.sync import ChangeLog, PoolSync, run_on_all
from nbrollout.rollout import tasks
from nbrollout.rollout.change_applier import Comparison
from nbrollout.runtime.supervisor import Supervisor

_CALL_UNDONE = "No env keeps this call. Any that ran it are made again, and begin new episodes."
_SHORT_LOG = 12


class EnvChanger:
    """Adds a change to the log that workers follow, and removes it again if any env refuses it."""

    def __init__(self, supervisor: Supervisor, sync: PoolSync) -> None:
        self._supervisor = supervisor
        self._sync = sync
        self._count = 0
        self._shorten_at = _SHORT_LOG
        self.is_lasting: dict[str, bool] = {}
        """For each method that `call` saw change the envs, whether that is a change for new copies too."""

    def apply(self, name: str, payloads: Sequence[serialization.Payload], *, is_call: bool) -> tuple[Any, ...]:
        """Makes a change and returns each env's result. `payloads` has one entry per env."""
        self._count += 1
        before = self._sync.log.changes
        changes = without_overwritten([*before, EnvChange(self._count, name, is_call, tuple(payloads))])
        self._sync.log = ChangeLog(changes, before)
        self._send_to_workers()
        results = run_on_all(self._supervisor, tasks.CommitChange())
        self._shorten_log()
        return results

    def call(self, name: str, payloads: Sequence[serialization.Payload], *, has_arguments: bool) -> tuple[Any, bool]:
        """Calls a method of `collect`'s envs, and returns their results and whether it was seen to change any.

        A call that changes them is logged, unless it concerns only the episodes under way: that is, unless it fails
        on an env that was never reset, or takes no arguments and leaves such an env as it is.
        """
        task = tasks.CallAndWatch(name, payloads)
        replies = self._supervisor.run(dict.fromkeys(range(self._supervisor.size), task))
        results = tuple(result for own, _ in replies for result in own)
        if not any(has_changed for _, has_changed in replies):
            return results, False
        before = self._sync.log.changes
        change = EnvChange(self._count + 1, name, True, tuple(payloads))
        if name not in self.is_lasting:
            found = self._compare((*before, change), before, new=(change,))
            self.is_lasting[name] = found is Comparison.DIFFERENT or (found is Comparison.SAME and has_arguments)
        if self.is_lasting[name]:
            self._count += 1
            self._sync.watched_call = change.number
            self._sync.log = ChangeLog((*before, change))
            self._shorten_log()
        return results, True

    def _shorten_log(self) -> None:
        """Drops earlier calls if new envs are the same without them, so that a call per update doesn't fill memory."""
        changes = self._sync.log.changes
        if len(changes) < self._shorten_at:
            return
        shorter = with_fewer_calls(changes)
        if len(shorter) < len(changes) and self._compare(changes, shorter) is Comparison.SAME:
            self._sync.log = ChangeLog(shorter)
        self._shorten_at = max(_SHORT_LOG, 2 * len(self._sync.log.changes))

    def _compare(
        self, one: Sequence[EnvChange], other: Sequence[EnvChange], new: tuple[EnvChange, ...] = ()
    ) -> Comparison:
        task = tasks.CompareChanges([each.number for each in one], [each.number for each in other], new)
        found = self._supervisor.run(dict.fromkeys(range(self._supervisor.size), task))
        return max(found)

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
