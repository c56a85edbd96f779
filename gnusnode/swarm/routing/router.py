"""The Router (§24.12): answer here or on a peer, and carry on elsewhere if that peer dies."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace

import structlog
import trio

from gnusnode.base import failures
from gnusnode.base.errors import BadRequest, Busy, RequestError, Unavailable
from gnusnode.inference.chat.job import Answer, Answerer, Delta, Job
from gnusnode.inference.chat.roles import role_of, verifiers_of
from gnusnode.inference.chat.verification import StreamHoldback, VerifierRunner
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.routing.client import AnswerAccumulator, PeerRefused
from gnusnode.swarm.routing.messages import ROUTE, Unsupported, to_request
from gnusnode.swarm.routing.server import RouteServer
from gnusnode.swarm.routing.targets import RouteCandidate, RouteTargets, rank
from gnusnode.swarm.settings import SwarmSettings

log = structlog.get_logger()

MAX_ROUTED_JOBS = 256
MAX_PEERS_TRIED = 4  # for one job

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
    ) -> None:
        """`profile` is this node's own. `verifier_runner` checks peers' answers again."""
        self._default_route = settings.route
        self._targets = RouteTargets(local, network, profile, pin)
        self._verifier_runner = verifier_runner
        self._nursery: trio.Nursery | None = None
        if local is not None:
            network.serve(ROUTE, RouteServer(self._targets, settings).serve)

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
    async def _send(self, routed_job: "RoutedJob") -> AsyncIterator[Events]:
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


async def _run(routed_job: "RoutedJob", scope: trio.CancelScope) -> None:
    with scope, failures.contain("routing"):  # one request's bug must not end the others
        await routed_job.run()


class RoutedJob:
    """A job, tried on one node after another. `run` writes the events that the client reads."""

    def __init__(
        self, job: Job, targets: RouteTargets, verifier_runner: VerifierRunner, *, allow_local: bool
    ) -> None:
        self._job = job
        self._targets = targets
        self._verifier_runner = verifier_runner
        self._role = role_of(job)
        self._verifiers = verifiers_of(job, self._role)
        own = targets.profile()
        self._allow_local = allow_local and targets.has_model and self._role in own.roles
        # A node that could answer by itself takes no other model's answer.
        self._fingerprint = own.fingerprint if self._allow_local else None
        self._context = own.context if self._allow_local else 0
        self._allow_peers = not (self._allow_local and targets.near_cap)  # saves traffic
        self._tried: set[str | None] = set()
        self._released: list[Delta] = []  # to the client, so the next node resumes from them
        self._taken = trio.Event()
        self._failure: RequestError | None = None
        # A slow client blocks no node. The answer's own limit bounds what waits here.
        self._send, self._receive = trio.open_memory_channel[Delta | Answer](math.inf)

    async def accepted(self) -> None:
        """Waits until a node has taken the job, and raises if none will."""
        await self._taken.wait()
        if self._failure is not None and not self._receive.statistics().current_buffer_used:
            raise self._failure

    def __aiter__(self) -> "RoutedJob":
        return self

    async def __anext__(self) -> Delta | Answer:
        try:
            return await self._receive.receive()
        except trio.EndOfChannel:
            raise self._failure or StopAsyncIteration from None

    async def run(self) -> None:
        failure: RequestError | None = Unavailable("The node gave up on this request.")
        try:
            await self._try_targets()
            failure = None
        except RequestError as error:
            failure = error
        finally:
            self._failure = failure
            self._send.close()
            self._taken.set()

    async def _try_targets(self) -> None:
        failure: RequestError | None = None
        while (target := self._next_target()) is not None:
            self._tried.add(target.peer_id)
            try:
                if target.peer_id is None:
                    return await self._run_locally(target)
                return await self._run_on_peer(target, target.peer_id)
            except Unsupported as error:
                self._allow_peers = False
                failure = failure or Unavailable(f"No peer can take this. {error}", code="no_peer")
            except Busy as error:
                failure = error
            except (PeerRefused, Unreachable, BadPeer) as error:
                log.info("peer did not answer", peer=target.peer_id, cause=type(error).__name__)
                failure = failure if isinstance(failure, Busy) else _client_error(target, error)
                if self._released:
                    self._fingerprint = target.profile.fingerprint
        raise failure or Unavailable(
            f"No peer can take this request. It needs one that serves others, holds the key of "
            f"the tenant {self._job.tenant}, has the role {self._role}, and has room for it.",
            code="no_peer",
        )

    def _next_target(self) -> RouteCandidate | None:
        targets = [self._targets.this_node()] if self._allow_local else []
        if self._allow_peers and len(self._tried - {None}) < MAX_PEERS_TRIED:
            targets += self._targets.peers(self._job.tenant)
        untried = [target for target in targets if target.peer_id not in self._tried]
        ranked = rank(self._job, self._role, untried, self._fingerprint, self._context)
        return next(iter(ranked), None)

    async def _run_locally(self, target: RouteCandidate) -> None:
        job = self._remainder()
        try:
            async with self._targets.run_locally(job) as events:
                self._taken.set()
                async for event in events:
                    if isinstance(event, Answer):
                        self._targets.record(target, job, event)
                    self._send.send_nowait(event)
        except BadRequest as error:
            if not job.resume:
                raise
            message = f"A peer stopped mid-answer, and what it wrote cannot be continued. {error}"
            raise Unavailable(message, code="peer_lost") from None

    async def _run_on_peer(self, target: RouteCandidate, peer_id: str) -> None:
        pinned = self._targets.pin(self._remainder()) if self._allow_local else self._remainder()
        # This node checks the confidence, and needs the calls to say what it withheld.
        asked = replace(pinned, options=replace(pinned.options, min_confidence=None))
        job = replace(pinned, stream=True)
        accumulator, holdback = AnswerAccumulator(job), StreamHoldback(job, self._verifiers)
        for delta in self._released:
            accumulator.add(delta)
            holdback.skip(delta)

        def take(delta: Delta) -> None:
            accumulator.add(delta)
            if holdback.admits(delta):
                self._released.append(delta)
                self._stream(delta)

        request = to_request(asked, target.profile.fingerprint)
        done = await self._targets.run_on_peer(peer_id, request, self._taken.set, take)
        written = replace(accumulator.complete(done), role=self._role)
        self._targets.record(target, asked, written)
        # The peer is not trusted, and has not got this operator's dry runs and compilers.
        own = [name for name in self._verifiers if name != "verifier_elm"]
        final = (await self._verifier_runner.review(job, written, own)).settle(job)
        for delta in holdback.rest(written, final):
            self._stream(delta)
        self._send.send_nowait(final)

    def _stream(self, delta: Delta) -> None:
        if self._job.stream:
            self._send.send_nowait(delta)

    def _remainder(self) -> Job:
        return replace(
            self._job, resume=tuple(token.id for delta in self._released for token in delta.tokens)
        )


def _client_error(
    target: RouteCandidate, error: PeerRefused | Unreachable | BadPeer
) -> RequestError:
    if not isinstance(error, PeerRefused):
        return Unavailable(
            f"The peer {target.peer_id} stopped answering, and no other node with its model "
            "could go on.",
            code="peer_lost",
        )
    if error.cause == "bad_request":
        return BadRequest(str(error), code=error.code)
    kind = Unavailable if error.cause == "unable" else Busy
    return kind(f"The peer {target.peer_id} refused, and no other could answer. {error}")
