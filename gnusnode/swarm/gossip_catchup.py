"""Gossip is sent once, so a newcomer asks its first neighbours for what it missed."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

import trio
from msgspec import Meta

from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.gossip_validator import ENVELOPE_BYTES
from gnusnode.swarm.protocol.network import GossipTopic, Member, Stream, StreamProtocol, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, Name

MAX_ENVELOPES = 64  # of one topic
NEIGHBOURS_ASKED = 2
BACKLOG = StreamProtocol("backlog/1", max_bytes=131_072, max_streams=2, per_minute=12)


@dataclass(frozen=True)
class Wanted:
    topics: Annotated[tuple[Name, ...], Meta(max_length=8)]


@dataclass(frozen=True)
class Missed:
    """The reply: one frame for each topic wanted, in the same order."""

    envelopes: Annotated[tuple[Envelope, ...], Meta(max_length=MAX_ENVELOPES)]


class GossipCatchup:
    """Both ends of `/gnus/backlog/1`."""

    def __init__(self, network: PeerNetwork) -> None:
        self._network = network
        self._sources: dict[str, Callable[[], Iterable[Envelope]]] = {}
        self._joined, self._to_ask = trio.open_memory_channel[str](NEIGHBOURS_ASKED)
        network.serve(BACKLOG, self._answer)
        network.on_join(self._on_join)

    def keep(self, topic: GossipTopic[Any], source: Callable[[], Iterable[Envelope]]) -> None:
        """`source` gives the messages that are still current, the most useful first."""
        self._sources[self._network.domain(topic)] = source

    async def run(self) -> None:
        async for peer_id in self._to_ask:
            with suppress(Unreachable, BadPeer):
                await self._ask(peer_id)

    def _on_join(self, member: Member) -> None:
        if len(self._network.roster.neighbours) <= NEIGHBOURS_ASKED and not self._network.near_cap:
            with suppress(trio.WouldBlock):
                self._joined.send_nowait(member.peer_id)

    async def _ask(self, peer_id: str) -> None:
        async with self._network.open(peer_id, BACKLOG) as stream:
            await stream.send(Wanted(tuple(self._sources)))
            for domain in self._sources:
                for envelope in (await stream.receive(Missed)).envelopes:
                    self._network.consider(domain, envelope, peer_id)

    async def _answer(self, stream: Stream) -> None:
        for domain in (await stream.receive(Wanted)).topics:
            room = BACKLOG.max_bytes - ENVELOPE_BYTES
            envelopes = []
            for envelope in islice(self._sources.get(domain, tuple)(), MAX_ENVELOPES):
                room -= len(envelope.body) + ENVELOPE_BYTES
                if room >= 0:
                    envelopes.append(envelope)
            await stream.send(Missed(tuple(envelopes)))
