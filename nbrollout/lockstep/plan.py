"""All that a worker must be told to hold its envs, kept so that a replacement can be told the same."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from nbrollout import transfer
from nbrollout.lockstep import tasks
from nbrollout.runtime.seat import Brief


class Plan:
    def __init__(
        self, recipes: Sequence[transfer.Parcel], shares: Sequence[range], deferred: Mapping[str, frozenset[str]]
    ) -> None:
        self.arrangements: Sequence[tasks.Arrange] = ()
        self.is_under_way = False
        """Whether the caller has seen an observation."""
        seed = secrets.randbits(128)
        self._opens = [tasks.Open({index: recipes[index] for index in share}, seed, deferred) for share in shares]
        self._settings: list[dict[tuple[str, int], tasks.Ask]] = [{} for _ in shares]

    def remember(self, worker: int, setting: tasks.Ask) -> None:
        for pair in setting.arguments:
            key = setting.name, pair[0]
            self._settings[worker].pop(key, None)  # They are replayed in the order in which they were last set.
            self._settings[worker][key] = tasks.Ask(setting.verb, setting.name, [pair])

    def briefing(self, worker: int, knows: Mapping[Any, Any]) -> list[Brief]:
        if "ready" in knows:
            return []
        steps: dict[Any, Any] = {"envs": self._opens[worker]}
        if self.arrangements:
            steps["board"] = self.arrangements[worker]
            steps.update(self._settings[worker])
            steps["ready"] = tasks.TakeOver(self.is_under_way)
        return [Brief(key, True, task) for key, task in steps.items() if key not in knows]
