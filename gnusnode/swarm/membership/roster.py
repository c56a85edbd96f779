"""Every member that this node has known, and when it was last heard from. It survives restarts.

Times are monotonic. The wall clock only says how long the node was down, and only if it is set.
"""

import base64
import time
from collections.abc import Callable
from dataclasses import dataclass

from gnusnode.constants import CLOCK_SET_AFTER
from gnusnode.home import Home, VersionedJsonFile
from gnusnode.limits import DAY_S, HOUR_S, LruDict
from gnusnode.swarm.membership.directory import PROFILES, Announcement
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, decode, encode

# Hearing from a member again is worth a write only this often, to limit flash wear.
CONTACT_SAVE_S = 6 * HOUR_S
MAX_SILENT_S = 3650 * DAY_S  # a peer may claim any number, and this node passes it on


@dataclass
class KnownMember:
    """What is kept of one member."""

    envelope: Envelope | None = None  # its latest announcement, as signed
    announcement: Announcement | None = None
    heard_at: float | None = None
    report: bytes = b""  # its latest answer to `fleet status`, encoded


class Roster:
    """The known members, by peer id. Those of another swarm are not loaded."""

    def __init__(self, home: Home, swarm: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.members: LruDict[str, KnownMember] = LruDict()
        self._swarm, self._clock = swarm, clock
        self._record = VersionedJsonFile(home.path / "roster.json", 1)
        self._load()
        self._unsaved, self._saved_at = False, clock()

    def admits(self, peer_id: str) -> bool:
        """Ask before adding a member that is no neighbour: made-up ones must not evict others."""
        return peer_id in self.members or len(self.members) < self.members.capacity

    def announce(self, announcement: Announcement, envelope: Envelope) -> None:
        member = self._member(envelope.signer)
        held = member.announcement
        self._unsaved |= held is None or held.device != announcement.device
        member.envelope, member.announcement = envelope, announcement

    def hear(self, peer_id: str, ago_s: float = 0, *, parting: bool = False) -> None:
        member, at = self._member(peer_id), self._clock() - ago_s
        member.heard_at = at if member.heard_at is None else max(at, member.heard_at)
        self._unsaved |= parting or at > self._saved_at + CONTACT_SAVE_S

    def keep_report(self, peer_id: str, report: bytes) -> None:
        self._member(peer_id).report = report
        self._unsaved = True

    def silent_s(self, peer_id: str) -> int | None:
        """Seconds since the member was last heard from; None if it never was."""
        member = self.members.get(peer_id)
        if member is None or member.heard_at is None:
            return None
        return min(int(self._clock() - member.heard_at), MAX_SILENT_S)

    def name(self, peer_id: str) -> str | None:
        member = self.members.get(peer_id)
        device = member and member.announcement and member.announcement.device
        return (device and device.name) or None

    def save(self) -> None:
        if not self._unsaved:
            return
        members = {
            peer_id: {
                "announcement": _text(encode(each.envelope) if each.envelope else b""),
                "report": _text(each.report),
                "silent_s": self.silent_s(peer_id),
            }
            for peer_id, each in self.members.items()
        }
        contents = {"swarm": self._swarm, "saved": int(time.time()), "members": members}
        self._unsaved, self._saved_at = not self._record.write(contents), self._clock()

    def _member(self, peer_id: str) -> KnownMember:
        self.members[peer_id] = self.members.get(peer_id) or KnownMember()
        return self.members[peer_id]

    def _load(self) -> None:
        stored = self._record.read()
        if not stored or stored.get("swarm") != self._swarm:
            return
        try:
            saved = stored["saved"]
            down_s = max(time.time() - saved, 0) if saved > CLOCK_SET_AFTER else 0
            for peer_id, each in stored["members"].items():
                member = self._member(peer_id)
                member.report = base64.b64decode(each["report"])
                if each["silent_s"] is not None:
                    member.heard_at = self._clock() - each["silent_s"] - down_s
                if data := base64.b64decode(each["announcement"]):
                    member.envelope = decode(data, Envelope, len(data))
                    body = member.envelope.body
                    member.announcement = decode(body, Announcement, PROFILES.max_bytes)
        except (AttributeError, BadPeer, KeyError, TypeError, ValueError):
            pass  # the rest is learned again from peers


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
