"""Sync's conversations, carried over the network's streams."""

from typing import TypeVar

from gnusnode.swarm.protocol.network import Network, Stream, Unreachable
from gnusnode.swarm.sync.messages import (
    NOTICE,
    SYNC,
    Ask,
    Delivery,
    Listing,
    Notice,
    Sealed,
    SealedChannel,
    Want,
)
from gnusnode.swarm.sync.state import Pull, SyncState
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.peers.fragment import Fragment, FragmentLabel

T = TypeVar("T")


class SyncStreams:
    """Every method may raise `Unreachable` or `BadPeer`."""

    def __init__(self, network: Network, graph: Graph, exchanges: dict[str, SyncState]) -> None:
        self._network, self._graph, self._exchanges = network, graph, exchanges

    async def pull(self, peer: str, tenant: str, kept: list[Fragment]) -> None:
        """Adds to `kept` as it goes, since a pull that breaks off keeps what it got."""
        async with self._network.open(peer, SYNC) as stream:
            channel = self._channel(stream, tenant)
            await stream.send(channel.seal(self._exchange(tenant).ask(peer)))
            pull = Pull(self._exchange(tenant), channel.open(await stream.receive(Sealed), Listing))
            while pull.listing.labels:
                with self._graph.lock:
                    want = pull.want()
                await stream.send(channel.seal(want))
                if not want.places:
                    break
                delivery = channel.open(await stream.receive(Sealed), Delivery)
                with self._graph.lock:
                    self._exchange(tenant)
                    kept += pull.take(delivery)
            self._exchange(tenant).finish(peer, pull)

    async def serve(self, stream: Stream) -> None:
        channel, ask = await self._accept(stream, Ask)
        listing = self._exchange(channel.tenant).listing(channel.there, ask)
        await stream.send(channel.seal(listing))
        unsent = dict(enumerate(FragmentLabel.unpack_all(listing.labels)))
        while listing.labels and (want := channel.open(await stream.receive(Sealed), Want)).places:
            await stream.send(channel.seal(self._exchange(channel.tenant).delivery(unsent, want)))

    async def notify(self, peer: str, tenant: str) -> None:
        async with self._network.open(peer, NOTICE) as stream:
            channel = self._channel(stream, tenant)
            await stream.send(channel.seal(self._exchange(tenant).notice(peer)))
            await stream.receive(bool)

    async def take_notice(self, stream: Stream) -> None:
        channel, notice = await self._accept(stream, Notice)
        self._exchange(channel.tenant).noticed(channel.there, notice)
        await stream.send(True)

    async def _accept(self, stream: Stream, kind: type[T]) -> tuple[SealedChannel, T]:
        sealed = await stream.receive(Sealed)
        channel = self._channel(stream, self._network.keys.tenant_tagged(sealed.tenant))
        return channel, channel.open(sealed, kind)

    def _channel(self, stream: Stream, tenant: str | None) -> SealedChannel:
        if tenant is None or tenant not in stream.member.tenants:
            raise Unreachable("the peer has not proved that it holds the tenant's key")
        here = self._network.identity.peer_id
        return SealedChannel(self._network.keys, tenant, here, stream.member.peer_id)

    def _exchange(self, tenant: str) -> SyncState:
        if tenant not in self._graph.peer_graph.holdings:
            raise Unreachable("the tenant was forgotten")
        return self._exchanges[tenant]
