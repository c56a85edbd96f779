"""Who is in the swarm now. No I/O.

A neighbour's profile holds for as long as its connection does. Others are known by gossip, and
expire unless they announce themselves again.
"""

import statistics
from dataclasses import dataclass
from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from gnusnode.limits import MAX_PEERS, LruDict
from gnusnode.swarm.protocol.address import MAX_ADDRESSES
from gnusnode.swarm.protocol.network import GossipTopic
from gnusnode.swarm.protocol.profile import Device, Profile
from gnusnode.swarm.protocol.wire import Envelope

# A member repeats its announcement every REPEAT_S * swarm size, so a node receives one repeat an
# hour in a swarm of any size.
REPEAT_S = 3600.0
REPEATS_MISSED = 2.5


@dataclass(frozen=True)
class Announcement:
    profile: Profile
    addresses: Annotated[
        tuple[Annotated[str, Meta(max_length=400)], ...], Meta(max_length=MAX_ADDRESSES)
    ] = ()
    device: Device | UnsetType = UNSET  # release 0.1.0 does not send it


PROFILES = GossipTopic("profiles/1", Announcement, max_bytes=4096, per_minute=60)


@dataclass(frozen=True)
class MemberEntry:
    profile: Profile
    envelope: Envelope
    expires: float


@dataclass(frozen=True)
class Neighbour:
    """What a handshake established."""

    tenants: frozenset[str]
    members_known: int
    relays: bool
    protocols: tuple[str, ...] = ()
    instance: bytes = b""


class MemberDirectory:
    """The current members and their latest profiles."""

    def __init__(self) -> None:
        self.neighbours: dict[str, Neighbour] = {}
        self._near: dict[str, MemberEntry] = {}  # neighbours, which no flood of ids can evict
        self._far: LruDict[str, MemberEntry] = LruDict()

    @property
    def known(self) -> int:
        return 1 + len(self._near) + len(self._far)

    @property
    def size(self) -> int:
        """A newcomer knows few members yet, so its neighbours' counts are used too."""
        claims = [each.members_known for each in self.neighbours.values()] or [1]
        return min(MAX_PEERS, max(self.known, statistics.median_low(claims)))

    def join(self, neighbour: Neighbour, profile: Profile, envelope: Envelope) -> None:
        self._far.pop(envelope.signer, None)
        self.neighbours[envelope.signer] = neighbour
        self._near[envelope.signer] = MemberEntry(profile, envelope, float("inf"))

    def update(self, profile: Profile, envelope: Envelope, now: float) -> bool:
        """Records an announcement, unless a later one is held. Returns whether it did."""
        held = self.entry(envelope.signer)
        if held and held.envelope.sequence >= envelope.sequence:
            return False
        if envelope.signer in self._near:
            self._near[envelope.signer] = MemberEntry(profile, envelope, float("inf"))
        else:
            lifetime = REPEATS_MISSED * REPEAT_S * self.size
            self._far[envelope.signer] = MemberEntry(profile, envelope, now + lifetime)
        return True

    def drop(self, peer_id: str) -> None:
        self.neighbours.pop(peer_id, None)
        self._near.pop(peer_id, None)
        self._far.pop(peer_id, None)

    def entry(self, peer_id: str) -> MemberEntry | None:
        return self._near.get(peer_id) or self._far.get(peer_id)

    def current(self, now: float) -> dict[str, MemberEntry]:
        for peer_id in [peer for peer, entry in self._far.items() if entry.expires <= now]:
            del self._far[peer_id]
        return {**self._near, **self._far}
