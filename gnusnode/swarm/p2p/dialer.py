"""Keeps a node connected: to its bootstrap nodes for ever, and to enough other members."""

import random
import secrets
import time
from contextlib import suppress

import structlog
import trio

from gnusnode.base.limits import Backoff, LruDict
from gnusnode.base.wakeup import Wakeup
from gnusnode.swarm.membership.address_book import FIRST_RETRY_S, LAST_RETRY_S, AddressBook
from gnusnode.swarm.membership.handshake import ADVICE
from gnusnode.swarm.p2p import discovery
from gnusnode.swarm.p2p.connection import FULL, HUNG_UP, PeerConnection
from gnusnode.swarm.p2p.host import HOP_S, Host, dial_through
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.address import Address
from gnusnode.swarm.protocol.network import Unreachable

log = structlog.get_logger()

MAX_DIALS = 4  # at once, bootstrap nodes aside
RELAYED_NEIGHBOURS = 3  # circuits cost the relay, so they are dialled only up to this many
NEAR_CAP_RETRY_S = 300.0
REVIEW_S = 60.0
FIRST_FULL_RETRY_S, LAST_FULL_RETRY_S = 30.0, 600.0
# After this many connections in a row that the peer ended within BRIEF_S, each retry waits twice
# as long as the last.
BRIEF_S, MAX_BRIEF = 5.0, 4
FIRST_BRIEF_RETRY_S = 2 / 2**MAX_BRIEF  # so that the first wait that counts is 2 s


class Dialer:
    """The task that chooses which peers to dial, and dials them."""

    def __init__(
        self, host: Host, network: PeerNetwork, address_book: AddressBook, wanted: int
    ) -> None:
        self.full: LruDict[str, Backoff] = LruDict()  # the peers that last turned this node away
        self._host = host
        self._network = network
        self._address_book = address_book
        self._wanted = wanted
        self._dialling: dict[str, trio.Event] = {}
        # Sought even when there are enough others: they may be the far side of a partition.
        self._lost: LruDict[str, None] = LruDict(wanted)
        self._brief: LruDict[str, Backoff] = LruDict()
        self._changed = Wakeup()

    def wake(self) -> None:
        self._changed.set()

    def suggest(self, address: Address) -> None:
        if address.peer:
            self._address_book.suggest(address.peer, (address,))
            self.wake()

    def disconnected(self, link: PeerConnection) -> None:
        if self._network.blocks(link.peer_id):
            self.wake()
            return
        if link.cause == FULL:
            waits = self.full.setdefault(
                link.peer_id, Backoff(FIRST_FULL_RETRY_S, LAST_FULL_RETRY_S)
            )
            self.missed(link.peer_id, FULL, waits.next_s())
            return
        if link.outbound:
            self._lost[link.peer_id] = None
        brief = self._brief.pop(link.peer_id, None) or Backoff(FIRST_BRIEF_RETRY_S, LAST_RETRY_S)
        if link.cause == HUNG_UP and trio.current_time() < link.opened_at + BRIEF_S:
            self._brief[link.peer_id] = brief
            wait_s = brief.next_s()
            if brief.tries > MAX_BRIEF:
                # A circuit ends with either side's link to the relay, which says nothing of clones.
                cause = HUNG_UP if link.relayed else f"it keeps hanging up. {ADVICE}"
                self.missed(link.peer_id, cause, wait_s)
                return
        self.missed(link.peer_id, link.cause)

    def missed(self, peer_id: str, cause: str, wait_s: float = FIRST_RETRY_S) -> None:
        if self._network.near_cap:
            wait_s = max(wait_s, NEAR_CAP_RETRY_S)
        # Jitter, so that two peers that lost each other seldom dial each other at once.
        wait_s *= random.uniform(0.5, 1.5)
        changed = self._address_book.missed(peer_id, cause, time.monotonic(), wait_s)
        if changed and peer_id in self._address_book.bootstrap:
            log.warning("bootstrap node not joined", peer=peer_id, cause=cause)
        self.wake()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                due, wait_s = self._choose(time.monotonic())
                for peer_id in due:
                    self._dialling[peer_id] = trio.Event()
                    nursery.start_soon(self._try, peer_id)
                await self._changed.wait(wait_s)
                await trio.sleep(0.05)  # so that a burst of changes is reviewed once

    async def explore(self, link: PeerConnection) -> None:
        """Ask a new neighbour for others. A random key keeps the graph from clustering."""
        if len(self._host.neighbours) <= self._wanted:
            with suppress(Unreachable):
                found = await discovery.find_nodes(link, secrets.token_bytes(32))
                for peer_id, addresses in found.items():
                    self._address_book.suggest(peer_id, addresses)
                self.wake()

    async def reach(self, peer_id: str, relayed: bool = True) -> PeerConnection:
        """The link to this member, dialled now if need be."""
        if peer_id == self._network.identity.peer_id:  # a peer may name this node as its relay
            raise Unreachable("it is not connected to its relay, which is this node")
        if peer_id not in self._host.neighbours:
            too_soon = self._address_book.retry_at(peer_id) > time.monotonic()
            if peer_id in self._dialling:
                await self._dialling[peer_id].wait()
            elif not (self._network.blocks(peer_id) or (too_soon and peer_id in self.full)):
                self._dialling[peer_id] = trio.Event()
                await self._try(peer_id, relayed)
        if link := self._host.neighbours.get(peer_id):
            return link
        failure = self._address_book.dial_failures.get(peer_id)
        raise Unreachable(failure.cause if failure else "it is not a member")

    def _choose(self, now: float) -> tuple[list[str], float]:
        """Whom to dial now, and how long until somebody else is due."""
        busy = {self._network.identity.peer_id, *self._host.neighbours, *self._dialling}
        count = len(busy) - 1
        sought = list(self._address_book.bootstrap)
        if count < 2 * self._wanted:
            sought += self._lost
        others = self._address_book.reachable() if count < self._wanted else []
        random.shuffle(others)
        others.sort(key=lambda peer: peer in self._address_book.dial_failures)

        due: list[str] = []
        wait_s = REVIEW_S
        room = min(self._wanted - count, MAX_DIALS - len(self._dialling))
        for peer_id in dict.fromkeys(sought + others):
            if peer_id in busy or self._network.blocks(peer_id):
                continue
            enough_for_circuits = count + len(due) >= RELAYED_NEIGHBOURS and peer_id not in sought
            if enough_for_circuits and self._address_book.addresses(peer_id)[0].relay:
                continue
            if (early_s := self._address_book.retry_at(peer_id) - now) > 0:
                wait_s = min(wait_s, early_s)
            elif peer_id in sought or len(due) < room:
                due.append(peer_id)
        return due, wait_s

    async def _try(self, peer_id: str, relayed: bool = True) -> None:
        try:
            await self._dial(peer_id, relayed)
            self._lost.pop(peer_id, None)
        except Unreachable as error:
            if peer_id not in self._host.neighbours:
                self.missed(peer_id, str(error))
        finally:
            self._dialling.pop(peer_id).set()
            self.wake()

    async def _dial(self, peer_id: str, relayed: bool) -> None:
        failures = []
        for address in self._address_book.addresses(peer_id):
            try:
                if not address.relay:
                    link = await self._host.dial(address)
                elif relayed:
                    link = await dial_through(self._host, await self._relay(address), peer_id)
                else:
                    continue
            except Unreachable as error:
                failures.append(error)
                continue
            await link.settled.wait()
            if not link.admitted:
                raise Unreachable(link.cause)
            return
        raise failures[0] if failures else Unreachable("it accepts no connections")

    async def _relay(self, address: Address) -> PeerConnection:
        assert address.relay
        if address.relay not in self._host.neighbours:
            self._address_book.suggest(
                address.relay, (Address(address.kind, address.host, address.port),)
            )
        # Peers that name each other as relays would wait on each other.
        with trio.move_on_after(HOP_S):
            return await self.reach(address.relay, relayed=False)
        raise Unreachable("its relay does not answer")
