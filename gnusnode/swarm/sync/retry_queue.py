"""Which peers to call, and when to try again. No I/O."""

import math
from collections.abc import Callable

from gnusnode.limits import Backoff, LruDict

MAX_PEERS = 256
FIRST_RETRY_S, LAST_RETRY_S = 0.5, 3600.0
MAX_FAILURES = 14  # in a row. Then it is called only after it sends a notice or rejoins


class RetryQueue:
    """Peers that are due a call, with exponential backoff after failures."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._due: LruDict[str, float] = LruDict(MAX_PEERS)
        self._failures: LruDict[str, Backoff] = LruDict(MAX_PEERS)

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
