"""All that a worker must be told to hold its envs, kept so that a replacement can be told the same."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from nbrollout import serialization
from nbrollout.task import SyncTask
from nbrollout.vector import tasks


class VectorSync:
    def __init__(
        self,
        env_factories: Sequence[serialization.Payload],
        shares: Sequence[range],
        deferred: Mapping[str, frozenset[str]],
    ) -> None:
        self.arrangements: Sequence[tasks.AttachBuffers] = ()
        self.is_under_way = False
        """Whether the caller has seen an observation."""
        seed = secrets.randbits(128)
        self._opens = [
            tasks.CreateVectorWorker({index: env_factories[index] for index in share}, seed, deferred)
            for share in shares
        ]
        self._settings: list[dict[tuple[str, int], tasks.EnvAttr]] = [{} for _ in shares]

    def remember(self, worker: int, setting: tasks.EnvAttr) -> None:
        for pair in setting.arguments:
            key = setting.name, pair[0]
            self._settings[worker].pop(key, None)  # They are replayed in the order in which they were last set.
            self._settings[worker][key] = tasks.EnvAttr(setting.verb, setting.name, [pair])

    def sync(self, worker: int, synced: Mapping[Any, Any]) -> list[SyncTask]:
        if "ready" in synced:
            return []
        steps: dict[Any, Any] = {"envs": self._opens[worker]}
        if self.arrangements:
            steps["board"] = self.arrangements[worker]
            steps.update(self._settings[worker])
            steps["ready"] = tasks.TakeOver(self.is_under_way)
        return [SyncTask(key, True, task) for key, task in steps.items() if key not in synced]
