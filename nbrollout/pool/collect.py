"""`collect`, `reset` and `stream` in the notebook: sends the tasks, and joins the workers' fragments into a batch."""

import math
from collections.abc import Generator

from nbrollout.core import validation
from nbrollout.data.batch import Batch
from nbrollout.data.fragment import Fragment
from nbrollout.envs.tasks import EnvTask
from nbrollout.policy.transfer.sender import PolicyVersion
from nbrollout.pool.core import PoolCore
from nbrollout.pool.sync import run_on_all
from nbrollout.rollout import anomalies
from nbrollout.rollout.collector import ResetState
from nbrollout.rollout.tasks import Collect, Collected
from nbrollout.runtime import resources
from nbrollout.runtime.worker_handle import PendingRequest
from nbrollout.serialization import Payload

_SMALL_BATCH_BYTES = 16 << 20
"""A batch up to this size is collected without asking the system how much memory is free."""
_BOOKKEEPING_BYTES = 150
"""What a transition takes beside its observation and action: a reward, flags, and some Python objects."""


class CollectScheduler:
    """Asks the workers for batches, and has the envs reset after a batch that never reached the caller."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._supervisor = core.supervisor
        self._num_envs = core.envs.count
        self._reset_state = ResetState(core.seed, 0, (0,) * core.supervisor.size, 0)
        self._is_undelivered = False
        """True from when a batch is requested until it is received. If it never is, the envs must be reset."""
        self.has_lost_batch = False
        """Set when a batch that was received may not have reached the caller, which also leaves a gap."""

    def checked_steps(self, steps: int) -> int:
        """Refuses a number of steps whose batch would not fit in memory."""
        steps = validation.count("steps", steps)
        config = self._core.version.config
        observations, actions = self._core.flat_spaces
        width = config.sampler.noise_width if config else 0
        # The workers' copy, the one that arrives and the batch's own are all there at one moment.
        step_bytes = self._core.columns * (3 * (observations.nbytes + actions.nbytes) + 32 * width + _BOOKKEEPING_BYTES)
        if steps * step_bytes <= _SMALL_BATCH_BYTES:
            return steps
        memory = resources.memory()
        if steps * step_bytes > memory.free:
            needed, free, limit = map(resources.show_bytes, (steps * step_bytes, memory.free, memory.limit))
            raise ValueError(
                f"{steps:,} steps of {self._num_envs:,} envs need about {needed}, and {free} of {limit} "
                f"({memory.source}) is free: the limit is {math.floor(memory.free / step_bytes):,} steps. "
                "Collect smaller batches, or use stream."
            )
        return steps

    def reset(self, seed: int | None, options: Payload | None) -> None:
        self._is_undelivered = True
        if seed is not None:
            # Dead workers are replaced first, so that their replacements give the same data as a new pool's workers.
            run_on_all(self._supervisor, EnvTask())
            restarts = tuple(worker.restarts for worker in self._supervisor.monitor.workers())
            self._reset_state = ResetState(seed, self._reset_state.seed_count + 1, restarts, 0)
        self._supervisor.gather(self._submit(0, options))
        self._is_undelivered = False

    def collect(self, steps: int) -> Batch:
        return self._receive(*self._request(steps))

    def stream(self, steps: int, pool: object) -> Generator[Batch, None, None]:
        """Requests each batch before it yields the one before. It holds `pool` so that the workers stay alive."""
        core = self._core
        token = object()
        pending: tuple[PolicyVersion, list[PendingRequest]] | None = None

        def advance() -> Batch:
            nonlocal pending
            if pending is None:
                core.refuse_if_streaming()
                core.open_stream = token
            batch = self._receive(*(pending or self._request(steps)))
            pending = self._request(steps)
            return batch

        # A stream that is open at exit is closed after this module's globals are gone, so closing must use none.
        try:
            while True:
                yield core.call_unguarded("stream", advance, steps * self._num_envs)
        finally:
            if core.open_stream is token:
                core.open_stream = None
                self.has_lost_batch = True
                self._supervisor.cancel()

    def _request(self, steps: int) -> tuple[PolicyVersion, list[PendingRequest]]:
        return self._core.snapshot_policy(), self._submit(steps)

    def _submit(self, steps: int, options: Payload | None = None) -> list[PendingRequest]:
        reset_state = self._reset_state
        if self._is_undelivered or self.has_lost_batch:
            reset_state = reset_state._replace(gaps=reset_state.gaps + 1)
        self._reset_state = reset_state
        self._is_undelivered = True
        self.has_lost_batch = False
        task = Collect(reset_state, steps, options)
        return self._supervisor.submit_to_all(task, is_awaited=self._core.open_stream is None)

    def _receive(self, version: PolicyVersion, requests: list[PendingRequest]) -> Batch:
        replies: list[Collected] = list(self._supervisor.gather(requests))
        fragments = [fragment for reply in replies for fragment in reply.fragments]
        batch = Batch(fragments, self._core.flat_spaces, version.number, self._core.agents)
        core = self._core
        is_right = core.with_steady_policy(
            lambda: core.sender.check_engine(batch.observations, batch.extras.get("state"), core.flat_spaces[0])
        )
        if is_right is False:
            return self._receive(*self._request(batch.steps))  # It was never delivered, so the envs are reset.
        scores = batch.episode_returns if batch._games is None else batch._scores.returns
        self._supervisor.monitor.add_scores(scores.tolist())
        if self._core.statistics.has_any:
            self._core.statistics.note(record for fragment in fragments for record in fragment.statistics)
        self._core.compilation.note_plans([reply.plan for reply in replies], version.mask)
        self._check(batch, fragments)
        self._is_undelivered = False
        return batch

    def _check(self, batch: Batch, fragments: list[Fragment]) -> None:
        """Reports rewards and observations that can't be right."""
        core = self._core
        observations, actions = core.flat_spaces
        envs = core.env_of_column
        core.report(anomalies.in_rewards(batch.rewards, envs))
        if not observations.is_single and "mask" not in batch.extras:
            core.report(anomalies.in_actions(batch.observations, batch.actions, actions, batch.alive))
        if not observations.has_discrete:
            return
        for fragment in fragments:
            finals = [part[None] for part in fragment.finals.observations]
            core.report(anomalies.in_observations(observations, fragment.observations, envs))
            core.report(anomalies.in_observations(observations, finals, envs[fragment.finals.envs]))
            envs = envs[fragment.rewards.shape[1] :]
