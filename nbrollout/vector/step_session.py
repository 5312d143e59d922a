"""A worker's end of the shared memory channel: one task that serves requests for as long as they keep coming."""

from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from nbrollout.core.task import WorkerContext
from nbrollout.envs.tasks import EnvTask
from nbrollout.vector.channel import END, REPLY, REQUEST
from nbrollout.vector.spin_waiter import SpinWaiter
from nbrollout.vector.worker import StepResult, VectorWorker

IDLE_MILLISECONDS = 50
"""A session ends after this long without a request, so that waiting is never mistaken for hanging.
Starting a new one costs about 1% of this time."""


class SharedStep(NamedTuple):
    """A step whose actions are in shared memory. It fits in a `REQUEST`, so nothing is pickled."""

    number: int
    delivered: int
    slot: int
    action_type: int

    def run(self, context: WorkerContext) -> StepResult | None:
        worker = context.state
        return worker.step(self.number, self.delivered, self.slot, worker.shared_actions(self.action_type))


@dataclass(frozen=True)
class OversizedReply:
    """A result too large for the mailbox, which ends the session and goes back as its result."""

    result: object


@dataclass(frozen=True)
class StepSession(EnvTask):
    """Runs the tasks that come through the channel, until it is told to end or none has come for a while.

    To the supervisor this is one request like any other, so timeouts, output, errors and restarts work as usual.
    """

    first: int
    """Requests with lower numbers were abandoned, and may still be in the pipe."""
    may_spin: bool

    def run_on(self, worker: VectorWorker) -> OversizedReply | None:
        channel = worker.channel
        assert channel is not None
        context = worker.context
        stats = worker.stats
        waiter = SpinWaiter(channel.is_ready, self.may_spin)
        due = self.first
        try:
            while waiter.wait(IDLE_MILLISECONDS):
                number, size, *fields = REQUEST.unpack(channel.incoming.read(REQUEST.size))
                if number < due:
                    continue
                if size == END:
                    break
                due = number + 1
                result = (channel.take(size) if size else SharedStep(*fields)).run(context)
                if result is None:
                    channel.outgoing.write(REPLY.pack(number, 0))
                    continue
                began = perf_counter()
                result_size = channel.put(result, "the result")
                if result_size is None:
                    return OversizedReply(result)
                stats.transfer_seconds += perf_counter() - began
                channel.outgoing.write(REPLY.pack(number, result_size))
            return None
        finally:
            channel.outgoing.write(REPLY.pack(self.first, END))
