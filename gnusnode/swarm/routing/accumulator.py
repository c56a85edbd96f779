"""An answer put together from deltas, whoever wrote them. No I/O."""

from dataclasses import replace

from gnusnode.chat.job import Answer, CallDelta, Delta, Job
from gnusnode.engine.request import Token
from gnusnode.model.messages import ToolCall
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.routing.messages import MAX_TOKENS

MAX_SIZE = 4_000_000
_OVERHEAD = 32  # of each part, so that empty ones count too


class AnswerAccumulator:
    """A peer's answer so far. The client's stream and the verifiers both read from it."""

    def __init__(self, job: Job) -> None:
        self.tokens: list[Token] = []
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._size = 0
        self._limit = min(job.max_tokens or MAX_TOKENS, MAX_TOKENS)
        self._tools = {tool.name for tool in job.tools if job.tool_choice != "none"}

    def add(self, delta: Delta) -> None:
        """Raises `BadPeer`, and then nothing has been added."""
        size = self._size + _size(delta)
        if size > MAX_SIZE or len(self.tokens) + len(delta.tokens) > self._limit:
            raise BadPeer("an answer beyond its limit")
        calls = list(self._calls)
        for part in delta.calls:
            self._extend(calls, part)
        self._size, self._calls = size, calls
        self._content.append(delta.content)
        self._reasoning.append(delta.reasoning)
        self.tokens += delta.tokens

    def complete(self, done: Answer) -> Answer:
        content, calls = "".join(self._content), tuple(self._calls)
        done = replace(done, reasoning="".join(self._reasoning))
        return replace(done, content=content, calls=calls, tokens=tuple(self.tokens))

    def _extend(self, calls: list[ToolCall], part: CallDelta) -> None:
        if part.index == len(calls) and part.id and part.name and part.name in self._tools:
            calls.append(ToolCall(part.id, part.name, part.arguments))
        elif calls and part.index == len(calls) - 1 and part.id is None and part.name is None:
            calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + part.arguments)
        else:
            raise BadPeer("a tool call out of order, or of a tool that was not offered")


def _size(delta: Delta) -> int:
    parts = [len(delta.content) + len(delta.reasoning)]
    parts += [len(call.arguments) + len(call.id or "") for call in delta.calls]
    for token in delta.tokens:
        parts += [len(token.piece), *(len(piece) for piece, _ in token.top)]
    return sum(parts) + _OVERHEAD * len(parts)
