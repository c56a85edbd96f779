"""Tells the swarm this node's profile and addresses (§24.12), and hears everyone else's."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import trio

from gnusnode.swarm.membership.address_book import AddressBook
from gnusnode.swarm.membership.directory import PROFILES, REPEAT_S, Announcement, Neighbour
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.address import MAX_ADDRESSES, Address, from_peer
from gnusnode.swarm.protocol.network import GossipMessage
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, printable, verify

LOOK_S = 1.0
# A change of load waits this long for each member, so that the swarm as a whole sends few.
LOAD_GAP_S = 0.5


class Presence:
    def __init__(
        self, mesh: PeerNetwork, book: AddressBook, profile: Callable[[], Profile]
    ) -> None:
        self.direct: tuple[Address, ...] = ()
        self.circuits: dict[str, Address] = {}  # by relay
        self.on_news: Callable[[], None] = lambda: None
        self._mesh = mesh
        self._book = book
        self._profile = profile
        self._told: Announcement | None = None
        self._told_at = -math.inf
        mesh.subscribe(PROFILES, self._hear)

    @property
    def addresses(self) -> tuple[Address, ...]:
        return (*self.direct, *self.circuits.values())[:MAX_ADDRESSES]

    def announcement(self) -> Announcement:
        profile = self._profile()
        # Load shows when a device is in use, and only those who may send it work need to know.
        load = profile.load if profile.serves_others else 0
        told = replace(profile, model=printable(profile.model), load=load)
        return Announcement(told, tuple(map(str, self.addresses)))

    def sign(self) -> Envelope:
        announcement = self.announcement()
        if announcement != self._told:
            self._told = None  # else a change that is undone in time would never be corrected
        return self._mesh.sign(PROFILES, announcement)

    def check(self, envelope: Envelope, peer_id: str) -> Announcement:
        if envelope.signer != peer_id:
            raise BadPeer("an introduction under another's name")
        return verify(envelope, self._mesh.domain(PROFILES), Announcement, PROFILES.max_bytes)

    def meet(self, neighbour: Neighbour, announcement: Announcement, envelope: Envelope) -> None:
        self._mesh.directory.join(neighbour, announcement.profile, envelope)
        self._book.remember(envelope.signer, from_peer(announcement.addresses))
        self._book.absences.pop(envelope.signer, None)

    def others(self) -> Iterator[Envelope]:
        return (each.envelope for each in self._mesh.directory.current(time.monotonic()).values())

    async def run(self) -> None:
        while True:
            await trio.sleep(LOOK_S)
            if not self._mesh.directory.neighbours:
                self._told = None
            elif self._due(announcement := self.announcement()):
                self._told, self._told_at = announcement, trio.current_time()
                await self._mesh.publish(PROFILES, announcement)

    def _due(self, announcement: Announcement) -> bool:
        told, quiet_s = self._told, trio.current_time() - self._told_at
        if told is None or quiet_s > REPEAT_S * self._mesh.size:
            return True
        same_load = replace(announcement.profile, load=told.profile.load)
        if replace(announcement, profile=same_load) != told:
            return True
        may_send_load = quiet_s > LOAD_GAP_S * self._mesh.size and not self._mesh.near_cap
        return announcement != told and may_send_load

    def _hear(self, heard: GossipMessage[Announcement]) -> None:
        if self._mesh.directory.hear(heard.message.profile, heard.envelope, time.monotonic()):
            self._book.remember(heard.signer, from_peer(heard.message.addresses))
            self.on_news()
