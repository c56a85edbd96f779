"""Holds requests during a reload, so that the services can be replaced and none is lost."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gnusnode.chat.job import Answer, Answerer, Delta, Job
from gnusnode.errors import Unavailable
from gnusnode.wakeup import Wakeup


class ReloadBarrier:
    """An `Answerer` that passes jobs to the current one, or makes them wait for the next."""

    def __init__(self) -> None:
        self._answerer: Answerer | None = None
        self._open = False
        self._running = 0
        self._changed = Wakeup()

    def open(self, answerer: Answerer | None) -> None:
        self._answerer, self._open = answerer, True
        self._changed.set()

    async def close(self) -> None:
        """Hold new requests, and wait for those under way."""
        self._open = False
        while self._running:
            await self._changed.wait()

    @asynccontextmanager
    async def answer(self, job: Job) -> AsyncIterator[AsyncIterator[Delta | Answer]]:
        while not self._open:
            await self._changed.wait()
        if self._answerer is None:
            raise Unavailable("This node has no model and no swarm to ask. Set model.name.")
        self._running += 1
        try:
            async with self._answerer.answer(job) as events:
                yield events
        finally:
            self._running -= 1
            self._changed.set()
