"""Keeps the statistics of wrappers such as `NormalizeObservation` in `collect`'s envs."""

from collections.abc import Collection, Iterable, Sequence

from nbrollout.envs import running_statistics
from nbrollout.envs.running_statistics import OBSERVATIONS, Record
from nbrollout.pool.sync import PoolSync, run_on_all
from nbrollout.rollout import tasks
from nbrollout.runtime.supervisor import Supervisor


class PoolStatistics:
    """`wrappers` has the class name and the kind of each such wrapper. If there is none, this does nothing."""

    def __init__(self, supervisor: Supervisor, sync: PoolSync, wrappers: Collection[tuple[str, str]]) -> None:
        self._supervisor = supervisor
        self._sync = sync
        self.has_any = bool(wrappers)
        self.observation_wrapper = min((name for name, kind in wrappers if kind == OBSERVATIONS), default=None)

    def note(self, records: Iterable[Record]) -> None:
        """Keeps the statistics that came with a batch, for a worker that has to be replaced."""
        self._sync.statistics = list(records)

    def read(self) -> list[Record] | None:
        if not self.has_any:
            return None
        self.note(run_on_all(self._supervisor, tasks.ReadStatistics()))
        return self._sync.statistics

    def restore(self, records: Sequence[Record] | None) -> None:
        if self.has_any and records:
            self.note(records)
            self._sync.restorations += 1
            self.read()

    def freeze_for_episodes(self, factory_ids: Sequence[int]) -> None:
        """Has each copy on which episodes are played use the present statistics of the envs that are made like it."""
        records = self.read()
        if records:
            self._sync.frozen_statistics = frozen_for_episodes(records, factory_ids)


def frozen_for_episodes(records: list[Record], factory_ids: Sequence[int]) -> tasks.FreezeStatistics:
    """Merges the statistics of the envs that are made alike."""
    alike: dict[int | None, list[Record]] = {None: records}
    for record in records:
        alike.setdefault(factory_ids[record["env"]], []).append(record)
    return tasks.FreezeStatistics({factory_id: running_statistics.merged(each) for factory_id, each in alike.items()})
