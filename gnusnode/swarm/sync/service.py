"""Keeps the graph in step with the swarm: the tasks that drive each tenant's `SyncState`."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from random import Random

import structlog
import trio

from gnusnode.constants import MB
from gnusnode.limits import HOUR_S, TokenBucket
from gnusnode.swarm.protocol.identity import peer_id_of
from gnusnode.swarm.protocol.network import GossipMessage, Member, Network, Stream, Unreachable
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.sync.messages import ANNOUNCEMENTS, NOTICE, SYNC, Notice, Sealed, SealedChannel
from gnusnode.swarm.sync.retry_queue import RetryQueue
from gnusnode.swarm.sync.signing import sign_label
from gnusnode.swarm.sync.state import SyncState
from gnusnode.swarm.sync.streams import SyncStreams
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.peers.accuracy import AccuracyChange
from gnusnode.vtg.peers.fragment import Fragment
from gnusnode.vtg.publish import issue, restore
from gnusnode.vtg.states import short_hash

log = structlog.get_logger()

ROUND_S = 0.5  # between two looks at what was learned
CPU_S, CPU_PERIOD_S = 12, 600  # for issuing and digesting
TIMEOUT_S = 3.0  # for the engine to be idle
TURN_S, CONVERSATION_S = 2.0, 60.0  # a pull has the node to itself for the first, to avoid repeats
THRIFT_S = 60.0
FIRST_SEARCH_S = 4.0
FAILING_EDGES, SOUND_EDGES = 10, 3  # what the graph's findings do to a peer's standing


class Wakeup:
    def __init__(self) -> None:
        self._rung = trio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, deadline: float) -> None:
        with trio.move_on_at(deadline):
            await self._rung.wait()
        self._rung = trio.Event()


class SyncService:
    def __init__(
        self,
        network: Network,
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
        self._to_pull, self._to_tell = Wakeup(), Wakeup()
        self._learned = True
        self._reviews = 0
        clock, keys = trio.current_time, network.keys
        intake = TokenBucket(graph.settings.hourly_intake_mb * MB, HOUR_S, clock)
        self._exchanges = {
            tenant: SyncState(holdings, keys.tag(tenant), intake, clock, self._random)
            for tenant, holdings in graph.peer_graph.holdings.items()
        }
        self._streams = SyncStreams(network, graph, self._exchanges)
        graph.peer_graph.interest.origin = network.identity.public_key
        graph.peer_graph.interest.blocked = lambda origin: not network.standing(peer_id_of(origin))
        network.serve(SYNC, self._serve)
        network.serve(NOTICE, self._take_notice)
        network.subscribe(ANNOUNCEMENTS, self._overhear)
        network.on_join(self._meet)
        network.on_quarantine(self._block)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        soon = trio.lowlevel.current_trio_token().run_sync_soon
        on_change = partial(soon, self._note_learning)

        def on_finding(origin: bytes, finding: AccuracyChange) -> None:
            soon(self._report, origin, finding)

        self._graph.changed.append(on_change)
        self._graph.findings.append(on_finding)
        try:
            async with trio.open_nursery() as nursery:
                for member in self._network.members():
                    self._meet(member)
                nursery.start_soon(self._keep_pulling, nursery)
                nursery.start_soon(self._keep_telling, nursery)
                nursery.start_soon(self._keep_searching)
                task_status.started()
        finally:
            self._graph.changed.remove(on_change)
            self._graph.findings.remove(on_finding)

    async def _keep_pulling(self, nursery: trio.Nursery) -> None:
        while True:
            await self._to_pull.wait(
                _earliest(each.pulls.next_at for each in self._open().values())
            )
            await self._yield_to_requests()
            for tenant, exchange in self._open().items():
                if (wait_s := THRIFT_S * self._network.near_cap or exchange.intake.wait_s(1)) > 0:
                    await trio.sleep(wait_s)
                elif peer := exchange.pulls.take():
                    done = trio.Event()
                    nursery.start_soon(self._pull, peer, tenant, done)
                    with trio.move_on_after(TURN_S):
                        await done.wait()

    async def _pull(self, peer: str, tenant: str, done: trio.Event) -> None:
        kept: list[Fragment] = []
        with self._attempt(self._exchanges[tenant].pulls, peer):
            await self._streams.pull(peer, tenant, kept)
            self.last_pull = time.time()
        done.set()
        self._to_pull.ring()
        if kept:
            log.debug("fragments pulled", peer=peer, fragments=len(kept))
            await trio.to_thread.run_sync(restore, self._graph, tenant, kept)
            self._to_tell.ring()

    async def _keep_telling(self, nursery: trio.Nursery) -> None:
        cpu = TokenBucket(CPU_S, CPU_PERIOD_S, trio.current_time)
        while True:
            await self._yield_to_requests()
            if learned := self._learned and bool(self._network.members()):
                self._learned = False
            issuers, cpu_s = await trio.to_thread.run_sync(self._prepare, learned, self._traits())
            cpu.spend(cpu_s)
            for exchange in issuers:
                exchange.issued()
            if self._reviews != self._graph.peer_graph.reviews:
                self._reviews = self._graph.peer_graph.reviews
                for exchange in self._open().values():
                    exchange.reconsider()
                self._to_pull.ring()
            if near_cap := self._network.near_cap:
                self._to_tell.ring()
            else:
                await self._tell(nursery)
            await trio.sleep(max(ROUND_S, cpu.wait_s(0), THRIFT_S * near_cap))
            times = (min(each.notices.next_at, each.announce_at) for each in self._open().values())
            await self._to_tell.wait(_earliest(times))

    def _prepare(self, learned: bool, traits: bytes) -> tuple[list[SyncState], float]:
        """Bring hearsay and this node's fragments up to date. It runs in a worker thread."""
        began, graph = time.thread_time(), self._graph
        graph.peer_graph.interest.traits = traits
        graph.digest()
        issuers = []
        for tenant, exchange in self._open().items() if learned else ():
            sign = partial(sign_label, self._network.identity, exchange.tag)
            # The clock only keeps numbers rising if the shard is lost. A wrong one does no harm.
            if issue(graph, tenant, sign, floor=int(time.time())):
                issuers.append(exchange)
        graph.evict()
        return issuers, time.thread_time() - began

    async def _tell(self, nursery: trio.Nursery) -> None:
        for tenant, exchange in self._open().items():
            neighbours = self._neighbours(tenant)
            exchange.tell(neighbours)
            while peer := exchange.notices.take():
                nursery.start_soon(self._notify, peer, tenant)
            notice = exchange.announcement()
            if notice and self._network.size > len(neighbours) + 1:
                channel = SealedChannel(
                    self._network.keys, tenant, self._network.identity.peer_id, ""
                )
                await self._network.publish(ANNOUNCEMENTS, channel.seal(notice))

    async def _notify(self, peer: str, tenant: str) -> None:
        agenda = self._exchanges[tenant].notices
        with self._attempt(agenda, peer):
            await self._streams.notify(peer, tenant)
            agenda.succeeded(peer)
            return
        self._to_tell.ring()

    async def _keep_searching(self) -> None:
        """Ask a stranger with the same model, soon at first and then hourly."""
        wait_s = FIRST_SEARCH_S
        while True:
            await trio.sleep(wait_s)
            wait_s = min(2 * wait_s, HOUR_S)
            model, members = self._profile().fingerprint, self._network.members()
            alike = [each for each in members if model and each.profile.fingerprint == model]
            strangers = [each.peer_id for each in alike if not each.connected]
            for tenant, exchange in self._open().items():
                lonely = not any(tenant in each.tenants for each in alike)
                if strangers and (lonely or wait_s == HOUR_S):
                    exchange.pulls.add(self._random.choice(strangers))
                    self._to_pull.ring()

    @contextmanager
    def _attempt(self, agenda: RetryQueue, peer: str) -> Iterator[None]:
        try:
            with trio.fail_after(CONVERSATION_S):
                yield
        except (Unreachable, BadPeer, trio.TooSlowError) as error:
            log.debug("sync failed", peer=peer, cause=str(error))
            agenda.failed(peer)
            if not any(peer in self._neighbours(tenant) for tenant in self._exchanges):
                agenda.drop(peer)  # if it comes back, it joins again

    async def _yield_to_requests(self) -> None:
        with trio.move_on_after(TIMEOUT_S):
            await self._wait_idle()

    async def _serve(self, stream: Stream) -> None:
        if not self._network.near_cap:
            with suppress(Unreachable), trio.move_on_after(CONVERSATION_S):
                await self._streams.serve(stream)

    async def _take_notice(self, stream: Stream) -> None:
        with suppress(Unreachable):
            await self._streams.take_notice(stream)
        self._to_pull.ring()

    def _overhear(self, heard: GossipMessage[Sealed]) -> None:
        tenant = self._network.keys.tenant_tagged(heard.message.tenant)
        if tenant is not None and (exchange := self._open().get(tenant)):
            with suppress(Unreachable):
                channel = SealedChannel(self._network.keys, tenant, "", heard.signer)
                notice = channel.open(heard.message, Notice)
                exchange.overheard(
                    heard.signer, notice, self._neighbours(tenant), self._network.size
                )
                self._to_pull.ring()

    def _meet(self, member: Member) -> None:
        for tenant in member.tenants & self._open().keys():
            self._exchanges[tenant].meet(member.peer_id)
        self._to_tell.ring()
        self._to_pull.ring()

    def _block(self, peer: str) -> None:
        with self._graph.lock:
            self._graph.peer_graph.review()
        self._to_tell.ring()

    def _note_learning(self) -> None:
        self._learned = True
        self._to_tell.ring()

    def _report(self, origin: bytes, finding: AccuracyChange) -> None:
        self._to_tell.ring()
        if finding == "proven":
            self._network.reward(peer_id_of(origin), SOUND_EDGES)
        elif finding == "quarantined":
            self._network.penalize(peer_id_of(origin), "its fragments keep failing", FAILING_EDGES)

    def _open(self) -> dict[str, SyncState]:
        """The tenants that have not been forgotten."""
        held = self._graph.peer_graph.holdings
        return {tenant: each for tenant, each in self._exchanges.items() if tenant in held}

    def _neighbours(self, tenant: str) -> set[str]:
        return {each.peer_id for each in self._network.members() if tenant in each.tenants}

    def _traits(self) -> bytes:
        mine = self._profile()
        traits = (mine.roles, self._policy_hash(), mine.device_class, mine.verification_modes)
        texts = (each if isinstance(each, str) else ",".join(sorted(each)) for each in traits)
        return bytes(short_hash(text.encode())[0] for text in texts)


def _earliest(times: Iterator[float]) -> float:
    return min(times, default=math.inf)
