"""A device as `fleet status --json` lists it. No I/O."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Literal

from gnusnode.constants import Json
from gnusnode.fleet.status.messages import (
    MAX_SPECIALISTS,
    STATUS,
    Report,
    SealedSpecialist,
    SpecialistName,
)
from gnusnode.swarm.membership.roster import KnownMember
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.profile import Device
from gnusnode.swarm.protocol.wire import BadPeer, decode, encode

State = Literal["online", "offline", "revoked", "unknown"]

NO_ANSWER = "It is connected, and does not answer."
_SEALED_AS = b"status"


def describe(
    peer_id: str,
    state: State,
    report: Report | None = None,
    specialists: Sequence[Json] = (),
    last_contact_s: int | None = 0,
) -> Json:
    """With no report, every figure is None."""
    device = report.device if report else Device()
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


def describe_known(
    peer_id: str, state: State, member: KnownMember, keys: Keys, last_contact_s: int | None
) -> Json:
    """A device that gave no report now: its last one, under its latest announcement."""
    report = None
    with suppress(BadPeer):
        report = decode(member.report, Report, STATUS.max_bytes)
    specialists = open_specialists(report, keys) if report else []
    entry = describe(peer_id, state, report, specialists, last_contact_s) | {"uptime_s": None}
    if announcement := member.announcement:
        device = announcement.device or Device()
        entry |= {"name": device.name or None, "labels": list(device.labels)}
        entry |= {"release": device.release or None, "model": announcement.profile.model or None}
    return entry | {"faults": []} if state == "revoked" else entry


def summarize(specialists: Iterable[Json]) -> list[Json]:
    """What the fleet is told of a node's specialists."""
    fields = ("name", "version", "tenant", "hash")
    return [{name: each[name] for name in fields} for each in specialists]


def seal_specialists(specialists: Iterable[Json], keys: Keys) -> tuple[SealedSpecialist, ...]:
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
                opened.append(asdict(named) | {"tenant": tenant})
    return summarize(opened)


def _seal(specialist: Json, keys: Keys) -> SealedSpecialist:
    tenant = specialist["tenant"]
    plain = encode(SpecialistName(specialist["name"], specialist["version"], specialist["hash"]))
    return SealedSpecialist(keys.tag(tenant), keys.seal(tenant, plain, _SEALED_AS))
