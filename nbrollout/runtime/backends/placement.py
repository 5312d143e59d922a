"""Has a local worker wake on the CPU that its request names.

The worker is held to that CPU only from the sending until it has read the request. It is never held while it is idle or
at work, since the threads and processes that the user's code starts would inherit that for good.

This is a shortcut. In a virtual machine with two cores, after a pause, it makes `collect(1)` on 8 CartPoles 1.27 times
as fast (`python -m benchmarks shortcuts`). After calls that have long kept both cores busy, it gains next to nothing.
"""

import os

from nbrollout.platform import scheduling
from nbrollout.worker.protocol import Packet


class Placement:
    """Places one worker, and the notebook's thread that reads its replies."""

    def __init__(self) -> None:
        self.pid: int | None = None
        """The worker's, while it is ready. Without it, no worker is held."""
        self._latest: tuple[int, tuple[int, ...]] = 0, ()
        """The number of the latest request, and the CPUs that the worker had before it was held for that."""
        self._worker_cpu: int | None = None
        self._reader_cpu: int | None = None

    def hold_for(self, request: Packet) -> Packet:
        """Holds the worker to its CPU, and returns the request with which it undoes that."""
        # After an interrupt a request is sent again, when the worker may be held already, or at work on it.
        if request.number != self._latest[0]:
            self._hold(request.number, request.wake_on)
        usual = self._latest[1]
        return request._replace(usual_cpus=usual) if usual else request

    def _hold(self, number: int, cpu: int | None) -> None:
        pid = self.pid
        if pid is None or cpu is None or cpu not in (usual := scheduling.cpus_of(pid)):
            self._latest = number, ()
            self._worker_cpu = None
        else:
            self._latest = number, usual  # This comes first, so that no interrupt can lose them.
            self._worker_cpu = cpu
            scheduling.set_cpus([cpu], pid)

    def follow_worker(self) -> None:
        """Has the calling thread wait on the worker's CPU, which is free as soon as the worker has replied."""
        cpu = self._worker_cpu
        if cpu != self._reader_cpu:
            self._reader_cpu = cpu
            scheduling.set_cpus(scheduling.cpus_of(os.getpid()) if cpu is None else [cpu])
