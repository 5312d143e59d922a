"""Applies `set_attr` and `call_everywhere` to the envs that a worker already has, and undoes a change that failed."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from nbrollout.core.task import CallerError, UserCodeError
from nbrollout.envs import env_state
from nbrollout.envs.changes import EnvChange
from nbrollout.envs.group import close_quietly
from nbrollout.envs.monitor_files import LogUse
from nbrollout.rollout.collector import Collector
from nbrollout.rollout.episodes.eval_envs import EvalEnvCache
from nbrollout.rollout.worker_state import PoolWorkerState, UndoLog


class Comparison(IntEnum):
    """What two lists of changes make of a new env. Over several workers, the highest counts."""

    SAME = 0
    DIFFERENT = 1
    FAILED = 2


class ChangeApplier:
    """Brings a worker's envs in line with the notebook's list of changes.

    An error, or inline an interrupt, may stop this at any line. The next `sync` then starts by undoing what was done.
    """

    def __init__(self, worker: PoolWorkerState, collector: Collector, eval_envs: EvalEnvCache) -> None:
        self._worker = worker
        self._collector = collector
        self._eval_envs = eval_envs
        self._latest: EnvChange | None = None
        """The change that was begun last, for as long as it may have to be undone."""
        self._before: tuple[EnvChange, ...] = ()
        self._undo_log = UndoLog()
        self._needs_new_envs = False
        self._results: list[Any] = []
        self.has_run_watched_call = False
        """Whether `collect`'s envs have run a plain `call` that the log may come to hold. A replacement's haven't."""

    def sync(self, numbers: Sequence[int], new: Sequence[EnvChange], accepted: int, watched_call: int) -> None:
        """Leaves the envs with exactly the changes that have these `numbers`.

        `new` holds those that this worker may not have yet. Changes numbered up to `accepted` have succeeded on every
        worker, and are never undone. `watched_call` is the number of the latest plain `call` among them.
        """
        worker = self._worker
        latest = self._latest
        known = {change.number: change for change in (*worker.changes, *new)}
        wanted = [known[number] for number in numbers]
        if latest and (latest not in worker.changes or (latest.number > accepted and latest.number not in numbers)):
            self._undo()
        applied = {change.number for change in worker.changes}
        missing = [change for change in wanted if change.number not in applied]
        # A worker that started during a failed change skipped the earlier change that it was to replace. Changes
        # must be applied in order, so that worker needs new envs.
        if missing and missing[0].number < max(applied, default=0):
            self._needs_new_envs = True
        if self._needs_new_envs:
            worker.changes = ()
            missing = wanted
            self.has_run_watched_call = False
            self._collector.forget_envs()
            self._eval_envs.clear()
            statistics = worker.read_statistics()
            worker.close_envs()
            worker.make_envs()
            worker.restore_statistics(statistics)
            self._needs_new_envs = False
        for change in missing:
            if change.number == watched_call and self.has_run_watched_call:
                self._eval_envs.clear()
                self._latest = None
                worker.changes = (*worker.changes, change)
            else:
                self._apply(change, is_repeat=change.number <= accepted)
        worker.changes = tuple(change for change in worker.changes if change.number in numbers)

    def compare(self, one: Sequence[int], other: Sequence[int], new: Sequence[EnvChange]) -> Comparison:
        """Makes this worker's first env anew with each of two lists of changes, given by number, and compares them."""
        worker = self._worker
        known = {change.number: change for change in (*worker.changes, *new)}
        states = []
        for numbers in (one, other):
            changes = tuple(known[number] for number in numbers)
            try:
                with worker.borrowed_generators(worker.setup.seed):
                    entry = worker.build_own(worker.setup.indices[0], changes, LogUse.DISCARD)
            except (UserCodeError, CallerError):
                return Comparison.FAILED
            states.append(env_state.fingerprint(entry.env))
            close_quietly(entry.env)
        return Comparison.SAME if states[0] is not None and states[0] == states[1] else Comparison.DIFFERENT

    def commit(self) -> list[Any]:
        """Drops what was kept for undoing the last change, and returns each env's result of it."""
        self._latest = None
        self._before = ()
        results = self._results
        self._results = []
        self._undo_log = UndoLog()
        return results

    def _apply(self, change: EnvChange, *, is_repeat: bool) -> None:
        worker = self._worker
        self._undo_log = UndoLog()
        self._before = worker.changes
        self._latest = change
        if change.is_call:
            # These copies ran earlier calls that a new copy would skip, and all copies must be alike.
            self._eval_envs.clear()
        self._eval_envs.prepare_for_change()
        self._results = []
        for entry in worker.entries.values():
            self._results += worker.apply(change, entry, self._undo_log, is_repeat=is_repeat)
        for entry in self._eval_envs.entries:
            worker.apply(change, entry, UndoLog())
        worker.changes = (*worker.changes, change)

    def _undo(self) -> None:
        worker = self._worker
        undo_log = self._undo_log
        worker.changes = self._before
        self._eval_envs.clear()
        self._needs_new_envs |= undo_log.has_called
        while undo_log.old_values and not self._needs_new_envs:
            with worker.stats.slow_section():
                old = undo_log.old_values[-1]
                if not old.restore():
                    print(f"{old.name} can't be set back to its old value, so this worker's envs are made again.")
                    self._needs_new_envs = True
            undo_log.old_values.pop()
        self._latest = None
