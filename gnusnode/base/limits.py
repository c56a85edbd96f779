"""Rate limits, quotas, back-off and a bounded dict."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

HOUR_S, DAY_S = 3600, 86_400
BURST = 0.25  # the share of a period's limit that may be spent at once
WINDOW_SLOTS = 60


class TokenBucket:
    """A token bucket whose burst and refill together come to `limit` in any one period.

    capacity = burst * limit, and rate = (1 - burst) * limit / period_s. It starts full.
    """

    def __init__(
        self, limit: float, period_s: float, clock: Callable[[], float], burst: float = BURST
    ) -> None:
        self.capacity = self._left = burst * limit
        self._rate = (1 - burst) * limit / period_s
        self._clock = clock
        self._asked = clock()

    @property
    def left(self) -> float:
        now = self._clock()
        self._left = min(self._left + (now - self._asked) * self._rate, self.capacity)
        self._asked = now
        return self._left

    def spend(self, amount: float) -> None:
        """It may go into debt, which is paid off before anything more is allowed."""
        self._left = self.left - amount

    def resume(self, left: float) -> None:
        """Restore a saved balance. Downtime earns nothing, since the wall clock may be wrong."""
        self._left = min(max(left, -self.capacity), self.capacity)

    def wait_s(self, amount: float) -> float:
        """How long until `amount` is available, or the bucket is full."""
        lacking = min(amount, self.capacity) - self.left
        return max(lacking, 0) / self._rate if self._rate else math.inf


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
    """A token bucket for each key. Each holds a minute's worth, and refills in a minute."""

    def __init__(self, per_minute: float) -> None:
        self._per_minute = per_minute
        self._buckets: LruDict[Hashable, TokenBucket] = LruDict()
        self._now = 0.0

    def allows(self, key: Hashable, now: float, cost: float = 1) -> bool:
        self._now = now
        bucket = self._buckets[key] = self._buckets.get(key) or TokenBucket(
            2 * self._per_minute, 60, lambda: self._now, burst=0.5
        )
        if allowed := bucket.left >= cost:
            bucket.spend(cost)
        return allowed


class Backoff:
    """The waits between tries: `first_s`, then twice as long each time, up to `last_s`."""

    def __init__(self, first_s: float, last_s: float) -> None:
        self._first_s, self._last_s = first_s, last_s
        self._wait_s, self.tries = first_s, 0

    def next_s(self) -> float:
        wait_s = self._wait_s
        self._wait_s = min(2 * wait_s, self._last_s)
        self.tries += 1
        return wait_s

    def reset(self) -> None:
        self._wait_s, self.tries = self._first_s, 0


FIRST_RETRY_S, LAST_RETRY_S = 0.5, 3600.0
MAX_FAILURES = 14  # in a row. Then it is called only if it is added again


class RetryQueue:
    """Peers that are due a call, with exponential backoff after failures."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._due: LruDict[str, float] = LruDict()
        self._failures: LruDict[str, Backoff] = LruDict()

    @property
    def next_at(self) -> float:
        return min(self._due.values(), default=math.inf)

    def add(self, peer: str, delay_s: float = 0) -> None:
        """It never brings a call forward, so a failing peer cannot shorten its backoff."""
        if peer not in self._due:
            self._due[peer] = self._clock() + delay_s

    def take(self) -> str | None:
        """The peer that has been due longest."""
        if self.next_at > self._clock():
            return None
        peer = min(self._due, key=self._due.__getitem__)
        del self._due[peer]
        return peer

    def failed(self, peer: str) -> None:
        failures = self._failures.get(peer) or Backoff(FIRST_RETRY_S, LAST_RETRY_S)
        self._due.pop(peer, None)
        if failures.tries < MAX_FAILURES:
            self._failures[peer] = failures
            self.add(peer, failures.next_s())

    def succeeded(self, peer: str) -> None:
        self._failures.pop(peer, None)

    def drop(self, peer: str) -> None:
        self._due.pop(peer, None)
        self._failures.pop(peer, None)


class SlidingWindow:
    """A quota over the last `period_s`, in all and for each key. It moves in 1/60 of a period."""

    def __init__(self, limit: int, period_s: float, per_key: float = math.inf) -> None:
        self._limit, self._per_key = limit, per_key
        self._slot_s = period_s / WINDOW_SLOTS
        self._spent: dict[float, Counter[Hashable]] = {}  # by slot

    def left(self, now: float, key: Hashable = None) -> float:
        expired = now // self._slot_s - WINDOW_SLOTS
        self._spent = {slot: spent for slot, spent in self._spent.items() if slot > expired}
        in_all = sum(spent.total() for spent in self._spent.values())
        by_key = sum(spent[key] for spent in self._spent.values())
        return min(self._limit - in_all, self._per_key - by_key)

    def spend(self, amount: int, now: float, key: Hashable = None) -> None:
        self._spent.setdefault(now // self._slot_s, Counter())[key] += amount

    def allows(self, key: Hashable, now: float) -> bool:
        """Spends one, if one is left."""
        if allowed := self.left(now, key) >= 1:
            self.spend(1, now, key)
        return allowed
