"""Applies `set_attr` and `call_everywhere` to the envs that a worker already has, and takes back one that failed."""

from collections.abc import Sequence
from typing import Any

from nbrollout.envs.changes import EnvChange, OldValue
from nbrollout.rollout.worker_state import PoolWorkerState, UndoLog


class ChangeApplier:
    """Any step may be cut short by an error, or inline by an interrupt. The next `follow` then starts by mending it."""

    def __init__(self, worker: PoolWorkerState) -> None:
        self._worker = worker
        self._latest: EnvChange | None = None
        """The change that was begun last, for as long as it may have to be taken back."""
        self._before: tuple[EnvChange, ...] = ()
        self._traces = UndoLog()
        self._needs_new_envs = False
        self._results: list[Any] = []

    def follow(self, numbers: Sequence[int], new: Sequence[EnvChange], accepted: int) -> None:
        """Brings the envs to the changes with these `numbers`. No change up to `accepted` is ever taken back."""
        worker, latest = self._worker, self._latest
        known = {change.number: change for change in (*worker.changes, *new)}
        wanted = [known[number] for number in numbers]
        if latest and (latest not in worker.changes or (latest.number > accepted and latest.number not in numbers)):
            self._undo()
        applied = {change.number for change in worker.changes}
        missing = [change for change in wanted if change.number not in applied]
        # A worker that started during a failed change skipped what that change was to supersede.
        if missing and missing[0].number < max(applied, default=0):
            self._needs_new_envs = True
        if self._needs_new_envs:
            worker.changes, missing = (), wanted
            worker.make_envs_again()
            self._needs_new_envs = False
        for change in missing:
            self._apply(change, is_repeat=change.number <= accepted)
        worker.changes = tuple(change for change in worker.changes if change.number in numbers)

    def finish(self) -> list[Any]:
        """Lets go of the old values, and gives each live env's result of the last change."""
        self._latest, self._before = None, ()
        results, self._results, self._traces = self._results, [], UndoLog()
        return results

    def _apply(self, change: EnvChange, *, is_repeat: bool) -> None:
        worker = self._worker
        self._traces, self._before, self._latest = UndoLog(), worker.changes, change
        if change.is_call:
            worker.player.spares.clear()  # They ran earlier calls, which a new copy won't, and all copies must be alike.
        self._results = []
        for entry in worker.group.entries.values():
            indices = worker.setup.indices if worker.setup.is_batched else [entry.index]
            self._results += worker.apply(change, entry, indices, self._traces, is_repeat=is_repeat)
        for entry in worker.spares:
            worker.apply(change, entry, [entry.index])
        worker.changes = (*worker.changes, change)

    def _undo(self) -> None:
        worker, traces = self._worker, self._traces
        worker.changes = self._before
        worker.player.spares.clear()
        self._needs_new_envs |= traces.has_called
        while traces.old_values and not self._needs_new_envs:
            self._restore(traces.old_values[-1])
            traces.old_values.pop()
        self._latest = None

    def _restore(self, old: OldValue) -> None:
        with self._worker.context.stats.slow_section():
            if not old.restore():
                print(f"{old.name} can't be set back to its old value, so this worker's envs are made again.")
                self._needs_new_envs = True
