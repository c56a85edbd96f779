"""Lists the fleet: the devices that answer now, and what is remembered of the others."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Literal

import msgspec
import trio

from gnusnode.base.constants import Json
from gnusnode.base.limits import RateLimiter
from gnusnode.fleet.status.messages import (
    MAX_SPECIALISTS,
    ROSTER,
    STATUS,
    Report,
    SealedSpecialist,
    SpecialistName,
)
from gnusnode.fleet.status.survey import Route, StatusStreams, Survey
from gnusnode.swarm.membership.roster import KnownMember
from gnusnode.swarm.protocol.identity import peer_id_of, public_key_of
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.profile import DeviceInfo
from gnusnode.swarm.protocol.wire import BadPeer, decode, encode
from gnusnode.swarm.swarm import Swarm

SURVEYS_PER_MINUTE = 120  # beyond it, the latest list is given again
ROSTERS_ASKED = 3
NO_KEY = "This swarm has no key, so its members tell neither their names nor how they are."
ALONE = "This node is in no swarm. Start it with --listen or --bootstrap."
NO_ANSWER = "It is connected, and does not answer."
_SEALED_AS = b"status"

State = Literal["online", "offline", "revoked", "unknown"]


class FleetStatus:
    """Answers `fleet status` for this node's operator, and for the other members'."""

    def __init__(
        self,
        peer_id: str,
        swarm: Swarm | None,
        report: Callable[[], Report],
        specialists: Callable[[], list[Json]],
    ) -> None:
        """`report` leaves the specialists out, since they are sealed here."""
        self._peer_id, self._swarm = peer_id, swarm
        self._report, self._specialists = report, specialists
        self._streams: StatusStreams | None = None
        if swarm and swarm.network.keys.swarm_key:
            self._streams = StatusStreams(swarm.network, self._sealed_report)
        self._one_at_a_time = trio.Lock()
        self._rate = RateLimiter(SURVEYS_PER_MINUTE)
        self._others: list[Json] = []
        self._routes: dict[bytes, Route] = {}

    async def gather(self) -> Json:
        swarm, began = self._swarm, time.monotonic()
        async with self._one_at_a_time:
            if swarm and self._rate.allows(None, began):
                survey = await _survey(swarm, self._streams) if self._streams else None
                self._others = _describe_others(swarm, survey)
                self._routes = survey.routes if survey else {}
        revoked = swarm and self._peer_id in swarm.revocations.revoked
        specialists = _summarize(self._specialists())
        state: State = "revoked" if revoked else "online"
        listed = [
            _describe(self._peer_id, state, self._report(), specialists),
            *self._others,
        ]
        listed.sort(key=lambda each: (not each["name"], each["name"] or "", each["peer_id"]))
        note = ALONE if swarm is None else None if self._streams else NO_KEY
        return {"peer_id": self._peer_id, "note": note, "devices": listed}

    def route_to(self, peer_id: str) -> tuple[str, ...]:
        """The members through which the latest survey reached a device, and then the device."""
        return tuple(map(peer_id_of, self._routes.get(public_key_of(peer_id), ())))

    def _sealed_report(self) -> Report:
        assert self._swarm
        held = self._specialists()
        sealed = _seal_specialists(held, self._swarm.network.keys)
        return replace(self._report(), specialist_count=len(held), specialists=sealed)


async def _survey(swarm: Swarm, streams: StatusStreams) -> Survey:
    me, roster = swarm.network.identity.public_key, swarm.roster
    survey = Survey(streams, me, set(map(public_key_of, roster.members)))
    await survey.run()
    # Bootstrap nodes first, since every device connects to them.
    asked = [peer for peer in roster.neighbours if public_key_of(peer) in survey.replies]
    asked.sort(key=lambda peer: peer not in swarm.address_book.bootstrap)
    with trio.move_on_after(2 * ROSTER.timeout_s):
        async with trio.open_nursery() as nursery:
            for peer_id in asked[:ROSTERS_ASKED]:
                nursery.start_soon(streams.recall, peer_id, survey.replies.keys())
    for key, reply in survey.replies.items():
        if key != me and roster.admits(peer_id_of(key)):
            roster.hear(peer_id_of(key))
            roster.keep_report(peer_id_of(key), encode(reply.report))
        for lost, silent_s in reply.lost:
            if peer_id_of(lost) in roster.members:
                roster.hear(peer_id_of(lost), silent_s)
    return survey


def _describe_others(swarm: Swarm, survey: Survey | None) -> list[Json]:
    roster, keys, revoked = swarm.roster, swarm.network.keys, swarm.revocations.revoked
    known = swarm.known_members() | revoked
    silent = survey.silent if survey else set()
    replied = set(map(peer_id_of, survey.replies if survey else ()))
    listed = []
    for peer_id in (known | replied) - {swarm.network.identity.peer_id}:
        key, silent_s = public_key_of(peer_id), roster.silent_s(peer_id)
        if survey and peer_id in replied and peer_id not in revoked:
            report = survey.replies[key].report
            specialists = open_specialists(report, keys)
            listed.append(_describe(peer_id, "online", report, specialists))
            continue
        state: State = "offline"
        if peer_id in revoked:
            state = "revoked"
        elif survey is None and peer_id in roster.neighbours:
            state, silent_s = "online", 0
        elif survey is None and silent_s is None:
            state = "unknown"  # a swarm with no key cannot be asked
        member = roster.members.get(peer_id) or KnownMember()
        listed.append(_describe_known(peer_id, state, member, keys, silent_s))
        if state == "offline" and key in silent:
            listed[-1]["faults"].append(NO_ANSWER)
    return listed


def _describe(
    peer_id: str,
    state: State,
    report: Report | None = None,
    specialists: Sequence[Json] = (),
    last_contact_s: int | None = 0,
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
        "last_contact_s": last_contact_s,
        "labels": list(device.labels),
        "release": device.release or None,
        "model": (report and report.model) or None,
        "specialists": list(specialists),
        "other_specialists": max(report.specialist_count - len(specialists), 0) if report else 0,
        "manifest": report and report.rollout.number,
        "rollout": report and asdict(report.rollout) | {"summary": report.rollout.summary},
        **{name: report and getattr(report, name) for name in figures},
        "faults": list(report.faults) if report else [],
    }


def _describe_known(
    peer_id: str, state: State, member: KnownMember, keys: Keys, last_contact_s: int | None
) -> Json:
    """A device that gave no report now: its last one, under its latest announcement."""
    report = None
    with suppress(BadPeer):
        report = decode(member.report, Report, STATUS.max_bytes)
    specialists = open_specialists(report, keys) if report else []
    entry = _describe(peer_id, state, report, specialists, last_contact_s) | {"uptime_s": None}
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
