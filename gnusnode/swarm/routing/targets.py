"""This node and its peers, as places where a job can run."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

import trio

from gnusnode.chat.job import Answer, Answerer, Delta, Job
from gnusnode.errors import Unavailable
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.network import StreamProtocol, Unreachable
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.routing import client
from gnusnode.swarm.routing.loads import Loads
from gnusnode.swarm.routing.messages import ROUTE, ROUTE_2, Ask
from gnusnode.swarm.routing.ranking import RouteCandidate
from gnusnode.swarm.routing.spot_checks import SpotChecks, SpotCheckSample
from gnusnode.swarm.routing.translation import answered_as_released

USUAL_TOKEN_MS = 20.0


class RouteTargets:
    """The nodes that can run a job, with the load and speed seen of each."""

    def __init__(
        self,
        local: Answerer | None,
        network: PeerNetwork,
        profile: Callable[[], Profile],
        pin: Callable[[Job], Job],
        model_thinks: bool,
    ) -> None:
        """`pin` writes into a job what this node would choose for it, such as its specialist."""
        self.pin = pin
        self.model_thinks = model_thinks
        self.has_model = local is not None
        self.profile = profile
        self._local = local
        self._network = network
        self._loads = Loads()
        self.spot_checks = SpotChecks(local, network, self._idle) if local else None

    @property
    def near_cap(self) -> bool:
        return self._network.near_cap

    def this_node(self) -> RouteCandidate:
        load = self._loads.local
        return RouteCandidate(None, self.profile(), load.running, load.token_ms or USUAL_TOKEN_MS)

    def peers(self, tenant: str) -> list[RouteCandidate]:
        """Those that offer to serve, and have proved that they hold the tenant's key."""
        now, usual_ms = trio.current_time(), self._loads.local.token_ms or USUAL_TOKEN_MS
        offers = [
            (member, self._loads.of(member.peer_id))
            for member in self._network.members()
            if member.profile.serves_others and tenant in member.tenants
        ]
        return [
            RouteCandidate(
                member.peer_id,
                member.profile,
                load.estimate(member.profile.load, now),
                load.token_ms or usual_ms,
                member.latency_ms or 0.0,
                ROUTE_2 if ROUTE_2.name in member.protocols else ROUTE,
            )
            for member, load in offers
            if load.backoff_until <= now
        ]

    @asynccontextmanager
    async def run_locally(self, job: Job) -> AsyncIterator[AsyncIterator[Delta | Answer]]:
        if self._local is None:
            raise Unavailable(
                "This node has no model. Set `gnus.route` or `swarm.route` to `swarm`, "
                "so that a peer may answer."
            )
        self._loads.local.running += 1
        try:
            async with self._local.answer(job) as events:
                yield events
        finally:
            self._loads.local.running -= 1

    async def run_on_peer(
        self,
        peer_id: str,
        protocol: StreamProtocol,
        request: Ask,
        accepted: Callable[[], None],
        sink: client.Sink,
    ) -> Answer:
        """As `client.ask`. A peer that fails or refuses is left alone for a while."""
        load = self._loads.of(peer_id)
        load.running += 1
        try:
            return await client.ask(self._network, peer_id, protocol, request, accepted, sink)
        except (client.PeerRefused, Unreachable, BadPeer) as error:
            cause = error.cause if isinstance(error, client.PeerRefused) else "unable"
            load.backoff_until = trio.current_time() + client.BACKOFF_S[cause]
            raise
        finally:
            load.running -= 1
            load.ended.append(trio.current_time())

    def record(self, target: RouteCandidate, job: Job, answer: Answer) -> None:
        """Learn the target's speed from an answer, and perhaps check that answer later."""
        load, own, theirs = self._loads.of(target.peer_id), self.profile(), target.profile
        alike = target.protocol is ROUTE_2 or answered_as_released(job, self.model_thinks)
        if self.spot_checks and target.peer_id and theirs.fingerprint == own.fingerprint and alike:
            cut = answer.finish_reason == "length" and theirs.context < own.context
            asked = replace(job, max_tokens=len(answer.tokens) or 1) if cut else job
            self.spot_checks.offer(SpotCheckSample(asked, answer), first=not load.answered)
        load.answered = True
        load.learn_speed(answer.account)

    def _idle(self) -> bool:
        return self._loads.local.running == 0
