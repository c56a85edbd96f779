"""One libp2p connection and its streams, with every failure turned into `Unreachable`."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import cast

import trio
from libp2p.abc import INetStream
from libp2p.custom_types import TProtocol
from libp2p.network.connection.swarm_connection import SwarmConn
from libp2p.protocol_muxer.exceptions import MultiselectClientError
from libp2p.protocol_muxer.multiselect_client import MultiselectClient
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator

from gnusnode.swarm.frames import patience
from gnusnode.swarm.network import Unreachable
from gnusnode.swarm.p2p.cures import MEMBER_UNREAD_BYTES, Muxer

NEGOTIATION_S = 10


@contextmanager
def over_the_wire() -> Iterator[None]:
    """libp2p raises a dozen unrelated types for a peer that went away."""
    try:
        yield
    except Unreachable:
        raise
    except Exception as error:
        raise Unreachable("it hung up") from error


class StreamPipe:
    """A `Pipe`. Leaving `async with` closes it, or resets it if something was raised."""

    def __init__(self, stream: INetStream) -> None:
        self.stream = stream

    async def read(self, count: int) -> bytes:
        data = bytearray()
        with over_the_wire():
            while len(data) < count:
                data += await self.stream.read(count - len(data))
        return bytes(data)

    async def write(self, data: bytes) -> None:
        with over_the_wire():
            await self.stream.write(data)

    async def __aenter__(self) -> "StreamPipe":
        return self

    async def __aexit__(self, raised: type[BaseException] | None, *_: object) -> None:
        with trio.move_on_after(1, shield=True), suppress(Exception):
            cast(Muxer, self.stream.muxed_conn).discard_unread(self.stream)
            await (self.stream.reset() if raised else self.stream.close())


class Link:
    def __init__(self, connection: SwarmConn) -> None:
        self.connection = connection
        self.peer_id = str(connection.muxed_conn.peer_id)
        self.opened_at = trio.current_time()
        self.cause = "it hung up"
        self.admitted = False
        self.settled = trio.Event()  # admitted, or never to be
        self.life = trio.CancelScope()
        self.gone = trio.Event()
        self._muxer = cast(Muxer, connection.muxed_conn)

    @property
    def outbound(self) -> bool:
        return self._muxer.is_initiator

    @property
    def latency_ms(self) -> float | None:
        return self._muxer.latency_ms

    @property
    def alive(self) -> bool:
        return self.admitted and not self.life.cancel_called

    def admit(self) -> None:
        self.admitted = True
        self._muxer.max_unread = MEMBER_UNREAD_BYTES
        self.settled.set()

    def hang_up(self, cause: str) -> None:
        if not self.life.cancel_called:
            self.cause = cause
            self.life.cancel()

    async def broken(self) -> None:
        await self._muxer.event_shutting_down.wait()

    async def new_stream(self, protocols: Sequence[TProtocol]) -> INetStream:
        with over_the_wire(), patience(NEGOTIATION_S):
            stream = await self.connection.new_stream()
            try:
                chosen = await MultiselectClient().select_one_of(
                    protocols, MultiselectCommunicator(stream), 2 * NEGOTIATION_S
                )
            except BaseException as error:
                await StreamPipe(stream).__aexit__(type(error))
                if isinstance(error, MultiselectClientError) and not self._muxer.is_closed:
                    raise Unreachable(f"it does not speak {protocols[0]}") from None
                raise
        stream.set_protocol(chosen)
        return stream

    @asynccontextmanager
    async def open(self, protocol: str) -> AsyncIterator[StreamPipe]:
        async with StreamPipe(await self.new_stream([TProtocol(protocol)])) as pipe:
            yield pipe
