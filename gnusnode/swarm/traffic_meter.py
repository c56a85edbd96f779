"""Counts swarm traffic, and holds it to the monthly cap.

A tenth of the cap may go at once, and the rest accrues evenly while the node runs. So no span of
30 days exceeds the cap, whichever day the bill starts on and whatever the clock says.
"""

import math
import time
from collections.abc import Callable

from gnusnode.constants import MB
from gnusnode.home import Home, VersionedJsonFile

MONTH_S = 30 * 86_400
BURST = 0.1  # of the cap
STEP = 0.02  # of the burst: how far the stored balance may lag, and so what a crash forfeits
RESUME = 0.1  # of the burst: enough to be worth the handshakes
# Carriers bill for headers too: IPv4 and TCP, on each packet and on its acknowledgement.
HEADER_BYTES = 52
PACKET_BYTES = 1400


def on_the_wire(payload: int) -> int:
    return payload + 2 * HEADER_BYTES * max(1, math.ceil(payload / PACKET_BYTES))


class TrafficMeter:
    def __init__(
        self, home: Home, cap_mb: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.sent = 0
        self.received = 0
        self._capped = cap_mb is not None
        self._burst = (cap_mb or 0) * MB * BURST
        self._per_second = (cap_mb or 0) * MB * (1 - BURST) / MONTH_S
        self._record = VersionedJsonFile(home.path / "traffic.json", 1)
        self._clock = clock
        self._then = clock()
        stored = (self._record.read() or {}).get("balance") if self._capped else None
        self._balance = min(stored, self._burst) if isinstance(stored, int) else self._burst
        self._saved = math.inf

    @property
    def balance(self) -> float:
        """Bytes that may go now."""
        if not self._capped:
            return math.inf
        now = self._clock()
        self._balance = min(self._burst, self._balance + (now - self._then) * self._per_second)
        self._then = now
        return self._balance

    @property
    def exhausted(self) -> bool:
        return self.balance <= 0

    @property
    def near_cap(self) -> bool:
        return self.balance < self._burst / 2

    @property
    def wait_s(self) -> float:
        """How long to stay offline."""
        short = self._burst * RESUME - self.balance
        return short / self._per_second if short > 0 else 0

    def count(self, sent: int = 0, received: int = 0) -> None:
        self.sent += sent
        self.received += received
        if self._capped:
            self._balance = self.balance - sent - received
            if abs(self._balance - self._saved) > self._burst * STEP:
                self.save(margin=self._burst * STEP)

    def save(self, margin: float = 0) -> None:
        if self._capped:
            self._saved = self.balance
            self._record.write({"balance": int(self._saved - margin)})
