"""A limit on bytes over time."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

HOUR_S, DAY_S = 3600, 86_400
BURST = 0.25  # the share of a period's bytes that may be spent at once


class TokenBucket:
    """A token bucket whose burst and refill together come to `limit` in any one period."""

    def __init__(self, limit: float, period_s: float, clock: Callable[[], float]) -> None:
        self._most = self._left = BURST * limit
        self._rate = (1 - BURST) * limit / period_s
        self._clock = clock
        self._asked = clock()

    @property
    def left(self) -> float:
        now = self._clock()
        self._left = min(self._left + (now - self._asked) * self._rate, self._most)
        self._asked = now
        return self._left

    def spend(self, amount: float) -> None:
        """It may go into debt, which is paid off before anything more is allowed."""
        self._left = self.left - amount

    def resume(self, left: float) -> None:
        """Go on from an earlier run. Time spent switched off earns nothing, as no clock is sure."""
        self._left = min(max(left, -self._most), self._most)

    def wait_s(self, amount: float) -> float:
        """How long until `amount` is there, or as much of it as ever will be."""
        lacking = min(amount, self._most) - self.left
        return max(lacking, 0) / self._rate if self._rate else float("inf")


K = TypeVar("K")
V = TypeVar("V")

MAX_PEERS = 4096  # in any table that is keyed by peer


class LruDict(OrderedDict[K, V]):
    """A dict that keeps only the entries most recently set."""

    def __init__(self, capacity: int = MAX_PEERS) -> None:
        super().__init__()
        self.capacity = capacity

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self.capacity:
            self.popitem(last=False)


class RateLimiter:
    """A token bucket for each key. It holds a minute's worth."""

    def __init__(self, per_minute: float) -> None:
        self._per_minute = per_minute
        self._buckets: LruDict[Hashable, tuple[float, float]] = LruDict()

    def allows(self, key: Hashable, now: float, cost: float = 1) -> bool:
        left, then = self._buckets.get(key, (self._per_minute, now))
        left = min(self._per_minute, left + (now - then) * self._per_minute / 60)
        allowed = left >= cost
        self._buckets[key] = (left - cost if allowed else left, now)
        return allowed
