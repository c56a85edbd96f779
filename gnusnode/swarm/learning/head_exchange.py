"""One node trains and the fleet gains: offering heads, and fetching those that peers offer."""

import hashlib
import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import structlog
import trio

from gnusnode.drafters.heads.adoption import PeerHeadEvaluator
from gnusnode.drafters.heads.file_format import KINDS
from gnusnode.drafters.heads.store import HeadKey, HeadStore, read_file
from gnusnode.errors import GnusError, ModelError, StorageError, Unavailable
from gnusnode.limits import DAY_S, SlidingWindow
from gnusnode.swarm.learning.head_offers import (
    HEADS,
    MAX_OFFER_BYTES,
    NOTICES,
    PART_BYTES,
    Ask,
    Listing,
    Notice,
    Offer,
    OfferStore,
    Sealed,
    offer_domain,
    sealing,
)
from gnusnode.swarm.protocol import wire
from gnusnode.swarm.protocol.network import GossipMessage, Member, Network, Stream, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, Envelope

log = structlog.get_logger()

MAX_ROUTED_JOBS = 64  # listings waiting to be asked for
MAX_LEADS = 64  # offers waiting for traffic to judge them by
MAX_SOURCES = 8
RECHECK_S = 2
TRANSFER_S = 600
ECHOES = 8  # about how many adopters announce a head again, however large the swarm


@dataclass
class PendingOffer:
    """An offer that this node has yet to judge."""

    post: HeadKey
    offer: Offer
    envelope: Envelope
    sources: set[str] = field(default_factory=set)


class HeadExchange:
    def __init__(
        self,
        network: Network,
        heads: HeadStore,
        adoption: PeerHeadEvaluator,
        shares: Callable[[str], bool],
    ) -> None:
        """`shares` is false for a tenant that was forgotten, which peers must not fill again."""
        self._shares = shares
        self.catalogue = OfferStore(heads.home, heads)
        self._network, self._heads, self._adoption = network, heads, adoption
        self._routed_jobs: set[tuple[str, str]] = set()  # peer and tenant
        self._leads: dict[tuple[str, str], PendingOffer] = {}  # by tenant and hash
        self._news = trio.Event()
        self._downloads = SlidingWindow(16, DAY_S, per_key=8)  # by author
        self._uploads = SlidingWindow(64, DAY_S, per_key=8)  # by peer
        network.serve(HEADS, self._serve)
        network.subscribe(NOTICES, self._hear)
        network.on_join(self._greet)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        for member in self._network.members():
            self._greet(member)
        task_status.started()
        while True:
            with trio.move_on_after(RECHECK_S if self._leads else math.inf):
                await self._news.wait()
            self._news = trio.Event()
            while self._routed_jobs:
                with suppress(Unreachable, BadPeer):
                    await self._ask_for_listing(*self._routed_jobs.pop())
            for lead in sorted(self._leads.values(), key=self._standing, reverse=True):
                await self._pursue(lead)

    async def publish(self, post: HeadKey) -> None:
        keys, head = self._network.keys, self._heads.held[post]
        if post.tenant not in keys.tenants:
            raise GnusError(
                f"Tenant {post.tenant} has no key and is not public: it shares nothing."
            )
        offer = Offer(head.hash, head.size_bytes, head.label.model, post.drafter, post.role)
        tag = keys.tag(post.tenant)
        self.catalogue.add(post.tenant, wire.sign(self._network.identity, offer_domain(tag), offer))
        await self._network.publish(NOTICES, Notice(tag, head.hash))

    def audience(self, tenant: str) -> str:
        public = self._network.keys.tenants[tenant].scope == "public"
        return "every member of the swarm" if public else f"the holders of tenant {tenant}'s key"

    def _greet(self, member: Member) -> None:
        profile = member.profile
        alike = profile.fingerprint == self._heads.model.fingerprint.hex()
        if alike and any(drafter in profile.drafter_backends for drafter in KINDS):
            for tenant in member.tenants:
                self._plan_errand(member.peer_id, tenant)

    def _hear(self, heard: GossipMessage[Notice]) -> None:
        tenant = self._network.keys.tenant_tagged(heard.message.tenant)
        if tenant and not self.catalogue.knows(tenant, heard.message.hash):
            self._plan_errand(heard.signer, tenant)

    def _plan_errand(self, peer: str, tenant: str) -> None:
        if (
            self._heads.settings.adopt
            and self._shares(tenant)
            and len(self._routed_jobs) < MAX_ROUTED_JOBS
        ):
            self._routed_jobs.add((peer, tenant))
            self._news.set()

    async def _serve(self, stream: Stream) -> None:
        ask, keys = await stream.receive(Ask), self._network.keys
        tenant = keys.tenant_tagged(ask.tenant)
        if tenant is None or tenant not in stream.member.tenants:
            return
        if ask.hash is None:
            listing = wire.encode(Listing(tuple(self.catalogue.offers(tenant).values())))
            await stream.send(Sealed(keys.seal(tenant, listing, sealing(None))))
            return
        post, peer = self.catalogue.offered(tenant, ask.hash), stream.member.peer_id
        if (
            not post
            or self._network.near_cap
            or not self._uploads.allows(peer, trio.current_time())
        ):
            return
        with suppress(ModelError):
            data = await trio.to_thread.run_sync(read_file, self._heads.path(post))
            # The file may have been replaced by one that nobody published.
            if hashlib.sha256(data).hexdigest() == ask.hash:
                for at in range(0, len(data), PART_BYTES):
                    part = keys.seal(tenant, data[at : at + PART_BYTES], sealing(ask.hash, at))
                    await stream.send(Sealed(part))

    async def _ask_for_listing(self, peer: str, tenant: str) -> None:
        keys = self._network.keys
        async with self._network.open(peer, HEADS) as stream:
            if tenant not in stream.member.tenants:
                return
            await stream.send(Ask(keys.tag(tenant)))
            plain = keys.unseal(tenant, (await stream.receive(Sealed)).data, sealing(None))
            for envelope in wire.decode(plain, Listing, HEADS.max_bytes).offers:
                offer = wire.verify(
                    envelope, offer_domain(keys.tag(tenant)), Offer, MAX_OFFER_BYTES
                )
                self._note(tenant, offer, envelope, peer)

    def _note(self, tenant: str, offer: Offer, envelope: Envelope, source: str) -> None:
        post, key = offer.post(tenant), (tenant, offer.hash)
        if not post or offer.model != self._heads.model.fingerprint.hex():
            return
        lead = self._leads.setdefault(key, PendingOffer(post, offer, envelope))
        if len(lead.sources) < MAX_SOURCES:
            lead.sources.add(source)
        if len(self._leads) > MAX_LEADS:
            del self._leads[min(self._leads, key=lambda each: self._standing(self._leads[each]))]

    def _standing(self, lead: PendingOffer) -> float:
        return self._network.standing(lead.envelope.signer)

    async def _pursue(self, lead: PendingOffer) -> None:
        """Fetch a head only once it could be judged and kept."""
        post, offer, author = lead.post, lead.offer, lead.envelope.signer
        known = self.catalogue.knows(post.tenant, offer.hash)
        if known or not (lead.sources and self._standing(lead) and self._shares(post.tenant)):
            del self._leads[post.tenant, offer.hash]
            return
        ready = self._heads.fits(post, offer.size) and self._adoption.can_judge(post)
        if (
            ready
            and not self._network.near_cap
            and self._downloads.allows(author, trio.current_time())
        ):
            with suppress(Unreachable, BadPeer, Unavailable, trio.TooSlowError):
                with trio.fail_after(TRANSFER_S):
                    data = await self._fetch(lead, lead.sources.pop())
                await self._judge(lead, data)
                # Only now: a trial waits for idle time, and a restart must not decide it.
                self.catalogue.close_case(post.tenant, offer.hash)

    async def _fetch(self, lead: PendingOffer, peer: str) -> bytes:
        keys, tenant, offer = self._network.keys, lead.post.tenant, lead.offer
        data = bytearray()
        async with self._network.open(peer, HEADS) as stream:
            await stream.send(Ask(keys.tag(tenant), offer.hash))
            for at in range(0, offer.size, PART_BYTES):
                sealed = await stream.receive(Sealed)
                data += keys.unseal(tenant, sealed.data, sealing(offer.hash, at))
            if hashlib.sha256(data).hexdigest() != offer.hash:
                raise BadPeer("a head that does not match its hash")
        return bytes(data)

    async def _judge(self, lead: PendingOffer, data: bytes) -> None:
        post, offer, author = lead.post, lead.offer, lead.envelope.signer
        try:
            head = await trio.to_thread.run_sync(self._heads.parse, data)
            if (HeadKey.of(post.tenant, head), len(data)) != (post, offer.size):
                raise ModelError("it is not what was offered")
        except ModelError as error:
            log.warning("head refused", hash=offer.hash[:12], author=author, cause=str(error))
            self._network.penalize(author, "an unusable head", 2)
            return
        try:
            ruling = await self._adoption.consider(post, head, data)
        except (ModelError, StorageError) as error:
            log.warning("cannot adopt a head", hash=offer.hash[:12], cause=str(error))
            return
        log.info(
            "head adopted" if ruling.adopted else "head declined",
            head=post.name,
            hash=offer.hash[:12],
            author=author,
            merit=round(ruling.score.merit, 3),
            rival=ruling.rival and round(ruling.rival.merit, 3),
        )
        if ruling.adopted:
            self._network.reward(author)
            self.catalogue.add(post.tenant, lead.envelope)
            if random.random() * self._network.size < ECHOES:
                tag = self._network.keys.tag(post.tenant)
                await self._network.publish(NOTICES, Notice(tag, offer.hash))
