"""Waits on a channel's pipe, and spins first where that is quicker than sleeping."""

from collections.abc import Callable
from time import perf_counter

from nbrollout.platform import scheduling

# The limits of one spin, in seconds. Without the upper one, a long wait would keep a CPU busy for nothing.
_SHORTEST_SPIN = 200e-6
_LONGEST_SPIN = 2e-3
# At most this many waits in a row go without spinning, so that it resumes if replies become quick again.
_MOST_SKIPS = 512


class SpinWaiter:
    """Polls for a short while before it sleeps, because waking a CPU can take longer than an env's step.

    It spins for a little longer than its owner has just worked, and yields the CPU to others all the while. Each time
    that a spin ends with no reply, it skips spinning for about four times as many waits as it did the time before.
    """

    def __init__(self, is_ready: Callable[[float], object], may_spin: bool) -> None:
        self._is_ready = is_ready
        self._may_spin = may_spin
        self._skips_left = 1
        self._penalty = 1
        self._woke_at = 0.0

    def wait(self, milliseconds: float) -> bool:
        is_ready = self._spin() or bool(self._is_ready(milliseconds))
        self._woke_at = perf_counter()
        return is_ready

    def _spin(self) -> bool:
        if self._skips_left:
            if self._may_spin:
                self._skips_left -= 1
            return False
        now = perf_counter()
        deadline = now + min(_SHORTEST_SPIN + (now - self._woke_at), _LONGEST_SPIN)
        while perf_counter() < deadline:
            if self._is_ready(0):
                if self._penalty > 0:
                    self._penalty -= 1
                return True
            scheduling.give_way()
        self._skips_left = self._penalty
        self._penalty = min(4 * self._penalty + 1, _MOST_SKIPS)
        return False
