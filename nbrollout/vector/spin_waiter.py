"""Waits on a channel's pipe, in the notebook or in a worker, and spins first where that is quicker."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from nbrollout.platform import system

_SHORTEST_SPIN, _LONGEST_SPIN = 200e-6, 2e-3
_MOST_SKIPS = 512


class SpinWaiter:
    """Polls for a short while before it sleeps, because waking a CPU can take longer than an env's step.

    It spins for a little longer than its owner has just worked, and yields the CPU to others all the while. Each time
    that spinning was in vain, it goes without for four times as long as the time before.
    """

    def __init__(self, is_ready: Callable[[float], Any], may_spin: bool) -> None:
        self._is_ready, self._may_spin = is_ready, may_spin
        self._skips_left = self._penalty = 1
        self._woke_at = 0.0

    def wait(self, milliseconds: float) -> bool:
        is_ready = self._spin() or bool(self._is_ready(milliseconds))
        self._woke_at = perf_counter()
        return is_ready

    def _spin(self) -> bool:
        if self._skips_left:
            self._skips_left -= self._may_spin
            return False
        now = perf_counter()
        deadline = now + min(_SHORTEST_SPIN + (now - self._woke_at), _LONGEST_SPIN)
        while perf_counter() < deadline:
            if self._is_ready(0):
                self._penalty -= self._penalty > 0
                return True
            system.give_way()
        self._skips_left, self._penalty = self._penalty, min(4 * self._penalty + 1, _MOST_SKIPS)
        return False
