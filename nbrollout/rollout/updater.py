"""Applies `set_attr` and `call_everywhere` to the envs that a worker already has, and takes back one that failed."""

from collections.abc import Sequence
from typing import Any

from nbrollout.rollout.changes import Change, OldValue
from nbrollout.rollout.site import Site, Traces


class Updater:
    """Any step may be cut short by an error, or inline by an interrupt. The next `follow` then starts by mending it."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._latest: Change | None = None
        """The change that was begun last, for as long as it may have to be taken back."""
        self._before: tuple[Change, ...] = ()
        self._traces = Traces()
        self._needs_new_envs = False
        self._results: list[Any] = []

    def follow(self, numbers: Sequence[int], new: Sequence[Change], accepted: int) -> None:
        """Brings the envs to the changes with these `numbers`. No change up to `accepted` is ever taken back."""
        site, latest = self._site, self._latest
        known = {change.number: change for change in (*site.changes, *new)}
        wanted = [known[number] for number in numbers]
        if latest and (latest not in site.changes or (latest.number > accepted and latest.number not in numbers)):
            self._undo()
        applied = {change.number for change in site.changes}
        missing = [change for change in wanted if change.number not in applied]
        # A worker that started during a failed change skipped what that change was to supersede.
        if missing and missing[0].number < max(applied, default=0):
            self._needs_new_envs = True
        if self._needs_new_envs:
            site.changes, missing = (), wanted
            site.make_envs_again()
            self._needs_new_envs = False
        for change in missing:
            self._apply(change, is_repeat=change.number <= accepted)
        site.changes = tuple(change for change in site.changes if change.number in numbers)

    def finish(self) -> list[Any]:
        """Lets go of the old values, and gives each live env's result of the last change."""
        self._latest, self._before = None, ()
        results, self._results, self._traces = self._results, [], Traces()
        return results

    def _apply(self, change: Change, *, is_repeat: bool) -> None:
        site = self._site
        self._traces, self._before, self._latest = Traces(), site.changes, change
        if change.is_call:
            site.player.spares.clear()  # They ran earlier calls, which a new copy won't, and all copies must be alike.
        self._results = []
        for member in site.group.members.values():
            indices = site.setup.indices if site.setup.is_batched else [member.index]
            self._results += site.apply(change, member, indices, self._traces, is_repeat=is_repeat)
        for member in site.spares:
            site.apply(change, member, [member.index])
        site.changes = (*site.changes, change)

    def _undo(self) -> None:
        site, traces = self._site, self._traces
        site.changes = self._before
        site.player.spares.clear()
        self._needs_new_envs |= traces.has_called
        while traces.old_values and not self._needs_new_envs:
            self._restore(traces.old_values[-1])
            traces.old_values.pop()
        self._latest = None

    def _restore(self, old: OldValue) -> None:
        with self._site.place.meter.patient():
            if not old.restore():
                print(f"{old.name} can't be set back to its old value, so this worker's envs are made again.")
                self._needs_new_envs = True
