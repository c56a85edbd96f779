"""The requester's end of one stream."""

from collections.abc import Callable
from dataclasses import replace

import trio

from gnusnode.chat.job import Answer, Delta, Job
from gnusnode.errors import GnusError
from gnusnode.swarm.protocol import wire
from gnusnode.swarm.protocol.network import Network, Stream, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.routing.messages import ROUTE, Ask, Refusal, Reply

STALL_S = 180.0  # a queue, a long prompt or a repair is silent, but not for ever
MAX_KEEP_ALIVES = 1000  # between two deltas

Sink = Callable[[Delta], None]


class PeerRefused(GnusError):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.cause, self.code = refusal.cause, refusal.code


def travels(job: Job) -> bool:
    """Whether a peer would find the job well formed. One that is not must not cost us standing."""
    try:
        wire.decode(wire.encode(Ask(job, "0" * 128)), Ask, ROUTE.max_bytes // 2)  # half for resume
    except (BadPeer, ValueError, OverflowError, RecursionError):
        return False
    return True


async def ask(
    network: Network,
    peer_id: str,
    request: Ask,
    accepted: Callable[[], None],
    sink: Sink,
) -> Answer:
    """The answer's figures, after its deltas. Raises `Unreachable`, `BadPeer`, `PeerRefused`."""
    async with network.open(peer_id, ROUTE) as stream:
        if request.job.tenant not in stream.member.tenants:
            raise Unreachable(f"{peer_id} has not proved that it holds the tenant's key.")
        await stream.send(request)
        while True:
            reply = await _next_news(stream, accepted)
            for delta in reply.deltas:
                sink(delta)
            if reply.done is not None:
                return replace(reply.done, node=peer_id)
            if reply.refusal is not None:
                break
    raise PeerRefused(reply.refusal)


async def _next_news(stream: Stream, accepted: Callable[[], None]) -> Reply:
    with trio.move_on_after(STALL_S):
        for _ in range(MAX_KEEP_ALIVES):
            reply = await stream.receive(Reply)
            if reply.refusal is None:
                accepted()
            if reply != Reply():
                return reply
    raise Unreachable("The peer has made no progress.")
