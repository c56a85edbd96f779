"""A running request, as trio sees it."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping

import trio

from gnusnode.constants import VerifierName
from gnusnode.engine.request import GenerationResult, TextChunk
from gnusnode.engine.sequence import Update

Verdicts = Mapping[VerifierName, bool]


class GenerationStream:
    """Iterate over it for the answer's pieces; then it has a `completion`.

    The model's thread never waits for a reader. Unread pieces pile up here, at most one a token.
    """

    completion: GenerationResult
    conclude: Callable[[Verdicts], None]
    """Let the node learn from the finished answer. Without this call it leaves no trace."""

    def __init__(self) -> None:
        self._updates: deque[Update] = deque()
        self._arrived = trio.Event()
        self._trio = trio.lowlevel.current_trio_token()

    def deliver(self, update: Update) -> None:
        """Called on the model's thread."""
        self._updates.append(update)
        self._trio.run_sync_soon(self._notify, idempotent=True)

    def __aiter__(self) -> AsyncIterator[TextChunk]:
        return self

    async def __anext__(self) -> TextChunk:
        await trio.lowlevel.checkpoint()
        while not self._updates:
            await self._arrived.wait()
            self._arrived = trio.Event()
        match self._updates.popleft():
            case TextChunk() as piece:
                return piece
            case GenerationResult() as completion:
                self.completion = completion
                raise StopAsyncIteration
            case error:
                raise error

    def _notify(self) -> None:
        self._arrived.set()
