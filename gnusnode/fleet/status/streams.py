"""Both ends of `status/1` and `roster/1`."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import replace

import trio

from gnusnode.fleet.status import messages
from gnusnode.fleet.status.messages import (
    ROSTER,
    STATUS,
    Query,
    Record,
    Records,
    Reply,
    Report,
    RosterQuery,
)
from gnusnode.limits import MAX_PEERS
from gnusnode.swarm.membership.roster import PROFILES, Announcement, Roster
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.identity import peer_id_of, public_key_of
from gnusnode.swarm.protocol.network import Stream, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, sign, verify

Deliver = Callable[[Envelope, Reply], Awaitable[None]]

# Streams are opened this many at a time, or a slow hub would finish none until it had finished all.
BURST, BURST_GAP_S = 16, 0.1


class StatusStreams:
    """Answers queries, and passes them on to neighbours. It never dials, and keeps no state."""

    def __init__(self, network: PeerNetwork, roster: Roster, report: Callable[[], Report]) -> None:
        self._network, self._roster, self._report = network, roster, report
        network.serve(STATUS, self._answer)
        network.serve(ROSTER, self._list_members)

    def reply(self, nonce: bytes) -> Reply:
        neighbours, roster = self._network.roster.neighbours, self._roster
        lost = sorted(
            (silent_s, public_key_of(peer))
            for peer in roster.members.keys() - neighbours.keys()
            if (silent_s := roster.silent_s(peer)) is not None
        )
        return Reply(
            nonce,
            self._report(),
            tuple(public_key_of(peer) for peer in neighbours if self._can_ask(peer)),
            tuple((key, silent_s) for silent_s, key in lost[: messages.MAX_LOST]),
        )

    async def fetch(self, query: Query, deliver: Deliver) -> None:
        """Deliver the replies that come. A device that does not answer holds up no other."""
        if query.route:
            await self._ask(query.route[0], replace(query, route=query.route[1:]), deliver)
            return
        identity = self._network.identity
        if identity.public_key in query.devices:
            reply = self.reply(query.nonce)
            await deliver(sign(identity, messages.DOMAIN, reply), reply)
        neighbours = self._network.roster.neighbours
        keys = [key for key in dict.fromkeys(query.devices) if peer_id_of(key) in neighbours]
        async with trio.open_nursery() as nursery:
            for number, key in enumerate(keys, 1):
                nursery.start_soon(self._ask, key, Query(query.nonce, (key,)), deliver)
                if number % BURST == 0:
                    await trio.sleep(BURST_GAP_S)

    async def recall(self, peer_id: str, present: Collection[bytes]) -> None:
        """Add to the roster what a neighbour knows of the members that did not answer."""
        with suppress(Unreachable, BadPeer):
            async with self._network.open(peer_id, ROSTER) as stream:
                await stream.send(RosterQuery(tuple(present)[:MAX_PEERS]))
                for _ in range(MAX_PEERS // messages.MAX_RECORDS):
                    if not (records := (await stream.receive(Records)).records):
                        return
                    for record in records:
                        if self._roster.admits(record.announcement.signer):
                            self._adopt(record)

    def _can_ask(self, peer_id: str) -> bool:
        neighbour = self._network.roster.neighbours.get(peer_id)
        return neighbour is not None and STATUS.name in neighbour.protocols

    async def _ask(self, key: bytes, query: Query, deliver: Deliver) -> None:
        if not self._can_ask(peer_id_of(key)):
            return
        with suppress(Unreachable, BadPeer):
            async with self._network.open(peer_id_of(key), STATUS) as stream:
                await stream.send(query)
                for _ in query.devices:
                    envelope = await stream.receive(Envelope)
                    await deliver(envelope, messages.open_reply(envelope, query))

    async def _answer(self, stream: Stream) -> None:
        sending = trio.Lock()

        async def pass_back(envelope: Envelope, _: Reply) -> None:
            async with sending:
                await stream.send(envelope)

        await self.fetch(await stream.receive(Query), pass_back)

    async def _list_members(self, stream: Stream) -> None:
        present, roster = set((await stream.receive(RosterQuery)).present), self._roster
        records = [
            Record(each.envelope, roster.silent_s(peer))
            for peer, each in roster.members.items()
            if each.envelope and each.envelope.key not in present
        ]
        for first in range(0, len(records), messages.MAX_RECORDS):
            await stream.send(Records(tuple(records[first : first + messages.MAX_RECORDS])))
        await stream.send(Records())

    def _adopt(self, record: Record) -> None:
        envelope, held = record.announcement, self._roster.members.get(record.announcement.signer)
        if not (held and held.envelope and held.envelope.sequence >= envelope.sequence):
            domain = self._network.domain(PROFILES)
            announcement = verify(envelope, domain, Announcement, PROFILES.max_bytes)
            self._roster.announce(announcement, envelope)
        if record.silent_s is not None:
            self._roster.hear(envelope.signer, record.silent_s)
