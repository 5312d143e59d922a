"""Keeps what every worker of a pool must have, and makes the tasks that give one what it lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbrollout.core.task import SyncTask, Task
from nbrollout.envs.changes import EnvChange
from nbrollout.envs.factories import PackedEnvs
from nbrollout.envs.running_statistics import Record
from nbrollout.envs.tasks import CreateEnvs, EnvTask
from nbrollout.policy.transfer.sender import PolicyVersion
from nbrollout.rollout import tasks
from nbrollout.runtime.supervisor import Supervisor


def run_on_all(supervisor: Supervisor, task: EnvTask) -> tuple[Any, ...]:
    """Brings every worker up to date, runs `task` on each, and concatenates the lists that they return, if any."""
    return tuple(each for reply in supervisor.run(dict.fromkeys(range(supervisor.size), task)) for each in reply or ())


@dataclass(frozen=True)
class ChangeLog:
    """The changes that every env must have. It is replaced as a whole, so that no interrupt leaves it half written."""

    changes: tuple[EnvChange, ...] = ()
    before: tuple[EnvChange, ...] | None = None
    """The changes to go back to if an env refuses the last one. It is None once all have accepted that."""


class PoolSync:
    """The supervisor calls this before each request, to get the tasks that bring a worker up to date.

    A replacement worker has nothing, and so gets the envs, the changes to them and the policy by the same route.
    """

    def __init__(
        self,
        envs: PackedEnvs,
        seed: int,
        imports: Sequence[str],
        shares: Sequence[range],
        worker_type: type[tasks.PoolWorker] = tasks.PoolWorker,
    ) -> None:
        self._envs = envs
        self.seed = seed
        """The seed under which the envs are made. It stays when the pool is reset with another."""
        modules = dict.fromkeys(imports, frozenset[str]())
        self._create = [CreateEnvs(worker_type, envs.setup(share, seed, modules)) for share in shares]
        self.log = ChangeLog()
        self.watched_call = 0
        """The number of the latest change that was logged only after `collect`'s envs had run it."""
        self._changes_task: tasks.SyncChanges | None = None
        self.envs_to_copy = 0
        """During `episodes` and `evaluate`, any worker may need a copy of any env whose index is below this."""
        self.statistics: list[Record] = []
        """The latest running statistics of `collect`'s envs, from which a replacement worker goes on."""
        self.restorations = 0
        """Goes up when every worker must take over `statistics`."""
        self.frozen_statistics: tasks.FreezeStatistics | None = None
        self.evaluation_envs: tasks.SetEvaluationEnvs | None = None
        self._policy: tuple[PolicyVersion, object] | None = None
        self._load_tasks: dict[tuple[PolicyVersion | None, bool], Task] = {}

    def set_policy(self, version: PolicyVersion | None, assignment: object) -> None:
        """`version` is None for calls that need no policy. `assignment` is a new object each time one is assigned."""
        if version is None:
            self._policy = None
        elif self._policy != (version, assignment):
            self._policy = (version, assignment)
            self._load_tasks = {}

    def __call__(self, index: int, synced: Mapping[Any, Any]) -> list[SyncTask]:
        create = self._create[index]
        sync_tasks = [] if "envs" in synced else [SyncTask("envs", True, create)]
        if not self.statistics and "statistics" not in synced:
            # There is nothing to take over yet. Later, this worker's own will be newer than any that were noted.
            sync_tasks.append(SyncTask("statistics", self.restorations, EnvTask()))
        if self.envs_to_copy:
            for factory_id in set(self._envs.factory_ids[: self.envs_to_copy]) - create.setup.env_factories.keys():
                if ("factory", factory_id) not in synced:
                    add = tasks.AddEnvFactory(factory_id, self._envs.factories[factory_id])
                    sync_tasks.append(SyncTask(("factory", factory_id), True, add))
        # Even an empty list is sent once there has been a change, since a worker may have to undo one that failed.
        if self.log.changes or self._changes_task is not None:
            numbers = tuple(change.number for change in self.log.changes)
            if synced.get("changes") != numbers:
                sync_tasks.append(SyncTask("changes", numbers, self._sync_changes(numbers, synced.get("changes", ()))))
        envs = self.evaluation_envs
        if synced.get("evaluation") is not envs:
            sync_tasks.append(SyncTask("evaluation", envs, envs or tasks.SetEvaluationEnvs(None)))
        if self.statistics:
            sync_tasks += self._statistics_tasks(synced)
        if self._policy is not None and synced.get("policy") != self._policy:
            sync_tasks.append(SyncTask("policy", self._policy, self._load_policy(*synced.get("policy", (None, None)))))
        return sync_tasks

    def _statistics_tasks(self, synced: Mapping[Any, Any]) -> list[SyncTask]:
        found = []
        if synced.get("statistics") != self.restorations:
            found.append(SyncTask("statistics", self.restorations, tasks.RestoreStatistics(self.statistics)))
        frozen = self.frozen_statistics
        if frozen is not None and synced.get("frozen statistics") is not frozen:
            found.append(SyncTask("frozen statistics", frozen, frozen))
        return found

    def _sync_changes(self, numbers: tuple[int, ...], known: tuple[int, ...]) -> tasks.SyncChanges:
        """Reuses one task for all workers that have the same changes, so that it is encoded only once."""
        log = self.log
        accepted = max((change.number for change in (log.changes if log.before is None else log.before)), default=0)
        new = tuple(each for each in log.changes if each.number not in known)
        task = tasks.SyncChanges(numbers, new, accepted, self.watched_call)
        if self._changes_task is None or task != self._changes_task:
            self._changes_task = task
        return self._changes_task

    def _load_policy(self, known: PolicyVersion | None, known_assignment: object) -> Task:
        """Reuses one task for all workers that have the same version, so that it is encoded only once."""
        assert self._policy is not None
        version, assignment = self._policy
        is_new = known_assignment is not assignment
        known = None if is_new and version.function is not None else known
        if (known, is_new) not in self._load_tasks:
            weights = None if is_new or known is None else version.joined_since(known)
            task = tasks.LoadWeights(*weights) if weights else tasks.LoadPolicy(version.since(known), is_new)
            self._load_tasks[known, is_new] = task
        return self._load_tasks[known, is_new]
