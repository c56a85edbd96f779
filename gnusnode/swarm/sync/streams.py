"""Sync's messages, in the order in which they cross a stream."""

from typing import TypeVar

from gnusnode.swarm.protocol.network import Network, Stream, Unreachable
from gnusnode.swarm.sync import messages
from gnusnode.swarm.sync.messages import Ask, Delivery, Listing, Notice, Sealed, SealedChannel, Want
from gnusnode.swarm.sync.state import Pull, SyncState
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.peers.fragment import Fragment, FragmentLabel

T = TypeVar("T")


class SyncStreams:
    """Both ends of the two stream protocols. Every method may raise `Unreachable` or `BadPeer`."""

    def __init__(self, network: Network, graph: Graph, states: dict[str, SyncState]) -> None:
        self._network, self._graph, self._states = network, graph, states

    async def pull(self, peer: str, tenant: str, kept: list[Fragment]) -> None:
        """Adds to `kept` as it goes, since a pull that breaks off keeps what it got."""
        async with self._network.open(peer, messages.SYNC) as stream:
            channel = self._channel(stream, tenant)
            await stream.send(channel.seal(self._state(tenant).ask(peer)))
            pull = Pull(self._state(tenant), channel.open(await stream.receive(Sealed), Listing))
            while pull.listing.labels:
                want = pull.want()
                await stream.send(channel.seal(want))
                if not want.places:
                    break
                kept += pull.take(channel.open(await stream.receive(Sealed), Delivery))
            self._state(tenant).finish(peer, pull)

    async def serve(self, stream: Stream) -> None:
        channel, ask = await self._accept(stream, Ask)
        listing = self._state(channel.tenant).listing(channel.there, ask)
        await stream.send(channel.seal(listing))
        unsent = dict(enumerate(FragmentLabel.unpack_all(listing.labels)))
        while listing.labels and (want := channel.open(await stream.receive(Sealed), Want)).places:
            await stream.send(channel.seal(self._state(channel.tenant).delivery(unsent, want)))

    async def notify(self, peer: str, tenant: str) -> None:
        async with self._network.open(peer, messages.NOTICE) as stream:
            channel = self._channel(stream, tenant)
            await stream.send(channel.seal(self._state(tenant).notice(peer)))
            await stream.receive(bool)

    async def serve_notice(self, stream: Stream) -> None:
        channel, notice = await self._accept(stream, Notice)
        self._state(channel.tenant).on_notice(channel.there, notice)
        await stream.send(True)

    async def announce(self, tenant: str, notice: Notice) -> None:
        channel = SealedChannel(self._network.keys, tenant, self._network.identity.peer_id, "")
        await self._network.publish(messages.ANNOUNCEMENTS, channel.seal(notice))

    async def _accept(self, stream: Stream, kind: type[T]) -> tuple[SealedChannel, T]:
        sealed = await stream.receive(Sealed)
        channel = self._channel(stream, self._network.keys.tenant_tagged(sealed.tenant))
        return channel, channel.open(sealed, kind)

    def _channel(self, stream: Stream, tenant: str | None) -> SealedChannel:
        if tenant is None or tenant not in stream.member.tenants:
            raise Unreachable("the peer has not proved that it holds the tenant's key")
        here = self._network.identity.peer_id
        return SealedChannel(self._network.keys, tenant, here, stream.member.peer_id)

    def _state(self, tenant: str) -> SyncState:
        if not self._graph.shares(tenant):
            raise Unreachable("the tenant was forgotten")
        return self._states[tenant]
