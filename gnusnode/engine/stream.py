"""A running request, as trio sees it."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping

import trio

from gnusnode.constants import VerifierName
from gnusnode.engine.request import GenerationResult, TextChunk
from gnusnode.engine.sequence import Update
from gnusnode.wakeup import Wakeup

Verdicts = Mapping[VerifierName, bool]


class UpdateQueue:
    """A queue from the model's thread to trio.

    The model's thread never waits for a reader. Unread updates pile up, at most one a token.
    """

    def __init__(self) -> None:
        self._updates: deque[Update] = deque()
        self._arrived = Wakeup()
        self._trio = trio.lowlevel.current_trio_token()

    def put(self, update: Update) -> None:
        self._updates.append(update)
        self._trio.run_sync_soon(self._arrived.set, idempotent=True)

    async def get(self) -> Update:
        await trio.lowlevel.checkpoint()
        while not self._updates:
            await self._arrived.wait()
        return self._updates.popleft()


class GenerationStream:
    """The chunks of one answer. After the last of them, it has a `completion`."""

    completion: GenerationResult

    def __init__(
        self, updates: UpdateQueue, finish: Callable[[GenerationResult, Verdicts], None]
    ) -> None:
        self._updates = updates
        self._finish = finish

    def __aiter__(self) -> AsyncIterator[TextChunk]:
        return self

    async def __anext__(self) -> TextChunk:
        match await self._updates.get():
            case TextChunk() as chunk:
                return chunk
            case GenerationResult() as completion:
                self.completion = completion
                raise StopAsyncIteration
            case error:
                raise error

    def conclude(self, verdicts: Verdicts) -> None:
        """Let the node learn from the finished answer. Without this call it leaves no trace."""
        self._finish(self.completion, verdicts)
