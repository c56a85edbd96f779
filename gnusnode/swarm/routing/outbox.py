"""The server's replies on one stream. Frames are costly, so deltas share them."""

from dataclasses import replace

import trio

from gnusnode.chat.job import Delta
from gnusnode.swarm.network import Stream
from gnusnode.swarm.routing.messages import KEEP_ALIVE_S, Reply


class Outbox:
    def __init__(self, stream: Stream, interval_s: float) -> None:
        self._stream = stream
        self._interval_s = interval_s
        self._deltas: list[Delta] = []
        self._last: Reply | None = None
        self._news, self._ended = trio.Event(), trio.Event()

    def put(self, *deltas: Delta) -> None:
        """With none, it tells the requester that its job was accepted."""
        self._deltas += deltas
        self._news.set()

    def end(self, last: Reply) -> None:
        self._last = last
        self._news.set()
        self._ended.set()

    async def deliver(self) -> None:
        """Sends until the last reply has gone. Raises `Unreachable`."""
        while True:
            with trio.move_on_after(KEEP_ALIVE_S):
                await self._news.wait()
            deltas, last = tuple(self._deltas), self._last
            self._deltas, self._news = [], trio.Event()
            await self._stream.send(replace(last or Reply(), deltas=deltas))
            if last is not None:
                return
            with trio.move_on_after(self._interval_s if deltas else 0):
                await self._ended.wait()
