"""Tables and rates that stay small whatever peers send. No I/O."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

MAX_PEERS = 4096  # in any table that is keyed by peer


class Recent(OrderedDict[K, V]):
    """A dict that keeps only the entries most recently set."""

    def __init__(self, capacity: int = MAX_PEERS) -> None:
        super().__init__()
        self.capacity = capacity

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self.capacity:
            self.popitem(last=False)


class Rate:
    """A token bucket for each key. It holds a minute's worth."""

    def __init__(self, per_minute: float) -> None:
        self._per_minute = per_minute
        self._buckets: Recent[Hashable, tuple[float, float]] = Recent()

    def allows(self, key: Hashable, now: float, cost: float = 1) -> bool:
        left, then = self._buckets.get(key, (self._per_minute, now))
        left = min(self._per_minute, left + (now - then) * self._per_minute / 60)
        allowed = left >= cost
        self._buckets[key] = (left - cost if allowed else left, now)
        return allowed
