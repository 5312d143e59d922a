"""Decides how often a watch draws, so that it costs training little. Frames are left out; the envs keep real time."""

from nbrollout.rollout.watched_envs import Glimpses
from nbrollout.runtime import resources

SHORTEST_SECONDS = 1 / 30
_LONGEST_SECONDS = 2.0
_BYTES_PER_SECOND = 1 << 20
_SHARE_OF_EACH_CPU = 0.05
_LEAST_SHARE_OF_A_CPU = 0.1
_SHARE_WHEN_IDLE = 0.7
_SMOOTHING = 0.2


class Pacer:
    """Measures what frames cost. A low priority alone would not do, since a container's CPU quota ignores it."""

    def __init__(self) -> None:
        busy_share = max(_SHARE_OF_EACH_CPU * resources.cpus(), _LEAST_SHARE_OF_A_CPU)
        self._busy_share = min(busy_share, _SHARE_WHEN_IDLE)
        self._worker_seconds: float | None = None
        self._cost = 0.0

    def seconds_per_frame(self, glimpses: Glimpses, kernel_seconds: float, *, is_pool_busy: bool) -> float:
        """Takes the latest frame, and the CPU time that the kernel has spent on it."""
        # A worker's first frame includes its start, which says nothing about the frames to come.
        if self._worker_seconds is not None and not glimpses.is_first:
            cost = glimpses.cpu_seconds - self._worker_seconds + kernel_seconds
            self._cost += _SMOOTHING * (cost - self._cost)
        self._worker_seconds = glimpses.cpu_seconds
        for_cpu = self._cost / (self._busy_share if is_pool_busy else _SHARE_WHEN_IDLE)
        for_network = sum(len(each.scene.picture) for each in glimpses.envs) / _BYTES_PER_SECOND
        return min(max(for_cpu, for_network, SHORTEST_SECONDS), _LONGEST_SECONDS)
