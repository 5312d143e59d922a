"""Limits how often something is printed or drawn."""

from time import monotonic


class RateLimiter:
    """A token bucket: it allows `burst` events at once, and `per_second` events on average after that."""

    def __init__(self, per_second: float, burst: int = 1) -> None:
        self._per_second = per_second
        self._burst = burst
        self._tokens = float(burst)
        self._counted_at = monotonic()

    def allows(self) -> bool:
        """Returns whether an event may happen now, and if so counts it."""
        now = monotonic()
        tokens = min(self._burst, self._tokens + (now - self._counted_at) * self._per_second)
        is_allowed = tokens >= 1
        self._tokens = tokens - 1 if is_allowed else tokens
        self._counted_at = now
        return is_allowed
