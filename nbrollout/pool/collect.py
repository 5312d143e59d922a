"""`collect`, `reset` and `stream`, as the notebook sees them through."""

import dataclasses
import math
from collections.abc import Callable, Generator

from nbrollout import validation
from nbrollout.data.batch import Batch
from nbrollout.envs.instances import InstanceAdvice
from nbrollout.errors import WorkerError
from nbrollout.platform import interrupts
from nbrollout.policy.sender import PolicySender, PolicyVersion
from nbrollout.pool.notices import PoolWarnings
from nbrollout.rollout import anomalies
from nbrollout.rollout.buffer import Fragment
from nbrollout.rollout.collector import ResetState
from nbrollout.rollout.tasks import Collect, SyncOnly
from nbrollout.runtime import resources
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.runtime.worker_handle import PendingRequest
from nbrollout.spaces import FlatSpace

_SURELY_FITS = 16 << 20
_BOOKKEEPING_BYTES = 150
"""Per row: a reward, flags, and a share of a step's Python objects."""


class CollectScheduler:
    def __init__(
        self,
        supervisor: Supervisor,
        flat_spaces: tuple[FlatSpace, FlatSpace],
        num_envs: int,
        seed: int,
        notices: PoolWarnings,
        sender: PolicySender,
    ) -> None:
        self._sender = sender
        self._supervisor, self._flat_spaces, self._num_envs, self._notices = supervisor, flat_spaces, num_envs, notices
        self._reset_state = ResetState(seed, 0, (0,) * supervisor.size, 0)
        self._is_broken = False
        """True from when a batch is asked for until it is delivered. If it never is, the envs must start afresh."""
        self.has_lost_batch = False
        """Set when a finished batch may not have reached the caller, which likewise leaves a gap."""
        self.stream: object | None = None

    def checked_steps(self, steps: int, version: PolicyVersion | None) -> int:
        steps = validation.count("steps", steps)
        observations, actions = self._flat_spaces
        width = version.config.sampler.noise_width if version and version.config else 0
        # The workers' copy, the one that arrives and the batch's own are all there at one moment.
        step_bytes = self._num_envs * (3 * (observations.nbytes + actions.nbytes) + 32 * width + _BOOKKEEPING_BYTES)
        if steps * step_bytes > _SURELY_FITS and steps * step_bytes > (memory := resources.memory()).free:
            raise ValueError(
                f"{steps:,} steps of {self._num_envs:,} envs need about {resources.show_bytes(steps * step_bytes)}, and "
                f"{resources.show_bytes(memory.free)} of {resources.show_bytes(memory.limit)} ({memory.source}) is free: the "
                f"limit is {math.floor(memory.free / step_bytes):,} steps. Collect smaller batches, or use stream."
            )
        return steps

    def reset(self, seed: int | None) -> None:
        self._is_broken = True
        if seed is not None:
            # Whoever has to be replaced is replaced first, and so counts as having been there from the start.
            self._supervisor.run(dict.fromkeys(range(self._supervisor.size), SyncOnly()))
            restarts = tuple(worker.restarts for worker in self._supervisor.monitor.workers())
            self._reset_state = ResetState(seed, self._reset_state.seedings + 1, restarts, 0)
        self._supervisor.gather(self._ask(0))
        self._is_broken = False

    def collect(self, steps: int, version: PolicyVersion) -> Batch:
        return self._receive(self._ask(steps), version)

    def batches(
        self, steps: int, snapshot: Callable[[], PolicyVersion], instances: InstanceAdvice
    ) -> Generator[Batch, None, None]:
        supervisor, token = self._supervisor, object()
        pending: tuple[list[PendingRequest], PolicyVersion] | None = None

        def ask() -> tuple[list[PendingRequest], PolicyVersion]:
            version = snapshot()
            return self._ask(steps), version

        def advance() -> Batch:
            nonlocal pending
            if pending is None:
                self.refuse_if_streaming()
                self.stream = token
            batch = self._receive(*(pending or ask()))
            pending = ask()
            return batch

        try:
            while True:
                yield supervisor.call("stream", advance, total=steps * self._num_envs)
        except WorkerError as error:
            instances.advise(error)
            raise
        finally:
            if self.stream is token:
                self.stream, self.has_lost_batch = None, True
                try:
                    supervisor.cancel()
                except KeyboardInterrupt:  # Leaving a `for` loop runs this as a finaliser.
                    interrupts.repeat_soon()

    def refuse_if_streaming(self) -> None:
        if self.stream is not None:
            raise RuntimeError(
                "A stream is open on this pool, and its workers are busy with the next batch. Leave its loop first; "
                "or, if you keep the stream in a variable, call its close()."
            )

    def _ask(self, steps: int) -> list[PendingRequest]:
        supervisor, reset_state = self._supervisor, self._reset_state
        if self._is_broken or self.has_lost_batch:
            reset_state = dataclasses.replace(reset_state, breaks=reset_state.breaks + 1)
        self._reset_state, self._is_broken, self.has_lost_batch = reset_state, True, False
        task = Collect(reset_state, steps)
        return [supervisor.submit(index, task) for index in range(supervisor.size)]

    def _receive(self, requests: list[PendingRequest], version: PolicyVersion) -> Batch:
        fragments = [fragment for answer in self._supervisor.gather(requests) for fragment in answer]
        batch = Batch(fragments, self._flat_spaces, version.number)
        self._supervisor.monitor.add_scores(batch.episode_returns.tolist())
        self._check(batch, fragments)
        self._is_broken = False
        return batch

    def _check(self, batch: Batch, fragments: list[Fragment]) -> None:
        flat_space, envs = self._flat_spaces[0], range(self._num_envs)
        self._sender.check_engine(batch.observations, batch.extras.get("state"), flat_space)
        self._notices.give(anomalies.in_rewards(batch.rewards, envs))
        for fragment in fragments if any(leaf.is_discrete for leaf in flat_space.leaves) else ():
            finals = [part[None] for part in fragment.finals.observations]
            self._notices.give(anomalies.in_observations(flat_space, fragment.observations, envs))
            self._notices.give(anomalies.in_observations(flat_space, finals, fragment.finals.envs + envs.start))
            envs = envs[fragment.rewards.shape[1] :]
