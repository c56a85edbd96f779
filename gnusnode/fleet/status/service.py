"""Lists the fleet: the devices that answer now, and what is remembered of the others."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Literal

import msgspec
import trio

from gnusnode.base.constants import Json
from gnusnode.base.limits import HOUR_S, LruDict, RateLimiter
from gnusnode.fleet.manifest.document import Manifest
from gnusnode.fleet.status.messages import (
    MAX_SPECIALISTS,
    ROSTER,
    STATUS,
    Report,
    SealedSpecialist,
    SpecialistName,
)
from gnusnode.fleet.status.stages import compare_stages
from gnusnode.fleet.status.survey import Route, StatusStreams, Survey
from gnusnode.inference.api.backend import Asker
from gnusnode.swarm.membership.roster import KnownMember
from gnusnode.swarm.protocol.identity import peer_id_of, public_key_of
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.profile import DeviceInfo
from gnusnode.swarm.protocol.wire import BadPeer, decode, encode
from gnusnode.swarm.swarm import Swarm

# Beyond these, a poll gets the latest list again.
SURVEYS_PER_MINUTE = 120  # for the operator's programs
REUSE_S = 5.0  # for anyone else
FIRST_PAUSE_S = 2.0  # of a device that has never answered. Each silence doubles a pause
UNKNOWN_CAP_PAUSE_S = HOUR_S  # of a device whose release does not say if it has a cap
ROSTERS_ASKED = 3
NO_KEY = "This swarm has no key, so its members tell neither their names nor how they are."
ALONE = "This node is in no swarm. Start it with --listen or --bootstrap."
NO_ANSWER = "It is connected, and does not answer."
NOT_REACHED = "It could not be asked, since a node on the way is overloaded or has left."
_SEALED_AS = b"status"

State = Literal["online", "offline", "revoked", "unknown"]


@dataclass
class _Contact:
    """What the surveys so far have found of one device. Times are monotonic."""

    state: State = "online"
    route: Route = ()
    reported_at: float | None = None
    pause_s: float = FIRST_PAUSE_S
    paused_until: float = -math.inf
    fault: str | None = None


class FleetStatus:
    """Answers `fleet status` for this node's operator, and for the other members'."""

    def __init__(
        self,
        peer_id: str,
        swarm: Swarm | None,
        report: Callable[[], Report],
        specialists: Callable[[], list[Json]],
        manifest: Callable[[], Manifest | None] = lambda: None,
    ) -> None:
        """`report` leaves the specialists out, since they are sealed here."""
        self._peer_id, self._swarm = peer_id, swarm
        self._report, self._specialists, self._manifest = report, specialists, manifest
        self._streams: StatusStreams | None = None
        if swarm and swarm.network.keys.swarm_key:
            cap_mb = swarm.settings.monthly_cap_mb
            self._streams = StatusStreams(swarm.network, self._sealed_report, cap_mb)
        self._one_at_a_time = trio.Lock()
        self._rate = RateLimiter(SURVEYS_PER_MINUTE)
        self._surveyed_at = -math.inf
        self._contacts = LruDict[bytes, _Contact]()
        self._unmet: State = "offline"  # the state of a member that no survey has met

    async def gather(self, asker: Asker) -> Json:
        swarm = self._swarm
        async with self._one_at_a_time:
            if swarm and self._streams and self._is_due(asker):
                await self._survey(swarm, self._streams, polled=asker != "person")
        revoked = swarm and self._peer_id in swarm.revocations.revoked
        specialists = _summarize(self._specialists())
        state: State = "revoked" if revoked else "online"
        listed = [_describe(self._peer_id, state, self._report(), specialists)]
        if swarm:
            others = swarm.known_members() | swarm.revocations.revoked
            others -= {self._peer_id, *swarm.roster.forgotten}
            listed += [self._describe_other(swarm, peer_id) for peer_id in others]
        listed.sort(key=lambda each: (not each["name"], each["name"] or "", each["peer_id"]))
        stages = compare_stages(self._manifest(), listed)
        note = ALONE if swarm is None else None if self._streams else NO_KEY
        return {"peer_id": self._peer_id, "note": note, "devices": listed, "stages": stages}

    def route_to(self, peer_id: str) -> tuple[str, ...]:
        """The members through which the latest survey reached a device, and then the device."""
        contact = self._contacts.get(public_key_of(peer_id))
        return tuple(map(peer_id_of, contact.route)) if contact else ()

    def _sealed_report(self) -> Report:
        assert self._swarm
        held = self._specialists()
        sealed = _seal_specialists(held, self._swarm.network.keys)
        return replace(self._report(), specialist_count=len(held), specialists=sealed)

    def _is_due(self, asker: Asker) -> bool:
        now = time.monotonic()
        if asker == "anyone":
            return now >= self._surveyed_at + REUSE_S
        return asker == "person" or self._rate.allows(None, now)

    async def _survey(self, swarm: Swarm, streams: StatusStreams, *, polled: bool) -> None:
        # A walk costs its asker most, so a poll of a node with a cap asks nobody.
        frugal = polled and swarm.settings.monthly_cap_mb is not None

        def paused(key: bytes) -> bool:
            return frugal or time.monotonic() < self._contacts.get(key, _Contact()).paused_until

        me, known = swarm.network.identity.public_key, set(map(public_key_of, swarm.roster.members))
        survey = Survey(streams, me, known, paused if polled else None)
        try:
            await survey.run()
        finally:  # A client that hangs up has still cost the devices their replies.
            self._note_replies(swarm, survey)
        self._note_states(survey)
        self._unmet = "unknown" if frugal else "offline"
        self._surveyed_at = time.monotonic()
        await _recall(swarm, streams, survey, polled=polled)

    def _note_replies(self, swarm: Swarm, survey: Survey) -> None:
        roster, now = swarm.roster, time.monotonic()
        for key, route in survey.routes.items():
            contact = self._contacts[key] = self._contacts.get(key) or _Contact()
            contact.route, contact.fault = route, None
            if route and (reply := survey.replies.get(key)):
                roster.has_answered(peer_id_of(key))
                if roster.admits(peer_id_of(key)):
                    roster.keep_report(peer_id_of(key), encode(reply.report))
                contact.state, contact.reported_at = "online", now
                contact.pause_s = UNKNOWN_CAP_PAUSE_S if reply.pause_s is None else reply.pause_s
                contact.paused_until = now + contact.pause_s
            elif key in survey.silent or key in survey.pending:
                contact.paused_until = now + contact.pause_s
                contact.pause_s *= 2

    def _note_states(self, survey: Survey) -> None:
        """A device that a poll did not ask, or that lies behind one, stays as it was."""
        unasked = (survey.spared - survey.replies.keys()) | survey.pending.keys()
        for key, contact in self._contacts.items():
            if key in survey.silent:
                contact.state, contact.fault = "offline", NO_ANSWER
            elif key in survey.pending:
                contact.state, contact.fault = "unknown", NOT_REACHED
            elif key in unasked and contact.state == "offline":
                contact.state = "unknown"
            elif key not in survey.replies and unasked.isdisjoint(contact.route):
                contact.state, contact.route, contact.fault = "offline", (), None

    def _describe_other(self, swarm: Swarm, peer_id: str) -> Json:
        roster, silent_s = swarm.roster, swarm.roster.silent_s(peer_id)
        contact = self._contacts.get(public_key_of(peer_id)) or _Contact(self._unmet)
        state = contact.state
        if peer_id in swarm.revocations.revoked:
            state = "revoked"
        elif self._streams is None and peer_id in roster.neighbours:
            state = "online"
        elif self._streams is None and silent_s is None:
            state = "unknown"  # a swarm with no key cannot be asked
        member = roster.members.get(peer_id) or KnownMember()
        entry = _describe_known(peer_id, state, member, swarm.network.keys)
        age_s = None if contact.reported_at is None else int(time.monotonic() - contact.reported_at)
        entry |= {"last_contact_s": silent_s, "age_s": age_s}
        if contact.fault and state != "revoked":
            entry["faults"].append(contact.fault)
        return entry


async def _recall(swarm: Swarm, streams: StatusStreams, survey: Survey, *, polled: bool) -> None:
    """Learn what others know of the members that did not answer."""
    roster = swarm.roster
    replies = {peer_id_of(key): reply for key, reply in survey.replies.items()}
    willing = {peer for peer, reply in replies.items() if not (polled and reply.pause_s)}
    # Bootstrap nodes first, since every device connects to them.
    asked = [peer for peer in roster.neighbours if peer in willing]
    asked.sort(key=lambda peer: peer not in swarm.address_book.bootstrap)
    with trio.move_on_after(2 * ROSTER.timeout_s):
        async with trio.open_nursery() as nursery:
            for peer_id in asked[:ROSTERS_ASKED]:
                nursery.start_soon(streams.recall, peer_id, survey.replies.keys())
    for reply in replies.values():
        for lost, silent_s in reply.lost:
            if peer_id_of(lost) in roster.members:
                roster.hear(peer_id_of(lost), silent_s)


def _describe(
    peer_id: str,
    state: State,
    report: Report | None = None,
    specialists: Sequence[Json] = (),
) -> Json:
    """With no report, every figure is None."""
    device = report.device if report else DeviceInfo()
    figures = ("uptime_s", "requests", "errors", "latency_ms", "mean_confidence")
    return {
        "name": device.name or None,
        "peer_id": peer_id,
        "state": state,
        "online": state == "online",
        "revoked": state == "revoked",
        "last_contact_s": 0,
        "age_s": 0,
        "labels": list(device.labels),
        "release": device.release or None,
        "model": (report and report.model) or None,
        "specialists": list(specialists),
        "other_specialists": max(report.specialist_count - len(specialists), 0) if report else 0,
        "manifest": report and report.rollout.number,
        "rollout": report and asdict(report.rollout) | {"summary": report.rollout.summary},
        **{name: report and getattr(report, name) for name in figures},
        "answers": msgspec.to_builtins(report and report.answers),
        "answers_before": msgspec.to_builtins(report and report.answers_before),
        "staged": [],
        "faults": list(report.faults) if report else [],
    }


def _describe_known(peer_id: str, state: State, member: KnownMember, keys: Keys) -> Json:
    """A device's last report. Unless it is online, its latest announcement may be newer."""
    report = None
    with suppress(BadPeer):
        report = decode(member.report, Report, STATUS.max_bytes)
    specialists = open_specialists(report, keys) if report else []
    entry = _describe(peer_id, state, report, specialists)
    if report and state == "online":
        return entry
    entry["uptime_s"] = None
    if announcement := member.announcement:
        device = announcement.device or DeviceInfo()
        entry |= {"name": device.name or None, "labels": list(device.labels)}
        entry |= {"release": device.release or None, "model": announcement.profile.model or None}
    return entry | {"faults": []} if state == "revoked" else entry


def _summarize(specialists: Iterable[Json]) -> list[Json]:
    """What the fleet is told of a node's specialists."""
    return [
        msgspec.to_builtins(_name_of(each)) | {"tenant": each["tenant"]} for each in specialists
    ]


def _name_of(specialist: Json) -> SpecialistName:
    return msgspec.convert(specialist, SpecialistName)


def _seal_specialists(specialists: Iterable[Json], keys: Keys) -> tuple[SealedSpecialist, ...]:
    """Those of a tenant with no key are left out."""
    shared = [each for each in specialists if each["tenant"] in keys.tenants]
    return tuple(_seal(each, keys) for each in shared[:MAX_SPECIALISTS])


def open_specialists(report: Report, keys: Keys) -> list[Json]:
    opened = []
    for each in report.specialists:
        if tenant := keys.tenant_tagged(each.tag):
            with suppress(BadPeer):  # it was sealed before a revocation
                plain = keys.unseal(tenant, each.sealed, _SEALED_AS)
                named = decode(plain, SpecialistName, len(plain))
                opened.append(msgspec.to_builtins(named) | {"tenant": tenant})
    return opened


def _seal(specialist: Json, keys: Keys) -> SealedSpecialist:
    tenant = specialist["tenant"]
    plain = encode(_name_of(specialist))
    return SealedSpecialist(keys.tag(tenant), keys.seal(tenant, plain, _SEALED_AS))
