"""The notebook's record of one worker index, which outlives the processes that fill it."""

import operator
from dataclasses import dataclass, field

from nbrollout.runtime.worker_handle import WorkerHandle
from nbrollout.worker.protocol import Counters


@dataclass
class WorkerSlot:
    """One worker index: the worker that has it now, and the totals that carry on when that worker is replaced."""

    worker: WorkerHandle
    items: int = 0
    """How many of the owner's objects live in this worker. The number is only reported."""
    restarts: int = 0
    earlier_counters: Counters = field(default_factory=Counters)
    """The sum of the counters of the workers that had this index before."""
    waited: float = 0.0
    """Seconds between one request and the next during which a cell was running, since the first work was done."""

    @property
    def completed(self) -> int:
        return self.earlier_counters.completed + self.worker.counters.completed

    def totals(self) -> Counters:
        return Counters(*map(operator.add, self.earlier_counters, self.worker.counters))
