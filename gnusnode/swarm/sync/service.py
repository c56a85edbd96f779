"""One sync, in order: a node publishes, notifies, is pulled from. `SyncState` makes each choice."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from random import Random
from typing import TypeVar

import structlog
import trio

from gnusnode.base import failures
from gnusnode.base.constants import MB
from gnusnode.base.limits import HOUR_S, Backoff, RetryQueue, TokenBucket
from gnusnode.base.wakeup import Wakeup
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.peers.accuracy import AccuracyChange
from gnusnode.inference.vtg.peers.fragment import Fragment, FragmentLabel
from gnusnode.inference.vtg.states import short_hash
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.identity import peer_id_of
from gnusnode.swarm.protocol.network import GossipMessage, Member, Stream, Unreachable
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.sync.messages import (
    ANNOUNCEMENTS,
    NOTICE,
    SYNC,
    Delivery,
    Listing,
    ListingRequest,
    Notice,
    Sealed,
    SealedChannel,
    Want,
    sign_label,
)
from gnusnode.swarm.sync.state import Pull, SyncState

T = TypeVar("T")

log = structlog.get_logger()

ROUND_S = 0.5  # between two rounds of publishing
CPU_S, CPU_PERIOD_S = 12, 600  # for publishing, and rebuilding peer edges
IDLE_TIMEOUT_S = 3.0  # the longest that a step waits for the engine to be idle
EXCLUSIVE_S = 2.0  # a pull runs alone for this long, so that two seldom fetch the same fragment
CONVERSATION_S = 60.0  # the timeout of a whole stream
NEAR_CAP_WAIT_S = 60.0
FIRST_SEARCH_S = 4.0
SUSPENSION_PENALTY, PROVEN_REWARD = 10, 3  # to an origin's reputation


class SyncService:
    """Publishes this node's fragments, pulls its peers', and serves their pulls."""

    def __init__(
        self,
        network: PeerNetwork,
        graph: Graph,
        *,
        wait_idle: Callable[[], Awaitable[object]] = trio.lowlevel.checkpoint,
        profile: Callable[[], Profile] = Profile,
        policy_hash: Callable[[], str] = str,
    ) -> None:
        """Call it on trio's thread. The profile and the policy's hash only rank fragments."""
        self.last_pull: float | None = None  # wall time of the latest that finished
        self._network, self._graph = network, graph
        self._wait_idle, self._profile, self._policy_hash = wait_idle, profile, policy_hash
        self._random = Random()
        self._wake_puller, self._wake_publisher = Wakeup(), Wakeup()
        self._learned = True
        self._prunings = 0
        intake = TokenBucket(graph.settings.hourly_intake_mb * MB, HOUR_S, trio.current_time)
        self._states: dict[str, SyncState] = {}
        for tenant in filter(graph.shares, graph.tenants):
            store, tag = graph.fragments(tenant), network.keys.tag(tenant)
            self._states[tenant] = SyncState(store, tag, intake, trio.current_time, self._random)
        graph.preferences.origin = network.identity.public_key
        graph.preferences.blocked = lambda origin: not network.standing(peer_id_of(origin))
        network.serve(SYNC, self._serve)
        network.serve(NOTICE, self._serve_notice)
        network.subscribe(ANNOUNCEMENTS, self._on_announcement)
        network.on_join(self._on_join)
        network.on_quarantine(self._on_quarantine)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        soon = trio.lowlevel.current_trio_token().run_sync_soon
        on_learned = partial(soon, self._on_learned)

        def on_accuracy_change(origin: bytes, change: AccuracyChange) -> None:
            soon(self._on_accuracy_change, origin, change)

        self._graph.on_learned.append(on_learned)
        self._graph.on_accuracy_change.append(on_accuracy_change)
        try:
            async with trio.open_nursery() as nursery:
                for member in self._network.members():
                    self._on_join(member)
                nursery.start_soon(self._pull_loop, nursery)
                nursery.start_soon(self._publish_loop, nursery)
                nursery.start_soon(self._search_loop)
                task_status.started()
        finally:
            self._graph.on_learned.remove(on_learned)
            self._graph.on_accuracy_change.remove(on_accuracy_change)

    # The node that has learned

    def _on_learned(self) -> None:
        self._learned = True
        self._wake_publisher.set()

    async def _publish_loop(self, nursery: trio.Nursery) -> None:
        cpu = TokenBucket(CPU_S, CPU_PERIOD_S, trio.current_time)
        while True:
            await self._yield_to_requests()
            if learned := self._learned and bool(self._network.members()):
                self._learned = False
            published, cpu_s = await trio.to_thread.run_sync(self._publish, learned, self._traits())
            cpu.spend(cpu_s)
            for state in published:
                state.on_publish()
            if self._prunings != self._graph.prunings:
                self._prunings = self._graph.prunings
                for state in self._active().values():
                    state.reset_cursors()
                self._wake_puller.set()
            if near_cap := self._network.near_cap:
                self._wake_publisher.set()
            else:
                await self._send_notices(nursery)
            await trio.sleep(max(ROUND_S, cpu.wait_s(0), NEAR_CAP_WAIT_S * near_cap))
            due = (each.next_send_at for each in self._active().values())
            await self._wake_publisher.wait_until(min(due, default=math.inf))

    def _publish(self, learned: bool, traits: bytes) -> tuple[list[SyncState], float]:
        """Bring this node's fragments and the peer edges up to date. It runs in a worker thread."""
        began, graph = time.thread_time(), self._graph
        graph.preferences.traits = traits
        published = []
        for tenant, state in self._active().items() if learned else ():
            sign = partial(sign_label, self._network.identity, state.tag)
            # The clock only keeps numbers rising if the shard is lost. A wrong one does no harm.
            with failures.contain("the graph"):
                if graph.publish(tenant, sign, floor=int(time.time())):
                    published.append(state)
        with failures.contain("the graph"):
            graph.rebuild_peer_edges()
        return published, time.thread_time() - began

    def _traits(self) -> bytes:
        mine = self._profile()
        traits = (mine.roles, self._policy_hash(), mine.device_class, mine.verification_modes)
        texts = (each if isinstance(each, str) else ",".join(sorted(each)) for each in traits)
        return bytes(short_hash(text.encode())[0] for text in texts)

    async def _send_notices(self, nursery: trio.Nursery) -> None:
        for tenant, state in self._active().items():
            neighbours = self._neighbours(tenant)
            state.queue_notices(neighbours)
            while peer := state.notices.take():
                nursery.start_soon(self._notify, peer, tenant)
            notice = state.announcement()
            if notice and self._network.size > len(neighbours) + 1:
                me = self._network.identity.peer_id
                channel = SealedChannel(self._network.keys, tenant, me, "")
                await self._network.publish(ANNOUNCEMENTS, channel.seal(notice))

    async def _notify(self, peer: str, tenant: str) -> None:
        queue = self._states[tenant].notices
        with self._with_retry(queue, peer):
            async with self._network.open(peer, NOTICE) as stream:
                channel = self._channel(stream, tenant)
                await stream.send(channel.seal(self._state(tenant).notice(peer)))
                await stream.receive(bool)
            queue.succeeded(peer)
            return
        self._wake_publisher.set()

    # The node that lacks it

    async def _serve_notice(self, stream: Stream) -> None:
        with suppress(Unreachable):
            channel, notice = await self._accept(stream, Notice)
            self._state(channel.tenant).on_notice(channel.there, notice)
            self._wake_puller.set()
            await stream.send(True)

    def _on_announcement(self, gossip: GossipMessage[Sealed]) -> None:
        tenant = self._network.keys.tenant_tagged(gossip.message.tenant)
        if tenant is not None and (state := self._active().get(tenant)):
            with suppress(Unreachable):
                channel = SealedChannel(self._network.keys, tenant, "", gossip.signer)
                notice = channel.open(gossip.message, Notice)
                neighbours = self._neighbours(tenant)
                state.on_announcement(gossip.signer, notice, neighbours, self._network.size)
                self._wake_puller.set()

    def _on_join(self, member: Member) -> None:
        for tenant in member.tenants & self._active().keys():
            self._states[tenant].on_join(member.peer_id)
        self._wake_publisher.set()
        self._wake_puller.set()

    async def _search_loop(self) -> None:
        """Pull from an unconnected member with the same model, soon at first and then hourly."""
        searches = Backoff(FIRST_SEARCH_S, HOUR_S)
        while True:
            wait_s = searches.next_s()
            await trio.sleep(wait_s)
            model, members = self._profile().fingerprint, self._network.members()
            same_model = [each for each in members if model and each.profile.fingerprint == model]
            unconnected = [each.peer_id for each in same_model if not each.connected]
            for tenant, state in self._active().items():
                isolated = not any(tenant in each.tenants for each in same_model)
                if unconnected and (isolated or wait_s == HOUR_S):
                    state.pulls.add(self._random.choice(unconnected))
                    self._wake_puller.set()

    async def _pull_loop(self, nursery: trio.Nursery) -> None:
        while True:
            due = (each.pulls.next_at for each in self._active().values())
            await self._wake_puller.wait_until(min(due, default=math.inf))
            await self._yield_to_requests()
            for tenant, state in self._active().items():
                wait_s = NEAR_CAP_WAIT_S if self._network.near_cap else state.intake.wait_s(1)
                if wait_s > 0:
                    await trio.sleep(wait_s)
                elif peer := state.pulls.take():
                    done = trio.Event()
                    nursery.start_soon(self._pull, peer, tenant, done)
                    with trio.move_on_after(EXCLUSIVE_S):
                        await done.wait()

    async def _pull(self, peer: str, tenant: str, done: trio.Event) -> None:
        kept: list[Fragment] = []  # a pull that breaks off keeps what it got
        with self._with_retry(self._states[tenant].pulls, peer):
            async with self._network.open(peer, SYNC) as stream:
                channel = self._channel(stream, tenant)
                await stream.send(channel.seal(self._state(tenant).ask(peer)))
                pull = Pull(self._state(tenant), await channel.receive(stream, Listing))
                while pull.listing.labels:
                    want = pull.want()
                    await stream.send(channel.seal(want))
                    if not want.places:
                        break
                    kept += pull.take(await channel.receive(stream, Delivery))
                self._state(tenant).finish(peer, pull)
            self.last_pull = time.time()
        done.set()
        self._wake_puller.set()
        if kept:
            log.debug("fragments pulled", peer=peer, fragments=len(kept))
            with failures.contain("the graph"):
                await trio.to_thread.run_sync(self._graph.restore, tenant, kept)
            self._wake_publisher.set()

    # The first node again

    async def _serve(self, stream: Stream) -> None:
        if self._network.near_cap:
            return
        with suppress(Unreachable), trio.move_on_after(CONVERSATION_S):
            channel, ask = await self._accept(stream, ListingRequest)
            listing = self._state(channel.tenant).listing(channel.there, ask)
            await stream.send(channel.seal(listing))
            unsent = dict(enumerate(FragmentLabel.unpack_all(listing.labels)))
            while listing.labels:
                want = await channel.receive(stream, Want)
                if not want.places:
                    break
                await stream.send(channel.seal(self._state(channel.tenant).delivery(unsent, want)))

    # What answers show of an origin

    @failures.contain("the swarm")  # trio does not outlive an error in `run_sync_soon`
    def _on_accuracy_change(self, origin: bytes, change: AccuracyChange) -> None:
        self._wake_publisher.set()
        peer = peer_id_of(origin)
        if change == "proven":
            self._network.reward(peer, PROVEN_REWARD)
        elif change == "suspended":
            self._network.penalize(peer, "its fragments keep failing", SUSPENSION_PENALTY)

    def _on_quarantine(self, peer: str) -> None:
        self._graph.prune()
        self._wake_publisher.set()

    # Shared steps

    @contextmanager
    def _with_retry(self, queue: RetryQueue, peer: str) -> Iterator[None]:
        try:
            with trio.fail_after(CONVERSATION_S):
                yield
        except (Unreachable, BadPeer, trio.TooSlowError) as error:
            log.debug("sync failed", peer=peer, cause=str(error))
            queue.failed(peer)
            if not any(peer in self._neighbours(tenant) for tenant in self._states):
                queue.drop(peer)  # if it comes back, it joins again

    async def _yield_to_requests(self) -> None:
        with trio.move_on_after(IDLE_TIMEOUT_S):
            await self._wait_idle()

    async def _accept(self, stream: Stream, kind: type[T]) -> tuple[SealedChannel, T]:
        sealed = await stream.receive(Sealed)
        channel = self._channel(stream, self._network.keys.tenant_tagged(sealed.tenant))
        return channel, channel.open(sealed, kind)

    def _channel(self, stream: Stream, tenant: str | None) -> SealedChannel:
        if tenant is None or tenant not in stream.member.tenants:
            raise Unreachable("the peer has not proved that it holds the tenant's key")
        here = self._network.identity.peer_id
        return SealedChannel(self._network.keys, tenant, here, stream.member.peer_id)

    def _state(self, tenant: str) -> SyncState:
        if not self._graph.shares(tenant):
            raise Unreachable("the tenant was forgotten")
        return self._states[tenant]

    def _active(self) -> dict[str, SyncState]:
        """The tenants that have not been forgotten."""
        return {tenant: each for tenant, each in self._states.items() if self._graph.shares(tenant)}

    def _neighbours(self, tenant: str) -> set[str]:
        return {each.peer_id for each in self._network.members() if tenant in each.tenants}
