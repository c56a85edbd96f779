"""Lists the fleet: the devices that answer now, and what is remembered of the others."""

import time
from collections.abc import Callable
from dataclasses import replace

import trio

from gnusnode.constants import Json
from gnusnode.fleet.status import devices
from gnusnode.fleet.status.messages import ROSTER, Report
from gnusnode.fleet.status.streams import StatusStreams
from gnusnode.fleet.status.survey import Route, Survey
from gnusnode.limits import RateLimiter
from gnusnode.swarm.membership.roster import KnownMember
from gnusnode.swarm.protocol.identity import peer_id_of, public_key_of
from gnusnode.swarm.protocol.wire import encode
from gnusnode.swarm.swarm import Swarm

SURVEYS_PER_MINUTE = 120  # beyond it, the latest list is given again
ROSTERS_ASKED = 3
NO_KEY = "This swarm has no key, so its members tell neither their names nor how they are."
ALONE = "This node is in no swarm. Start it with --listen or --bootstrap."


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
            self._streams = StatusStreams(swarm.network, swarm.roster, self._sealed_report)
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
        specialists = devices.summarize(self._specialists())
        state: devices.State = "revoked" if revoked else "online"
        listed = [
            devices.describe(self._peer_id, state, self._report(), specialists),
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
        sealed = devices.seal_specialists(held, self._swarm.network.keys)
        return replace(self._report(), specialist_count=len(held), specialists=sealed)


async def _survey(swarm: Swarm, streams: StatusStreams) -> Survey:
    me = swarm.network.identity.public_key
    survey = Survey(streams, me, set(map(public_key_of, swarm.roster.members)))
    await survey.run()
    # Bootstrap nodes first, since every device connects to them.
    neighbours = swarm.roster.neighbours
    asked = [peer for peer in neighbours if public_key_of(peer) in survey.replies]
    asked.sort(key=lambda peer: peer not in swarm.address_book.bootstrap)
    with trio.move_on_after(2 * ROSTER.timeout_s):
        async with trio.open_nursery() as nursery:
            for peer_id in asked[:ROSTERS_ASKED]:
                nursery.start_soon(streams.recall, peer_id, survey.replies.keys())
    roster = swarm.roster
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
            specialists = devices.open_specialists(report, keys)
            listed.append(devices.describe(peer_id, "online", report, specialists))
            continue
        state: devices.State = "offline"
        if peer_id in revoked:
            state = "revoked"
        elif survey is None and peer_id in swarm.roster.neighbours:
            state, silent_s = "online", 0
        elif survey is None and silent_s is None:
            state = "unknown"  # a swarm with no key cannot be asked
        member = roster.members.get(peer_id) or KnownMember()
        listed.append(devices.describe_known(peer_id, state, member, keys, silent_s))
        if state == "offline" and key in silent:
            listed[-1]["faults"].append(devices.NO_ANSWER)
    return listed
