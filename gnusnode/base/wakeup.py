"""How a task sleeps until it has work."""

import math

import trio


class Wakeup:
    """An event that clears itself. `set` wakes every task that waits, or else the next to wait."""

    def __init__(self) -> None:
        self._event = trio.Event()

    def set(self) -> None:
        self._event.set()

    def is_set(self) -> bool:
        return self._event.is_set()

    async def wait(self, timeout_s: float = math.inf) -> None:
        await self.wait_until(trio.current_time() + timeout_s)

    async def wait_until(self, deadline: float) -> None:
        event = self._event
        with trio.move_on_at(deadline):
            await event.wait()
        if event.is_set() and event is self._event:  # another waiter may have cleared it
            self._event = trio.Event()
