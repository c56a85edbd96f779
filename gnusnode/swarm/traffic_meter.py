"""Counts swarm traffic, and holds it to the monthly cap.

A tenth of the cap may go at once, and the rest accrues evenly while the node runs. So no span of
30 days exceeds the cap, whichever day the bill starts on and whatever the clock says.
"""

import math
import time
from collections.abc import Callable

from gnusnode.base.constants import MB
from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.base.limits import DAY_S, TokenBucket

MONTH_S = 30 * DAY_S
BURST = 0.1  # of the cap
STEP = 0.02  # of the burst: how far the stored balance may lag, and so what a crash forfeits
RESUME = 0.1  # of the burst: the balance at which reconnecting is worth the handshakes
# Mobile operators bill for headers too: IPv4 and TCP, on each packet and on its acknowledgement.
HEADER_BYTES = 52
PACKET_BYTES = 1400


def on_the_wire(payload: int) -> int:
    return payload + 2 * HEADER_BYTES * max(1, math.ceil(payload / PACKET_BYTES))


class TrafficMeter:
    """Byte counters, and a token bucket for the cap whose balance survives restarts."""

    def __init__(
        self, home: Home, cap_mb: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.sent = 0
        self.received = 0
        self._record = VersionedJsonFile(home.path / "traffic.json", dict[str, int])
        self._saved = math.inf
        self._bucket = None if cap_mb is None else TokenBucket(cap_mb * MB, MONTH_S, clock, BURST)
        if self._bucket and "balance" in (stored := self._record.read() or {}):
            self._bucket.resume(stored["balance"])

    @property
    def balance(self) -> float:
        """Bytes that may be sent or received now."""
        return self._bucket.left if self._bucket else math.inf

    @property
    def exhausted(self) -> bool:
        return self.balance <= 0

    @property
    def near_cap(self) -> bool:
        return self._bucket is not None and self.balance < self._bucket.capacity / 2

    @property
    def wait_s(self) -> float:
        """How long to stay offline."""
        return self._bucket.wait_s(self._bucket.capacity * RESUME) if self._bucket else 0

    def count(self, sent: int = 0, received: int = 0) -> None:
        self.sent += sent
        self.received += received
        if self._bucket:
            self._bucket.spend(sent + received)
            step = self._bucket.capacity * STEP
            if abs(self.balance - self._saved) > step:
                self.save(margin=step)

    def save(self, margin: float = 0) -> None:
        if self._bucket:
            self._saved = self.balance
            self._record.write({"balance": int(self._saved - margin)})
