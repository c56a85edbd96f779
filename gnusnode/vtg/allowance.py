"""A limit on bytes over time."""

from collections.abc import Callable

HOUR_S, DAY_S = 3600, 86_400
BURST = 0.25  # the share of a period's bytes that may be spent at once


class Allowance:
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
