"""The requester's end of one stream."""

from collections.abc import Callable
from dataclasses import replace

import trio

from gnusnode.chat.job import Answer, Delta
from gnusnode.errors import GnusError
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.network import Stream, StreamProtocol, Unreachable
from gnusnode.swarm.routing.messages import Ask, Refusal, Reply
from gnusnode.swarm.routing.translation import Unsupported, from_delta, from_done

STALL_S = 180.0  # a queue, a long prompt or a repair is silent, but not for ever
MAX_KEEP_ALIVES = 1000  # between two deltas
BACKOFF_S = {"busy": 1.0, "quota": 60.0, "unable": 10.0, "bad_request": 0.0}  # by refusal

Sink = Callable[[Delta], None]


class PeerRefused(GnusError):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.cause = refusal.cause if refusal.cause in BACKOFF_S else "unable"
        self.code = refusal.code


async def ask(
    network: PeerNetwork,
    peer_id: str,
    protocol: StreamProtocol,
    request: Ask,
    accepted: Callable[[], None],
    sink: Sink,
) -> Answer:
    """The answer's figures, after its deltas. Raises `Unreachable`, `BadPeer`, `PeerRefused`."""
    async with network.open(peer_id, protocol) as stream:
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


async def _next_reply(stream: Stream, accepted: Callable[[], None]) -> Reply:
    with trio.move_on_after(STALL_S):
        for _ in range(MAX_KEEP_ALIVES):
            reply = await stream.receive(Reply)
            if reply.refusal is None:
                accepted()
            if reply != Reply():
                return reply
    raise Unreachable("The peer has made no progress.")
