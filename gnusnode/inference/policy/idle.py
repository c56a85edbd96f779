"""Work that must never slow a request."""

import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

# Called every few milliseconds of work, or more often. It may block, or raise to abandon the work.
Pause = Callable[[], None]


def no_pause() -> None:
    """The `Pause` of work that nothing interrupts."""


T = TypeVar("T")

SETTLE_S = 0.05  # of idleness before work starts, since one request often follows another


class IdleRunner:
    """A runner of work on a thread, only while the node is idle and within a share of one core."""

    def __init__(
        self,
        idle: Callable[[], bool],
        wait_idle: Callable[[], Awaitable[None]],
        share: float,
        burst_s: float,
    ) -> None:
        self._idle, self._wait_idle = idle, wait_idle
        self._share, self._burst_s = share, burst_s
        self._ready_at = -math.inf

    async def do(self, work: Callable[[Pause], T]) -> T:
        await trio.sleep_until(self._ready_at)
        await self._settle()
        result, cpu_s = await trio.to_thread.run_sync(self._timed, work, thread_name="policy")
        saved_since = max(self._ready_at, trio.current_time() - self._burst_s)
        self._ready_at = saved_since + cpu_s / self._share
        return result

    def _timed(self, work: Callable[[Pause], T]) -> tuple[T, float]:
        began = time.thread_time()
        return work(self._pause), time.thread_time() - began

    def _pause(self) -> None:
        trio.from_thread.check_cancelled()
        if not self._idle():
            trio.from_thread.run(self._settle)

    async def _settle(self) -> None:
        while True:
            await self._wait_idle()
            await trio.sleep(SETTLE_S)
            if self._idle():
                return
