"""The messages of `status/1` and `roster/1`. protocols/status.md specifies them."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct

from gnusnode.base.limits import MAX_PEERS
from gnusnode.swarm.protocol.network import StreamProtocol
from gnusnode.swarm.protocol.profile import DeviceInfo
from gnusnode.swarm.protocol.wire import BadPeer, Count, Envelope, Name, PublicKey, verify

STATUS = StreamProtocol("status/1", 200_000, timeout_s=8, max_streams=32, per_minute=1200)
ROSTER = StreamProtocol("roster/1", 200_000, timeout_s=3, max_streams=2, per_minute=240)
DOMAIN = "/gnus/status/1"

NONCE_BYTES = 16
MAX_HOPS = 16
MAX_FAULTS = 8
MAX_CAUSE = 400
MAX_OVERRIDDEN = 16
MAX_SPECIALISTS = 64
MAX_LOST = 8
MAX_RECORDS = 32  # in one frame

Cause = Annotated[str, Meta(max_length=MAX_CAUSE, pattern=r"\A[ -~]*\Z")]
Nonce = Annotated[bytes, Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]
Peers = Annotated[tuple[PublicKey, ...], Meta(max_length=MAX_PEERS)]


@dataclass(frozen=True)
class RolloutState:
    """How far a device is with the manifest."""

    number: Count = 0  # of the manifest in effect
    latest: Count = 0  # of the newest manifest that it knows
    state: Name = "none"  # none, current, fetching, trying or refused
    cause: Cause = ""  # of a refusal or a delay
    fetched: Count = 0  # bytes
    total: Count = 0
    # What the manifest sets, and the device's own configuration beats.
    overridden: Annotated[tuple[Name, ...], Meta(max_length=MAX_OVERRIDDEN)] = ()
    left_out: bool = False  # the latest change is staged, and not for this device
    lost: Cause = ""  # a change that was made at the same time as the one in force
    reload_refused: Cause = ""  # why the device's own configuration was refused, if it last was

    @property
    def summary(self) -> str:
        if self.state == "none":
            return "-"
        if self.state == "current":
            return str(self.number)
        share = f" ({self.fetched / self.total:.0%})" if self.total else ""
        return f"{self.number or '-'}, {self.state} {self.latest}{share}"


def as_cause(text: str) -> str:
    """The nearest `Cause` to an error's message."""
    return "".join(letter if " " <= letter <= "~" else "?" for letter in text)[:MAX_CAUSE]


@dataclass(frozen=True)
class Query:
    """Asks the last node of `route`, or with no route the receiver, for these devices' replies."""

    nonce: Nonce
    devices: Peers
    route: Annotated[tuple[PublicKey, ...], Meta(max_length=MAX_HOPS)] = ()
    polled: bool = False  # a program asks, and will heed each reply's `pause_s`


@dataclass(frozen=True)
class Tally:
    """How a device's requests ended, or a tenant's in the hands of one specialist."""

    requests: Count = 0
    answered: Count = 0  # those that went to it. The others below are among these
    unsure: Count = 0
    cut_off: Count = 0
    failed: Count = 0

    def __post_init__(self) -> None:
        if not self.unsure + self.cut_off + self.failed <= self.answered <= self.requests:
            raise ValueError("a tally whose parts exceed the whole")


class SpecialistName(Struct, frozen=True, omit_defaults=True):
    name: Name
    version: Count
    hash: Name
    named: Count | None = None  # requests that named it
    exact: Count | None = None  # that had its job
    near: Count | None = None  # that had its job, with small edits
    missed: Count | None = None  # that resembled its job, and got the bare model
    answers: Tally | None = None


@dataclass(frozen=True)
class SealedSpecialist:
    """A `SpecialistName` that only holders of its tenant's key can read."""

    tag: Annotated[bytes, Meta(max_length=8)]
    sealed: Annotated[bytes, Meta(max_length=384)]


@dataclass(frozen=True)
class Report:
    """What a device says of itself. Counts, but for the tallies, are since it started."""

    device: DeviceInfo = field(default_factory=DeviceInfo)
    model: Name = ""
    specialist_count: Count = 0  # those of tenants with no key too
    specialists: Annotated[tuple[SealedSpecialist, ...], Meta(max_length=MAX_SPECIALISTS)] = ()
    rollout: RolloutState = field(default_factory=RolloutState)
    uptime_s: Count = 0
    requests: Count = 0
    errors: Count = 0
    latency_ms: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    mean_confidence: Annotated[float, Meta(ge=0, le=1)] | None = None
    faults: Annotated[tuple[Cause, ...], Meta(max_length=MAX_FAULTS)] = ()
    answers: Tally | None = None
    answers_before: Tally | None = None  # None if nothing has changed since it started


@dataclass(frozen=True)
class StatusReply:
    """A device's report, and whom else can be asked through it. It travels signed."""

    nonce: Nonce
    report: Report
    neighbours: Peers = ()
    # The members that it heard from last and that are no longer connected, with the seconds since.
    lost: Annotated[tuple[tuple[PublicKey, Count], ...], Meta(max_length=MAX_LOST)] = ()
    # Until it may be polled again: 0 with no traffic cap, and None from a release that cannot say.
    pause_s: Count | None = None


@dataclass(frozen=True)
class RosterQuery:
    """Asks for every member that the receiver has known, but these."""

    present: Peers = ()


@dataclass(frozen=True)
class Record:
    announcement: Envelope
    silent_s: Count | None = None


@dataclass(frozen=True)
class Records:
    """An empty one ends the list."""

    records: Annotated[tuple[Record, ...], Meta(max_length=MAX_RECORDS)] = ()


def open_reply(envelope: Envelope, query: Query) -> StatusReply:
    """Raises `BadPeer`. The nonce keeps a dead device's old reply from passing for a new one."""
    reply = verify(envelope, DOMAIN, StatusReply, STATUS.max_bytes)
    if reply.nonce != query.nonce or envelope.key not in query.devices:
        raise BadPeer("a report that was not asked for")
    return reply
