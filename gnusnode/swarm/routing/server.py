"""Answering for other nodes: only if the operator opted in, and only within the quota."""

import math
from contextlib import suppress
from dataclasses import replace

import trio

from gnusnode.base.errors import BadRequest, Busy, RequestError
from gnusnode.base.limits import HOUR_S, SlidingWindow
from gnusnode.base.wakeup import Wakeup
from gnusnode.inference.chat.job import Delta, Job
from gnusnode.swarm.protocol.network import Stream, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.routing.messages import (
    KEEP_ALIVE_S,
    MAX_TEXT,
    Refusal,
    RouteReply,
    RouteRequest,
    Unsupported,
    WireDelta,
    from_request,
    to_delta,
    to_done,
)
from gnusnode.swarm.routing.targets import RouteTargets
from gnusnode.swarm.settings import SwarmSettings

CHARACTERS_A_TOKEN = 4
STREAMED_S, UNSTREAMED_S = 0.1, 0.5  # between frames; the second only bounds what a crash loses


class ReplyBatcher:
    """The sender of a job's replies, which batches deltas and sends keep-alives."""

    def __init__(self, stream: Stream, interval_s: float) -> None:
        self._stream = stream
        self._interval_s = interval_s
        self._deltas: list[WireDelta] = []
        self._last: RouteReply | None = None
        self._wakeup, self._ended = Wakeup(), trio.Event()

    def put(self, *deltas: Delta) -> None:
        """With none, it tells the requester that its job was accepted."""
        self._deltas += map(to_delta, deltas)
        self._wakeup.set()

    def end(self, last: RouteReply) -> None:
        self._last = last
        self._wakeup.set()
        self._ended.set()

    async def deliver(self) -> None:
        """Sends until the last reply has gone. Raises `Unreachable`."""
        while True:
            await self._wakeup.wait(KEEP_ALIVE_S)
            deltas, last = tuple(self._deltas), self._last
            self._deltas = []
            await self._stream.send(replace(last or RouteReply(), deltas=deltas))
            if last is not None:
                return
            with trio.move_on_after(self._interval_s if deltas else 0):
                await self._ended.wait()


class RouteServer:
    """The serving end of routing."""

    def __init__(self, targets: RouteTargets, settings: SwarmSettings) -> None:
        self._targets = targets
        self._opted_in = settings.serve_others
        self._quota = SlidingWindow(settings.quota_tokens, HOUR_S)
        self._running = 0

    async def serve(self, stream: Stream) -> None:
        if not self._opted_in or not stream.member.tenants:
            await stream.send(RouteReply(refusal=Refusal("unable", "It does not serve this node.")))
            return
        request = await stream.receive(RouteRequest)
        try:
            job = from_request(request)
            refusal = self._refusal(job, request.fingerprint, stream.member.tenants)
        except Unsupported as error:
            refusal = _refusal_for(error)
        if refusal:
            await stream.send(RouteReply(refusal=refusal))
            return
        replies = ReplyBatcher(stream, STREAMED_S if job.stream else UNSTREAMED_S)
        self._running += 1
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_watch_for_hang_up, stream, nursery.cancel_scope)
                nursery.start_soon(self._serve, _for_serving(job), replies)
                with suppress(Unreachable):
                    await replies.deliver()
                nursery.cancel_scope.cancel()
        finally:
            self._running -= 1

    def _refusal(self, job: Job, fingerprint: str, proved: frozenset[str]) -> Refusal | None:
        profile = self._targets.profile()
        if job.tenant not in proved:
            return Refusal("unable", "It has no proof that this node holds the tenant's key.")
        if fingerprint != profile.fingerprint:
            return Refusal("unable", "It runs another model now.")
        if self._quota.left(trio.current_time()) <= _guess_tokens(job):
            return Refusal("quota", "It has spent its quota for this hour.")
        if self._targets.near_cap:
            return Refusal("quota", "Its traffic is running ahead of its monthly cap.")
        if self._running >= 2 * max(profile.slots, 1):  # its own clients need room in the queue
            return Refusal("busy", "It is busy.")
        return None

    async def _serve(self, job: Job, replies: ReplyBatcher) -> None:
        """Tokens are charged as they go, so that hanging up does not make them free."""
        charged = self._charge(_guess_tokens(job))
        try:
            async with self._targets.run_locally(job) as events:
                replies.put()
                while isinstance(event := await anext(events), Delta):
                    charged += self._charge(len(event.tokens))
                    replies.put(event)
            self._charge((event.prompt_tokens + len(event.tokens)) * (1 + event.repairs) - charged)
            replies.end(RouteReply(done=to_done(event)))
        except RequestError as error:
            replies.end(RouteReply(refusal=_refusal_for(error)))

    def _charge(self, tokens: int) -> int:
        self._quota.spend(tokens, trio.current_time())
        return tokens


async def _watch_for_hang_up(stream: Stream, work: trio.CancelScope) -> None:
    with suppress(Unreachable, BadPeer):
        await stream.receive(RouteReply, timeout_s=math.inf)
    work.cancel()


def _for_serving(job: Job) -> Job:
    """The job is not routed again, and its requester decides what a failure means."""
    options = replace(job.options, route="local_only")
    if options.on_failure == "error":
        options = replace(options, on_failure="report")
    return replace(job, stream=True, options=options)


def _guess_tokens(job: Job) -> int:
    return job.characters // CHARACTERS_A_TOKEN + len(job.resume)


def _refusal_for(error: RequestError) -> Refusal:
    message = str(error)[:MAX_TEXT]
    if isinstance(error, BadRequest) and error.code != "specialist_not_found":
        return Refusal("bad_request", message, error.code)
    return Refusal("busy" if isinstance(error, Busy) else "unable", message)
