"""A token bucket."""

from covey.protocol.hlc import SECOND_MS


class TokenBucket:
    """Holds up to `capacity` tokens, and refills at `per_second`."""

    def __init__(self, capacity: int, *, per_second: int, now: int) -> None:
        self._capacity = capacity
        self._per_second = per_second
        self._tokens = float(capacity)
        self._refilled_at = now

    def has_tokens(self, cost: int, now: int) -> bool:
        refill = max(0, now - self._refilled_at) * self._per_second / SECOND_MS
        self._tokens, self._refilled_at = min(self._capacity, self._tokens + refill), now
        return self._tokens >= cost

    def try_consume(self, cost: int, now: int) -> bool:
        if has_enough := self.has_tokens(cost, now):
            self._tokens -= cost
        return has_enough
