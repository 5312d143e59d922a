"""Keeps all that a vector env's workers were told, so that a replacement can be told the same."""

import secrets
from collections.abc import Hashable, Mapping, Sequence

from nbrollout.core.task import SyncTask, Task
from nbrollout.envs.factories import PackedEnvs
from nbrollout.envs.tasks import CreateEnvs, Encoded, EnvAttr, EnvTask
from nbrollout.vector import tasks
from nbrollout.vector.call_effects import Field, SetField
from nbrollout.vector.worker import VectorWorker


class VectorSync:
    """The supervisor calls this before each request, to get the set-up tasks that a worker has not run yet."""

    def __init__(self, envs: PackedEnvs, deferred: Mapping[str, frozenset[str]], shares: Sequence[range]) -> None:
        self.shares = shares
        self.attach_tasks: Sequence[tasks.AttachBuffers] = ()
        self.has_started = False
        """Whether the caller has seen an observation."""
        seed = secrets.randbits(128)
        self._create = [CreateEnvs(VectorWorker, envs.setup(share, seed, deferred)) for share in shares]
        self._settings: list[dict[tuple[str, int] | Field, EnvTask]] = [{} for _ in shares]

    def remember(self, worker: int, setting: EnvAttr) -> None:
        """Keeps the latest value of each attribute of each env."""
        for pair in setting.arguments:
            key = setting.name, pair[0]
            self._settings[worker].pop(key, None)  # They are replayed in the order in which they were last set.
            self._settings[worker][key] = EnvAttr(setting.operation, setting.name, [pair])

    def remember_fields(self, worker: int, fields: Mapping[Field, Encoded]) -> None:
        """Keeps the latest value of each attribute that a call has changed."""
        for field, value in fields.items():
            self._settings[worker].pop(field, None)
            self._settings[worker][field] = SetField(field, value)

    def __call__(self, worker: int, synced: Mapping[Hashable, object]) -> list[SyncTask]:
        if "ready" in synced:
            return []
        steps: dict[Hashable, Task] = {"envs": self._create[worker]}
        if self.attach_tasks:
            steps["buffers"] = self.attach_tasks[worker]
            steps.update(self._settings[worker].items())
            steps["ready"] = tasks.FinishSetup(self.has_started)
        return [SyncTask(key, True, task) for key, task in steps.items() if key not in synced]
