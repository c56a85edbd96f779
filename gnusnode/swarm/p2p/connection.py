"""One libp2p connection and its streams, with every failure turned into `Unreachable`."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import cast

import trio
from libp2p.abc import INetStream
from libp2p.connection_types import ConnectionType
from libp2p.custom_types import TProtocol
from libp2p.network.connection.swarm_connection import SwarmConn
from libp2p.utils.varint import encode_delim

from gnusnode.swarm.p2p.libp2p_patches import MEMBER_UNREAD_BYTES, PatchedYamux
from gnusnode.swarm.protocol.address import Address
from gnusnode.swarm.protocol.network import Unreachable, peer_timeout

NEGOTIATION_S = 10
HUNG_UP = "it hung up"
FULL = "it is full"


@contextmanager
def as_unreachable() -> Iterator[None]:
    """libp2p raises a dozen unrelated types for a peer that went away."""
    try:
        yield
    except Unreachable:
        raise
    except Exception as error:
        raise Unreachable(HUNG_UP) from error


class StreamPipe:
    """A `Pipe`. Leaving `async with` closes it, or resets it if something was raised."""

    def __init__(self, stream: INetStream) -> None:
        self.stream = stream

    async def read(self, count: int) -> bytes:
        data = bytearray()
        with as_unreachable():
            while len(data) < count:
                data += await self.stream.read(count - len(data))
        return bytes(data)

    async def write(self, data: bytes) -> None:
        with as_unreachable():
            await self.stream.write(data)

    async def __aenter__(self) -> "StreamPipe":
        return self

    async def __aexit__(self, raised: type[BaseException] | None, *_: object) -> None:
        await self.end(reset=raised is not None)

    async def end(self, reset: bool) -> None:
        with trio.move_on_after(1, shield=True), suppress(Exception):
            cast(PatchedYamux, self.stream.muxed_conn).discard_unread(self.stream)
            await (self.stream.reset() if reset else self.stream.close())


class PeerConnection:
    """A connection to one peer, before and after the handshake admits it."""

    def __init__(self, connection: SwarmConn) -> None:
        self.connection = connection
        self.peer_id = str(connection.muxed_conn.peer_id)
        self.opened_at = trio.current_time()
        self.dialled: Address | None = None  # where, if this node dialled it directly
        self.cause = HUNG_UP
        self.admitted = False
        self.settled = trio.Event()  # admitted, or never to be
        self.life = trio.CancelScope()
        self.gone = trio.Event()
        self._muxer = cast(PatchedYamux, connection.muxed_conn)

    @property
    def outbound(self) -> bool:
        return self._muxer.is_initiator

    @property
    def relayed(self) -> bool:
        return self._muxer.get_connection_type() == ConnectionType.RELAYED

    @property
    def staying(self) -> bool:
        """Not if one end is full, and has let the other in only to find other members."""
        return self.alive and self.life.deadline == math.inf

    @property
    def latency_ms(self) -> float | None:
        return self._muxer.latency_ms

    @property
    def alive(self) -> bool:
        return self.admitted and not self.life.cancel_called

    def quiet_s(self) -> float:
        return trio.current_time() - self._muxer.heard_at

    def admit(self) -> None:
        self.admitted = True
        self._muxer.max_unread = MEMBER_UNREAD_BYTES
        self.settled.set()

    def hang_up(self, cause: str, after_s: float = 0) -> None:
        if not self.life.cancel_called:
            self.cause = cause
            self.life.relative_deadline = after_s

    async def broken(self) -> None:
        await self._muxer.event_shutting_down.wait()

    async def new_stream(self, protocol: str) -> INetStream:
        with as_unreachable(), peer_timeout(NEGOTIATION_S):
            pipe = StreamPipe(await self.connection.new_stream())
            try:
                await _negotiate(pipe, protocol)
            except BaseException:
                await pipe.end(reset=True)
                raise
        pipe.stream.set_protocol(TProtocol(protocol))
        return pipe.stream

    @asynccontextmanager
    async def open(self, protocol: str) -> AsyncIterator[StreamPipe]:
        async with StreamPipe(await self.new_stream(protocol)) as pipe:
            yield pipe


async def _negotiate(pipe: StreamPipe, protocol: str) -> None:
    """multistream-select in one round trip. The library's client takes two."""
    header, proposal = encode_delim(b"/multistream/1.0.0"), encode_delim(protocol.encode())
    await pipe.write(header + proposal)
    # A refusal differs from an echo in its first byte, the length.
    agreed = await pipe.read(len(header) + 1) == header + proposal[:1]
    if not (agreed and await pipe.read(len(proposal) - 1) == proposal[1:]):
        raise Unreachable(f"it does not speak {protocol}")
