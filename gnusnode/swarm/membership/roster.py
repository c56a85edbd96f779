"""The table of members: all that this node has known, and which of them are present now.

A neighbour is present for as long as its connection lasts. Others are known by gossip, and expire
unless they announce themselves again. The rest of the table survives restarts.

Times are monotonic. The wall clock only says how long the node was down, and only if it is set.
"""

import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct

from gnusnode.base.constants import CLOCK_SET_AFTER, Json
from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.base.limits import DAY_S, HOUR_S, MAX_PEERS, LruDict
from gnusnode.swarm.membership.handshake import Introduction
from gnusnode.swarm.protocol.address import MAX_ADDRESSES, Address, from_peer
from gnusnode.swarm.protocol.identity import public_key_of
from gnusnode.swarm.protocol.network import GossipTopic
from gnusnode.swarm.protocol.profile import DeviceInfo, Profile
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, decode, encode

# A member repeats its announcement every REPEAT_S * swarm size, so a node receives one repeat an
# hour in a swarm of any size.
REPEAT_S = 3600.0
REPEATS_MISSED = 2.5
# Hearing from a member again is worth a write only this often, to limit flash wear.
CONTACT_SAVE_S = 6 * HOUR_S
MAX_SILENT_S = 3650 * DAY_S  # a peer may claim any number, and this node passes it on

AddressText = Annotated[str, Meta(max_length=400)]


@dataclass(frozen=True)
class Announcement:
    profile: Profile
    addresses: Annotated[tuple[AddressText, ...], Meta(max_length=MAX_ADDRESSES)] = ()
    device: DeviceInfo = field(default_factory=DeviceInfo)


PROFILES = GossipTopic("profiles/1", Announcement, max_bytes=4096, per_minute=60)


@dataclass(frozen=True)
class Neighbour:
    """What a handshake established."""

    tenants: frozenset[str]
    introduction: Introduction
    quiet_s: Callable[[], float] = lambda: 0  # since anything came over its connection


@dataclass
class KnownMember:
    """What is kept of one member."""

    envelope: Envelope | None = None  # its latest announcement, as signed
    announcement: Announcement | None = None
    addresses: tuple[Address, ...] = ()
    heard_at: float | None = None
    report: bytes = b""  # its latest answer to `fleet status`, encoded


class _StoredMember(Struct, kw_only=True):
    announcement: bytes
    addresses: tuple[str, ...] = ()
    report: bytes
    silent_s: float | None


class _StoredRoster(Struct):
    swarm: str
    saved: int
    members: dict[str, _StoredMember]
    forgotten: tuple[str, ...] = ()


class Roster:
    """The known members, by peer id. Those of another swarm are not loaded."""

    def __init__(self, home: Home, swarm: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.members: dict[str, KnownMember] = {}  # the one heard of least recently comes first
        self.neighbours: dict[str, Neighbour] = {}
        # Retired by the operator. What other members remember of these is not taken.
        self.forgotten = LruDict[str, None]()
        self._expiries: dict[str, float] = {}  # of the present members that are not neighbours
        self._swarm, self._clock = swarm, clock
        self._record = VersionedJsonFile(home.path / "roster.json", _StoredRoster)
        self._former_record = VersionedJsonFile(home.path / "peers.json", Json)  # addresses alone
        self._unsaved, self._saved_at = False, clock()
        # What cannot be read is learned again from peers.
        with suppress(AttributeError, BadPeer, KeyError, TypeError, ValueError):
            self._load()

    # Who is present

    @property
    def present_count(self) -> int:
        """This node included."""
        return 1 + len(self.neighbours) + len(self._expiries)

    @property
    def size(self) -> int:
        """A newcomer knows few members yet, so its neighbours' counts are used too."""
        claims = [each.introduction.members_known for each in self.neighbours.values()] or [1]
        return min(MAX_PEERS, max(self.present_count, statistics.median_low(claims)))

    def present(self) -> list[str]:
        """Neighbours first."""
        now = self._clock()
        self._expiries = {peer: at for peer, at in self._expiries.items() if at > now}
        return [*self.neighbours, *self._expiries]

    def is_present(self, peer_id: str) -> bool:
        return peer_id in self.neighbours or peer_id in self._expiries

    def join(self, neighbour: Neighbour, announcement: Announcement) -> None:
        envelope = neighbour.introduction.announcement
        self._expiries.pop(envelope.signer, None)
        self.neighbours[envelope.signer] = neighbour
        self.announce(announcement, envelope)
        self.has_answered(envelope.signer)

    def update(self, announcement: Announcement, envelope: Envelope) -> bool:
        """Records gossip, unless a present member has sent later. Returns whether it did."""
        peer_id = envelope.signer
        held = self.members[peer_id].envelope if self.is_present(peer_id) else None
        if (held and held.sequence >= envelope.sequence) or not self.admits(peer_id):
            return False
        self.announce(announcement, envelope)
        if peer_id not in self.neighbours:
            self._expiries[peer_id] = self._clock() + REPEATS_MISSED * REPEAT_S * self.size
        return True

    def leave(self, peer_id: str) -> None:
        if neighbour := self.neighbours.pop(peer_id, None):
            self.hear(peer_id, neighbour.quiet_s())
            self._unsaved = True
        self._expiries.pop(peer_id, None)

    # What is kept

    def admits(self, peer_id: str) -> bool:
        """Ask before adding a member that is no neighbour: made-up ones must not evict others."""
        has_room = peer_id in self.members or len(self.members) < MAX_PEERS
        return has_room and peer_id not in self.forgotten

    def forget(self, peer_ids: Iterable[str]) -> bool:
        """Returns whether that is on the disk."""
        for peer_id in peer_ids:
            self.forgotten[peer_id] = None
            if peer_id not in self.neighbours:  # A dead connection takes minutes to close.
                self.leave(peer_id)
                self.members.pop(peer_id, None)
        self._unsaved = True
        self.save()
        return not self._unsaved

    def has_answered(self, peer_id: str) -> None:
        """The member itself has, just now. Nothing less brings back one that was forgotten."""
        if peer_id in self.forgotten:
            del self.forgotten[peer_id]
            self._unsaved = True
        if self.admits(peer_id):
            self.hear(peer_id)

    def announce(self, announcement: Announcement, envelope: Envelope) -> None:
        member, addresses = self._member(envelope.signer), from_peer(announcement.addresses)
        held = member.announcement
        self._unsaved |= held is None or held.device != announcement.device
        self._unsaved |= addresses != member.addresses
        member.envelope, member.announcement, member.addresses = envelope, announcement, addresses

    def hear(self, peer_id: str, ago_s: float = 0) -> None:
        member, at = self._member(peer_id), self._clock() - ago_s
        member.heard_at = at if member.heard_at is None else max(at, member.heard_at)
        self._unsaved |= at > self._saved_at + CONTACT_SAVE_S

    def keep_report(self, peer_id: str, report: bytes) -> None:
        self._member(peer_id).report = report
        self._unsaved = True

    def addresses(self, peer_id: str) -> tuple[Address, ...]:
        return self.members[peer_id].addresses if peer_id in self.members else ()

    def silent_s(self, peer_id: str) -> int | None:
        """Seconds since the member was last heard from; None if it never was."""
        member, neighbour = self.members.get(peer_id), self.neighbours.get(peer_id)
        if member is None or member.heard_at is None:
            return None
        quiet_s = neighbour.quiet_s() if neighbour else MAX_SILENT_S
        return int(min(self._clock() - member.heard_at, quiet_s))

    def name(self, peer_id: str) -> str | None:
        member = self.members.get(peer_id)
        return (member.announcement.device.name or None) if member and member.announcement else None

    def save(self) -> None:
        if not self._unsaved:
            return
        members = {
            peer_id: _StoredMember(
                announcement=encode(each.envelope) if each.envelope else b"",
                addresses=tuple(map(str, each.addresses)),
                report=each.report,
                silent_s=self.silent_s(peer_id),
            )
            for peer_id, each in self.members.items()
            if peer_id not in self.forgotten
        }
        contents = _StoredRoster(self._swarm, int(time.time()), members, tuple(self.forgotten))
        self._unsaved, self._saved_at = not self._record.write(contents), self._clock()
        if not self._unsaved:
            with suppress(OSError):
                self._former_record.path.unlink()

    def _member(self, peer_id: str) -> KnownMember:
        member = self.members[peer_id] = self.members.pop(peer_id, KnownMember())
        if len(self.members) > MAX_PEERS:
            oldest = next((each for each in self.members if each not in self.neighbours), None)
            if oldest:
                self.leave(oldest)
                del self.members[oldest]
        return member

    def _load(self) -> None:
        stored, former = self._record.read(), self._former_record.read()
        if stored and stored.swarm != self._swarm:
            return
        if stored:
            self.forgotten.update(dict.fromkeys(stored.forgotten))
            down_s = max(time.time() - stored.saved, 0) if stored.saved > CLOCK_SET_AFTER else 0
            for peer_id, each in stored.members.items():
                self._restore(self._member(peer_id), each, down_s)
        for peer_id, texts in former["members"].items() if former else ():
            public_key_of(peer_id)
            self._member(peer_id).addresses = from_peer(texts)
            self._unsaved = True

    def _restore(self, member: KnownMember, stored: _StoredMember, down_s: float) -> None:
        member.report = stored.report
        member.addresses = from_peer(stored.addresses)
        if stored.silent_s is not None:
            member.heard_at = self._clock() - stored.silent_s - down_s
        if stored.announcement:
            member.envelope = decode(stored.announcement, Envelope, len(stored.announcement))
            member.announcement = decode(member.envelope.body, Announcement, PROFILES.max_bytes)
