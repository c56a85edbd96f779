"""The requester's end of one stream, and the answer that its deltas add up to."""

from collections.abc import Callable
from dataclasses import replace

import trio

from gnusnode.base.errors import GnusError
from gnusnode.inference.chat.job import Answer, CallDelta, Delta, Job
from gnusnode.inference.engine.request import Token
from gnusnode.inference.model.messages import ToolCall
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.network import Stream, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.routing.messages import (
    MAX_TOKENS,
    ROUTE,
    Refusal,
    RouteReply,
    RouteRequest,
    Unsupported,
    from_delta,
    from_done,
)

STALL_S = 180.0  # a queue, a long prompt or a repair is silent, but not for ever
MAX_KEEP_ALIVES = 1000  # between two deltas
BACKOFF_S = {"busy": 1.0, "quota": 60.0, "unable": 10.0, "bad_request": 0.0}  # by refusal
MAX_SIZE = 4_000_000  # of an answer
_OVERHEAD = 32  # of each part, so that empty ones count too

Sink = Callable[[Delta], None]


class PeerRefused(GnusError):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.cause = refusal.cause if refusal.cause in BACKOFF_S else "unable"
        self.code = refusal.code


async def ask(
    network: PeerNetwork,
    peer_id: str,
    request: RouteRequest,
    accepted: Callable[[], None],
    sink: Sink,
) -> Answer:
    """The answer's figures, after its deltas. Raises `Unreachable`, `BadPeer`, `PeerRefused`."""
    async with network.open(peer_id, ROUTE) as stream:
        if request.job.tenant not in stream.member.tenants:
            raise Unreachable(f"{peer_id} has not proved that it holds the tenant's key.")
        await stream.send(request)
        while True:
            reply = await _next_reply(stream, accepted)
            for delta in reply.deltas:
                sink(from_delta(delta))
            if reply.done is not None:
                try:
                    return replace(from_done(reply.done), node=peer_id)
                except Unsupported as error:
                    raise PeerRefused(Refusal("unable", str(error))) from None
            if reply.refusal is not None:
                break
    raise PeerRefused(reply.refusal)


async def _next_reply(stream: Stream, accepted: Callable[[], None]) -> RouteReply:
    with trio.move_on_after(STALL_S):
        for _ in range(MAX_KEEP_ALIVES):
            reply = await stream.receive(RouteReply)
            if reply.refusal is None:
                accepted()
            if reply != RouteReply():
                return reply
    raise Unreachable("The peer has made no progress.")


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
        # A node with no model does not know the tools that a named specialist carries.
        wanted = job.options.specialist
        named = job.model if wanted is None else wanted
        leaves_tools = isinstance(named, str) and "@" not in named and job.tool_choice == "auto"
        self._carrier = str(named).lower() if leaves_tools and not job.tools else None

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
        name = done.specialist.name.lower() if done.specialist else ""
        if calls and self._carrier and self._carrier.removesuffix(":latest") != name:
            raise BadPeer("a call of a tool that was not offered")
        done = replace(done, reasoning="".join(self._reasoning))
        return replace(done, content=content, calls=calls, tokens=tuple(self.tokens))

    def _extend(self, calls: list[ToolCall], part: CallDelta) -> None:
        offered = self._carrier or part.name in self._tools
        if part.index == len(calls) and part.id and part.name and offered:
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
