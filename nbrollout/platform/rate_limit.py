"""Limits how often something is printed or drawn, in the notebook and in workers."""

from time import monotonic


class RateLimiter:
    """A token bucket: it allows `burst` events at once, and `per_second` events on average after that."""

    def __init__(self, per_second: float, burst: int = 1) -> None:
        self._per_second, self._burst = per_second, burst
        self._tokens, self._counted_at = float(burst), monotonic()

    def allows(self) -> bool:
        """Returns whether an event may happen now, and if so counts it."""
        now = monotonic()
        tokens = min(self._burst, self._tokens + (now - self._counted_at) * self._per_second)
        self._tokens, self._counted_at = tokens - (tokens >= 1), now
        return tokens >= 1
