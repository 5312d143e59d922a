"""What every worker of a pool must have, and the tasks that give one whatever it lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbrollout import serialization
from nbrollout.envs.changes import EnvChange
from nbrollout.policy.sender import PolicyVersion
from nbrollout.rollout import tasks
from nbrollout.rollout.worker_state import PoolWorkerSetup
from nbrollout.task import SyncTask


@dataclass(frozen=True)
class ChangeLog:
    """It is replaced as a whole, so that no interrupt can leave it half written."""

    changes: tuple[EnvChange, ...] = ()
    before: tuple[EnvChange, ...] | None = None
    """What to go back to, for as long as some env may yet refuse the last change."""


class PoolSync:
    """A replacement worker knows nothing, and so gets all of it: envs, the changes to them, and the policy."""

    def __init__(
        self,
        env_factories: Sequence[serialization.Payload],
        shares: Sequence[range],
        seed: int,
        *,
        is_batched: bool,
        imports: tuple[str, ...],
    ) -> None:
        self._env_factories = list(dict.fromkeys(env_factories))
        numbers = {env_factory: number for number, env_factory in enumerate(self._env_factories)}
        self._kinds = tuple(numbers[env_factory] for env_factory in env_factories)
        self._opens = [
            tasks.CreatePoolWorker(
                PoolWorkerSetup(seed, share, self._kinds, is_batched),
                {self._kinds[at]: env_factories[at] for at in share},
                imports,
            )
            for share in shares
        ]
        self.log = ChangeLog()
        self._follow: tasks.FollowChanges | None = None
        self.episodes_ahead = 0
        """How many of the pool's envs any worker may be asked to copy."""
        self._policy: tuple[PolicyVersion, object] | None = None
        self._loads: dict[tuple[PolicyVersion | None, bool], tasks.LoadPolicy] = {}

    def set_policy(self, version: PolicyVersion | None, assignment: object) -> None:
        """`assignment` is new whenever the user has put another policy in place. None is for calls that need none."""
        if version is None:
            self._policy = None
        elif self._policy != (version, assignment):
            self._policy, self._loads = (version, assignment), {}

    def __call__(self, index: int, synced: Mapping[Any, Any]) -> list[SyncTask]:
        opening = self._opens[index]
        sync_tasks = [] if "envs" in synced else [SyncTask("envs", True, opening)]
        for kind in set(self._kinds[: self.episodes_ahead]) - opening.env_factories.keys():
            if ("recipe", kind) not in synced:
                sync_tasks.append(
                    SyncTask(("recipe", kind), True, tasks.AddEnvFactory(kind, self._env_factories[kind]))
                )
        numbers = tuple(change.number for change in self.log.changes)
        # A worker that failed in the middle of a change is no longer known to have any, and must still undo it.
        if (numbers or self._follow is not None) and synced.get("changes") != numbers:
            sync_tasks.append(SyncTask("changes", numbers, self._follow_changes(numbers, synced.get("changes", ()))))
        if self._policy is not None and synced.get("policy") != self._policy:
            sync_tasks.append(SyncTask("policy", self._policy, self._load(*synced.get("policy", (None, None)))))
        return sync_tasks

    def _follow_changes(self, numbers: tuple[int, ...], known: tuple[int, ...]) -> tasks.FollowChanges:
        """One task for all workers that know the same, so that it is encoded once."""
        log = self.log
        accepted = max((change.number for change in (log.changes if log.before is None else log.before)), default=0)
        task = tasks.FollowChanges(numbers, tuple(each for each in log.changes if each.number not in known), accepted)
        self._follow = self._follow if task == self._follow else task
        return self._follow or task

    def _load(self, known: PolicyVersion | None, known_assignment: object) -> tasks.LoadPolicy:
        """One task for all workers that know the same, so that it is encoded once."""
        assert self._policy is not None
        version, assignment = self._policy
        is_new = known_assignment is not assignment
        known = None if is_new and version.function is not None else known
        if (known, is_new) not in self._loads:
            self._loads[known, is_new] = tasks.LoadPolicy(version.since(known), is_new)
        return self._loads[known, is_new]
