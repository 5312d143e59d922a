"""`collect`, `reset` and `stream`, as the notebook sees them through."""

import dataclasses
import math
from collections.abc import Callable, Generator

from nbrollout import checks, interrupts
from nbrollout.driver.notices import Notices
from nbrollout.errors import WorkerError
from nbrollout.policy.sender import PolicySender, PolicyVersion
from nbrollout.rollout import anomalies
from nbrollout.rollout.batch import Batch
from nbrollout.rollout.collector import Course
from nbrollout.rollout.instances import Instances
from nbrollout.rollout.tape import Piece
from nbrollout.rollout.tasks import Collect, Nothing
from nbrollout.runtime import limits
from nbrollout.runtime.seat import Ticket
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.spaces import Layout

_SURELY_FITS = 16 << 20
_BOOKKEEPING_BYTES = 150
"""Per row: a reward, flags, and a share of a step's Python objects."""


class Collecting:
    def __init__(
        self,
        supervisor: Supervisor,
        layouts: tuple[Layout, Layout],
        num_envs: int,
        seed: int,
        notices: Notices,
        sender: PolicySender,
    ) -> None:
        self._sender = sender
        self._supervisor, self._layouts, self._num_envs, self._notices = supervisor, layouts, num_envs, notices
        self._course = Course(seed, 0, (0,) * supervisor.size, 0)
        self._is_broken = False
        """True from when a batch is asked for until it is delivered. If it never is, the envs must start afresh."""
        self.has_lost_batch = False
        """Set when a finished batch may not have reached the caller, which likewise leaves a gap."""
        self.stream: object | None = None

    def checked_steps(self, steps: int, version: PolicyVersion | None) -> int:
        steps = checks.count("steps", steps)
        observations, actions = self._layouts
        width = version.plan.sampler.noise_width if version and version.plan else 0
        # The workers' copy, the one that arrives and the batch's own are all there at one moment.
        step_bytes = self._num_envs * (3 * (observations.nbytes + actions.nbytes) + 32 * width + _BOOKKEEPING_BYTES)
        if steps * step_bytes > _SURELY_FITS and steps * step_bytes > (memory := limits.memory()).free:
            raise ValueError(
                f"{steps:,} steps of {self._num_envs:,} envs need about {limits.show_bytes(steps * step_bytes)}, and "
                f"{limits.show_bytes(memory.free)} of {limits.show_bytes(memory.limit)} ({memory.source}) is free: the "
                f"limit is {math.floor(memory.free / step_bytes):,} steps. Collect smaller batches, or use stream."
            )
        return steps

    def reset(self, seed: int | None) -> None:
        self._is_broken = True
        if seed is not None:
            # Whoever has to be replaced is replaced first, and so counts as having been there from the start.
            self._supervisor.run(dict.fromkeys(range(self._supervisor.size), Nothing()))
            restarts = tuple(worker.restarts for worker in self._supervisor.monitor.workers())
            self._course = Course(seed, self._course.seedings + 1, restarts, 0)
        self._supervisor.gather(self._ask(0))
        self._is_broken = False

    def collect(self, steps: int, version: PolicyVersion) -> Batch:
        return self._receive(self._ask(steps), version)

    def batches(
        self, steps: int, snapshot: Callable[[], PolicyVersion], instances: Instances
    ) -> Generator[Batch, None, None]:
        supervisor, token = self._supervisor, object()
        pending: tuple[list[Ticket], PolicyVersion] | None = None

        def ask() -> tuple[list[Ticket], PolicyVersion]:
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

    def _ask(self, steps: int) -> list[Ticket]:
        supervisor, course = self._supervisor, self._course
        if self._is_broken or self.has_lost_batch:
            course = dataclasses.replace(course, breaks=course.breaks + 1)
        self._course, self._is_broken, self.has_lost_batch = course, True, False
        task = Collect(course, steps)
        return [supervisor.submit(index, task) for index in range(supervisor.size)]

    def _receive(self, tickets: list[Ticket], version: PolicyVersion) -> Batch:
        pieces = [piece for answer in self._supervisor.gather(tickets) for piece in answer]
        batch = Batch(pieces, self._layouts, version.number)
        self._supervisor.monitor.add_returns(batch.episode_returns.tolist())
        self._check(batch, pieces)
        self._is_broken = False
        return batch

    def _check(self, batch: Batch, pieces: list[Piece]) -> None:
        layout, envs = self._layouts[0], range(self._num_envs)
        self._sender.check_engine(batch.observations, batch.extras.get("state"), layout)
        self._notices.give(anomalies.in_rewards(batch.rewards, envs))
        for piece in pieces if any(leaf.is_discrete for leaf in layout.leaves) else ():
            finals = [part[None] for part in piece.finals.observations]
            self._notices.give(anomalies.in_observations(layout, piece.observations, envs))
            self._notices.give(anomalies.in_observations(layout, finals, piece.finals.envs + envs.start))
            envs = envs[piece.rewards.shape[1] :]
