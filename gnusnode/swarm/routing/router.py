"""The Router (§24.12): answer here or on a peer, and carry on elsewhere if that peer dies."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

import structlog
import trio

from gnusnode.chat.job import Answer, Answerer, Delta, Job
from gnusnode.chat.verification import VerifierRunner
from gnusnode.errors import Busy, Unavailable
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.routing.messages import ROUTE, ROUTE_2
from gnusnode.swarm.routing.routed_job import RoutedJob
from gnusnode.swarm.routing.server import RouteServer
from gnusnode.swarm.routing.targets import RouteTargets
from gnusnode.swarm.settings import SwarmSettings

log = structlog.get_logger()

MAX_ROUTED_JOBS = 256

Events = AsyncIterator[Delta | Answer]


class Router:
    """An `Answerer` that runs each job on this node or on a peer."""

    def __init__(
        self,
        local: Answerer | None,
        network: PeerNetwork,
        settings: SwarmSettings,
        profile: Callable[[], Profile],
        verifier_runner: VerifierRunner,
        pin: Callable[[Job], Job] = lambda job: job,
        *,
        model_thinks: bool = False,
    ) -> None:
        """`profile` is this node's own. `verifier_runner` checks peers' answers again."""
        self._default_route = settings.route
        self._targets = RouteTargets(local, network, profile, pin, model_thinks)
        self._verifier_runner = verifier_runner
        self._nursery: trio.Nursery | None = None
        if local is not None:
            server = RouteServer(self._targets, settings)
            network.serve(ROUTE, partial(server.serve, first_version=True))
            network.serve(ROUTE_2, server.serve)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            self._nursery = nursery
            task_status.started()
            try:
                if self._targets.spot_checks is not None:
                    await self._targets.spot_checks.run()
                await trio.sleep_forever()
            finally:
                self._nursery = None

    def answer(self, job: Job) -> AbstractAsyncContextManager[Events]:
        if (job.options.route or self._default_route) == "local_only":
            return self._targets.run_locally(job)
        return self._send(RoutedJob(job, self._targets, self._verifier_runner, allow_local=True))

    def answer_elsewhere(self, job: Job) -> AbstractAsyncContextManager[Events]:
        """On a peer, with whatever model it has: a second opinion."""
        return self._send(RoutedJob(job, self._targets, self._verifier_runner, allow_local=False))

    @asynccontextmanager
    async def _send(self, routed_job: RoutedJob) -> AsyncIterator[Events]:
        """The job has a task of its own, since it moves between streams as the client reads."""
        if self._nursery is None:
            raise Unavailable("The node is not routing now: it is starting or stopping.")
        if len(self._nursery.child_tasks) >= MAX_ROUTED_JOBS:
            raise Busy(f"{MAX_ROUTED_JOBS} requests are being routed already.")
        scope = trio.CancelScope()
        self._nursery.start_soon(_run, routed_job, scope)
        try:
            await routed_job.accepted()
            yield routed_job
        finally:
            scope.cancel()


async def _run(routed_job: RoutedJob, scope: trio.CancelScope) -> None:
    with scope:
        try:
            await routed_job.run()
        except Exception:
            log.exception("routing failed")  # one request's bug must not end the others
