"""Announces this node's profile and addresses (§24.12), and records other members'."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import trio

from gnusnode.swarm.membership.address_book import AddressBook
from gnusnode.swarm.membership.roster import PROFILES, REPEAT_S, Announcement, Neighbour
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.address import MAX_ADDRESSES, Address
from gnusnode.swarm.protocol.network import GossipMessage
from gnusnode.swarm.protocol.profile import DeviceInfo, Profile
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, printable, verify

POLL_S = 1.0
# A change of load waits LOAD_GAP_S * swarm size, so total traffic does not grow with the swarm.
LOAD_GAP_S = 0.5


class Presence:
    """The publisher and receiver of announcements on `profiles/1`."""

    def __init__(
        self,
        network: PeerNetwork,
        address_book: AddressBook,
        profile: Callable[[], Profile],
        device: Callable[[], DeviceInfo],
    ) -> None:
        self.direct: tuple[Address, ...] = ()
        self.circuits: dict[str, Address] = {}  # by relay
        self.on_change: Callable[[], None] = lambda: None
        self._network = network
        self._address_book = address_book
        self._roster = network.roster
        self._profile, self._device = profile, device
        self._announced: Announcement | None = None
        self._announced_at = -math.inf
        network.subscribe(PROFILES, self._on_announcement)

    @property
    def addresses(self) -> tuple[Address, ...]:
        return (*self.direct, *self.circuits.values())[:MAX_ADDRESSES]

    def announcement(self) -> Announcement:
        profile = self._profile()
        # Load shows when a device is in use, and only those who may send it work need to know.
        load = profile.load if profile.serves_others else 0
        announced = replace(profile, model=printable(profile.model), load=load)
        device = self._device()
        if not self._network.keys.swarm_key:  # anyone can join
            device = DeviceInfo(device.release)
        return Announcement(announced, tuple(map(str, self.addresses)), device)

    def sign(self) -> Envelope:
        announcement = self.announcement()
        if announcement != self._announced:
            self._announced = None  # else a change that is undone in time would never be corrected
        return self._network.sign(PROFILES, announcement)

    def check(self, envelope: Envelope, peer_id: str) -> Announcement:
        if envelope.signer != peer_id:
            raise BadPeer("an introduction under another's name")
        return verify(envelope, self._network.domain(PROFILES), Announcement, PROFILES.max_bytes)

    def meet(self, peer_id: str, neighbour: Neighbour, announcement: Announcement) -> None:
        self._roster.join(neighbour, announcement)
        self._address_book.dial_failures.pop(peer_id, None)

    def part(self, peer_id: str) -> None:
        self._roster.leave(peer_id)
        self.circuits.pop(peer_id, None)

    def others(self) -> Iterator[Envelope]:
        return filter(
            None, (self._roster.members[peer].envelope for peer in self._roster.present())
        )

    async def run(self) -> None:
        while True:
            await trio.sleep(POLL_S)
            if not self._roster.neighbours:
                self._announced = None
            elif self._due(announcement := self.announcement()):
                self._announced, self._announced_at = announcement, trio.current_time()
                await self._network.publish(PROFILES, announcement)

    def _due(self, announcement: Announcement) -> bool:
        announced, quiet_s = self._announced, trio.current_time() - self._announced_at
        if announced is None or quiet_s > REPEAT_S * self._network.size:
            return True
        same_load = replace(announcement.profile, load=announced.profile.load)
        if replace(announcement, profile=same_load) != announced:
            return True
        may_send_load = quiet_s > LOAD_GAP_S * self._network.size and not self._network.near_cap
        return announcement != announced and may_send_load

    def _on_announcement(self, received: GossipMessage[Announcement]) -> None:
        former_addresses = self._roster.addresses(received.signer)
        if self._roster.update(received.message, received.envelope):
            if self._roster.addresses(received.signer) != former_addresses:
                self._address_book.dial_failures.pop(received.signer, None)
            self.on_change()
