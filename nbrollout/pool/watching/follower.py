"""Keeps a worker whose envs and policy follow those of a pool, without ever using or waiting for the pool's workers."""

import dataclasses
from collections.abc import Callable
from functools import partial
from time import monotonic

from nbrollout.envs.changes import EnvChange
from nbrollout.errors import WorkerDied
from nbrollout.lifetime.owner import supervise_envs
from nbrollout.policy.transfer.sender import PolicyVersion
from nbrollout.pool.core import PoolCore
from nbrollout.pool.statistics import frozen_for_episodes
from nbrollout.pool.sync import ChangeLog, PoolSync
from nbrollout.rollout.watched_envs import Glimpses, PlayOn, WatchWorker
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.runtime.worker_handle import WorkerHandle

_LONGEST_TIMEOUT = 60.0
_GRACE = 2.0
_LEAST_SECONDS_PER_UPDATE = 0.5
_MOST_SECONDS_PER_UPDATE = 5.0
_SHARE_FOR_UPDATES = 0.03
"""Weights that are slow to send and load are sent so seldom that it takes about this share of the time."""
_SHORT_LIFE_SECONDS = 30.0
_ASSIGNMENT = object()


class PoolFollower:
    """Its worker is always a local process, whatever the pool's backend.

    An env in the notebook's process would draw from the same generators as the learner, and could hang or crash the
    kernel. One on a cluster would take a CPU from training, and send each picture over the network.
    """

    def __init__(self, core: PoolCore, envs: int) -> None:
        self.version = core.feed.newest
        """The policy that the worker has, or gets with its next task."""
        self._core = core
        self._envs = envs
        self._supervisor: Supervisor | None = None
        self._worker: WorkerHandle | None = None
        self._worker_began = 0.0
        self._update_due = 0.0
        self._is_closed = False

    def newest(self) -> tuple[PolicyVersion, tuple[EnvChange, ...]]:
        """The pool's policy, and the changes that all of its envs have accepted."""
        log = self._core.sync.log
        return self._core.feed.newest, log.changes if log.before is None else log.before

    def run(self, task: PlayOn, while_waiting: Callable[[float], None]) -> Glimpses:
        """Runs the task on an up-to-date worker. `while_waiting` gets the seconds so far, about once a second."""
        supervisor = self._supervisor or self._start()
        began = monotonic()
        is_update = began >= self._update_due
        if is_update:
            self._update()
        glimpses = supervisor.call("watch", partial(self._request, supervisor, task, while_waiting))
        if is_update and not glimpses.is_first:
            seconds = (monotonic() - began) / _SHARE_FOR_UPDATES
            self._update_due = began + min(max(seconds, _LEAST_SECONDS_PER_UPDATE), _MOST_SECONDS_PER_UPDATE)
        return glimpses

    def update_at_once(self) -> None:
        self._update_due = 0.0

    def release(self) -> None:
        """Ends the worker. The next `run` starts another."""
        supervisor = self._supervisor
        if supervisor is not None:
            supervisor.close(grace=_GRACE)
        self._supervisor = None
        self._worker = None

    def close(self) -> None:
        """Any thread may call it. A `run` that is under way then raises."""
        self._is_closed = True
        self.release()

    def _start(self) -> Supervisor:
        core = self._core
        own_envs = [range(min(self._envs, core.envs.count))]
        self._sync = PoolSync(core.envs, core.sync.seed, (), own_envs, WatchWorker)
        self._statistics: object = None
        self._followed: PolicyVersion | None = None
        self.update_at_once()
        supervisor, _ = supervise_envs(
            core.envs,
            lambda shares: self._sync,
            backend="spawn" if core.settings["backend"] == "spawn" else "auto",
            num_workers=1,
            needs_tensorflow=core.feed.newest.needs_tensorflow,
            timeout=min(core.settings["timeout"] or _LONGEST_TIMEOUT, _LONGEST_TIMEOUT),
            memory_limit=core.settings["memory_limit"],
            gpu=core.settings["gpu"],
        )
        # What this thread printed would appear under whichever cell is running.
        supervisor.monitor.output_log.echoes = False
        self._supervisor = supervisor
        supervisor.start()
        if self._is_closed:  # Another thread has closed this meanwhile, and found no worker to end.
            self.release()
        return supervisor

    def _update(self) -> None:
        """Has the worker get what the pool has now. All that is read here is replaced as a whole, and never edited."""
        version, changes = self.newest()
        self._sync.log = ChangeLog(changes)
        if version is not self._followed:
            self._followed = version
            self.version = version
            # Playing needs no critic. The assignment stays the same, so that only what has changed is sent.
            self._sync.set_policy(dataclasses.replace(version, critic=None), _ASSIGNMENT)
        statistics = self._core.sync.statistics
        if statistics and statistics is not self._statistics:
            self._statistics = statistics
            self._sync.statistics = statistics
            self._sync.frozen_statistics = frozen_for_episodes(statistics, self._core.envs.factory_ids)

    def _request(self, supervisor: Supervisor, task: PlayOn, while_waiting: Callable[[float], None]) -> Glimpses:
        began = monotonic()
        request = supervisor.submit(0, task)
        self._note_worker(request.worker)
        while not supervisor.wait([request], 1.0):
            while_waiting(monotonic() - began)
        return supervisor.result(request)

    def _note_worker(self, worker: WorkerHandle) -> None:
        """Raises if workers are replaced as soon as they have started, as under a `memory_limit` that is too low."""
        earlier = self._worker
        if worker is earlier:
            return
        worker.reported = True  # Its end is then no cause for a warning under another cell.
        if earlier is not None and monotonic() - self._worker_began < _SHORT_LIFE_SECONDS:
            raise earlier.fatal_error or WorkerDied(
                f"The worker that plays {earlier.stop_reason or earlier.how_ended}."
            )
        self._worker = worker
        self._worker_began = monotonic()
