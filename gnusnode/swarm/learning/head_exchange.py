"""Offers this node's trained heads to peers, and fetches and evaluates theirs."""

import hashlib
import math
import random
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import structlog
import trio

from gnusnode.base.errors import GnusError, ModelError, StorageError, Unavailable, explained
from gnusnode.base.limits import DAY_S, SlidingWindow
from gnusnode.base.wakeup import Wakeup
from gnusnode.inference.drafters.heads.adoption import AdoptionResult, PeerHeadEvaluator
from gnusnode.inference.drafters.heads.file_format import KINDS
from gnusnode.inference.drafters.heads.store import HeadKey, HeadStore
from gnusnode.swarm.files.chunked_file import ChunkedFile, FileId, identify_file
from gnusnode.swarm.files.exchange import FileExchange, Open
from gnusnode.swarm.learning.head_offers import (
    HEADS,
    MAX_OFFER_BYTES,
    NOTICES,
    SEALED_AS,
    HeadNotice,
    Offer,
    OfferListing,
    OffersRequest,
    OfferStore,
    SealedListing,
    offer_domain,
)
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol import wire
from gnusnode.swarm.protocol.network import GossipMessage, Member, Stream, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, Envelope

log = structlog.get_logger()

MAX_LISTINGS = 64  # listings waiting to be asked for
MAX_LEADS = 64  # offers waiting for traffic to evaluate them on
MAX_SOURCES = 8
DAILY_FETCHES = 16
DAILY_UPLOADS = 64
DAILY_PER_PEER = 8
RECHECK_S = 2
TRANSFER_S = 600
GIVE_UP_S = 40  # without a chunk
ECHOES = 8  # about how many adopters announce a head again, however large the swarm


@dataclass
class PendingOffer:
    """An offer that this node has yet to evaluate."""

    head_key: HeadKey
    offer: Offer
    envelope: Envelope
    sources: set[str] = field(default_factory=set)


class HeadExchange:
    """Both ends of `/gnus/heads/1`, and the gossip that announces new heads."""

    def __init__(
        self,
        network: PeerNetwork,
        files: FileExchange,
        heads: HeadStore,
        adoption: PeerHeadEvaluator,
        shares: Callable[[str], bool],
    ) -> None:
        """`shares` is false for a tenant that was forgotten, which peers must not fill again."""
        self._shares, self._files = shares, files
        self.offer_store = OfferStore(heads.home, heads)
        self._network, self._heads, self._evaluator = network, heads, adoption
        self._to_ask: set[tuple[str, str]] = set()  # peer and tenant
        self._pending: dict[tuple[str, str], PendingOffer] = {}  # by tenant and hash
        self._wakeup = Wakeup()
        self._downloads = SlidingWindow(DAILY_FETCHES, DAY_S, DAILY_PER_PEER)  # by author
        self._uploads = SlidingWindow(DAILY_UPLOADS, DAY_S, DAILY_PER_PEER)  # by peer
        network.serve(HEADS, self._serve)
        network.subscribe(NOTICES, self._on_notice)
        network.on_join(self._on_join)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        for member in self._network.members():
            self._on_join(member)
        self._files.finders.append(self._find)
        task_status.started()
        try:
            await self._follow_offers()
        finally:
            self._files.finders.remove(self._find)

    async def _follow_offers(self) -> None:
        while True:
            await self._wakeup.wait(RECHECK_S if self._pending or self._on_trial() else math.inf)
            while self._to_ask:
                with suppress(Unreachable, BadPeer):
                    await self._ask_for_listing(*self._to_ask.pop())
            for pending in sorted(self._pending.values(), key=self._reputation, reverse=True):
                await self._try_offer(pending)
            for head_key, envelope in self._on_trial().items():
                if self._evaluator.can_judge(head_key):
                    with suppress(Unavailable, StorageError, ModelError):
                        await self._end_trial(head_key, envelope.signer)

    async def publish(self, head_key: HeadKey) -> None:
        keys, head = self._network.keys, self._heads.held[head_key]
        self.audience(head_key.tenant)
        path = self._heads.path(head_key)
        with explained(f"Cannot read {path}"):
            id, _ = await trio.to_thread.run_sync(identify_file, path)
        offer = Offer(
            head.hash, head.size_bytes, head.label.model, head_key.drafter, head_key.role, id.index
        )
        tag = keys.tag(head_key.tenant)
        envelope = wire.sign(self._network.identity, offer_domain(tag), offer)
        self.offer_store.add(head_key.tenant, envelope)
        await self._network.publish(NOTICES, HeadNotice(tag, head.hash))

    def audience(self, tenant: str) -> str:
        """Who gets the tenant's heads. Raises `GnusError` if nobody can."""
        if tenant not in self._network.keys.tenants:
            raise GnusError(f"Tenant {tenant} has no key and is not public: it shares nothing.")
        public = self._network.keys.tenants[tenant].scope == "public"
        return "every member of the swarm" if public else f"the holders of tenant {tenant}'s key"

    def _on_join(self, member: Member) -> None:
        profile = member.profile
        alike = profile.fingerprint == self._heads.model.fingerprint.hex()
        if alike and any(drafter in profile.drafter_backends for drafter in KINDS):
            for tenant in member.tenants:
                self._queue_listing(member.peer_id, tenant)

    def _on_notice(self, received: GossipMessage[HeadNotice]) -> None:
        tenant = self._network.keys.tenant_tagged(received.message.tenant)
        if tenant and not self.offer_store.knows(tenant, received.message.hash):
            self._queue_listing(received.signer, tenant)

    def _queue_listing(self, peer: str, tenant: str) -> None:
        if self._heads.settings.adopt and self._shares(tenant) and len(self._to_ask) < MAX_LISTINGS:
            self._to_ask.add((peer, tenant))
            self._wakeup.set()

    async def _serve(self, stream: Stream) -> None:
        ask, keys = await stream.receive(OffersRequest), self._network.keys
        tenant = keys.tenant_tagged(ask.tenant)
        if tenant is None or tenant not in stream.member.tenants or ask.hash:
            return
        listing = wire.encode(OfferListing(tuple(self.offer_store.offers(tenant).values())))
        await stream.send(SealedListing(keys.seal(tenant, listing, SEALED_AS)))

    async def _find(self, opened: Open, tenant: str | None, peer: str) -> ChunkedFile | None:
        head_key = tenant and self.offer_store.offered(tenant, opened.hash)
        now = trio.current_time()
        if head_key and not self._network.near_cap and self._uploads.allows(peer, now):
            with suppress(OSError):
                file = await trio.to_thread.run_sync(ChunkedFile.of, self._heads.path(head_key))
                # It may have been replaced by one that nobody published.
                return file if file.id.hash == opened.hash else None
        return None

    async def _ask_for_listing(self, peer: str, tenant: str) -> None:
        keys = self._network.keys
        async with self._network.open(peer, HEADS) as stream:
            if tenant not in stream.member.tenants:
                return
            await stream.send(OffersRequest(keys.tag(tenant)))
            plain = keys.unseal(tenant, (await stream.receive(SealedListing)).data, SEALED_AS)
            domain = offer_domain(keys.tag(tenant))
            for envelope in wire.decode(plain, OfferListing, HEADS.max_bytes).offers:
                offer = wire.verify(envelope, domain, Offer, MAX_OFFER_BYTES)
                self._add_pending(tenant, offer, envelope, peer)

    def _add_pending(self, tenant: str, offer: Offer, envelope: Envelope, source: str) -> None:
        head_key, key = offer.head_key(tenant), (tenant, offer.hash)
        if not (head_key and offer.index) or offer.model != self._heads.model.fingerprint.hex():
            return
        pending = self._pending.setdefault(key, PendingOffer(head_key, offer, envelope))
        if len(pending.sources) < MAX_SOURCES:
            pending.sources.add(source)
        if len(self._pending) > MAX_LEADS:
            worst = min(self._pending, key=lambda each: self._reputation(self._pending[each]))
            del self._pending[worst]

    def _reputation(self, pending: PendingOffer) -> float:
        return self._network.standing(pending.envelope.signer)

    async def _try_offer(self, pending: PendingOffer) -> None:
        """Fetch a head only once it could be kept: after an evaluation, or else on trial."""
        head_key, offer, author = pending.head_key, pending.offer, pending.envelope.signer
        known = self.offer_store.knows(head_key.tenant, offer.hash)
        wanted = pending.sources and self._reputation(pending) and self._shares(head_key.tenant)
        if known or not wanted:
            del self._pending[head_key.tenant, offer.hash]
            return
        if (
            self._heads.fits(head_key, offer.size)
            and (self._evaluator.can_judge(head_key) or not self._heads.incumbent(head_key))
            and not self._network.near_cap
            and self._downloads.allows(author, trio.current_time())
        ):
            with suppress(Unreachable, BadPeer, Unavailable, StorageError, trio.TooSlowError):
                with trio.fail_after(TRANSFER_S):
                    data = await self._fetch(pending)
                if not await self._take(pending, data):
                    # Recorded last: evaluation waits for idle time, and a restart must retry it.
                    self.offer_store.mark_evaluated(head_key.tenant, offer.hash)

    async def _fetch(self, pending: PendingOffer) -> bytes:
        """It uses up the offer's sources."""
        offer, sources = pending.offer, set(pending.sources)
        assert offer.index
        pending.sources.clear()
        folder = self._heads.home.path / "incoming-head"
        file = ChunkedFile(folder / "head", FileId(offer.hash, offer.size, offer.index))
        try:
            await self._files.fetch(
                file, pending.head_key.tenant, among=sources, give_up_s=GIVE_UP_S
            )
            data = await trio.Path(file.path).read_bytes()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if hashlib.sha256(data).hexdigest() != offer.hash:
            self._network.penalize(
                pending.envelope.signer, "an offer whose index is another file's"
            )
            raise Unreachable("its chunks are not the head")
        return data

    async def _take(self, pending: PendingOffer, data: bytes) -> bool:
        """Adopt a fetched head, or decline it. Returns whether it still awaits its evaluation."""
        head_key, offer, author = pending.head_key, pending.offer, pending.envelope.signer
        try:
            head = await trio.to_thread.run_sync(self._heads.parse, data)
            if (HeadKey.of(head_key.tenant, head), len(data)) != (head_key, offer.size):
                raise ModelError("it is not what was offered")
        except ModelError as error:
            log.warning("head refused", hash=offer.hash[:12], author=author, cause=str(error))
            self._network.penalize(author, "an unusable head", 2)
            return False
        # First, or a crash could leave a head that looks like this node's own, and is never tried.
        self.offer_store.add(head_key.tenant, pending.envelope)
        on_trial = not self._evaluator.can_judge(head_key)
        try:
            if not on_trial:
                result = await self._evaluator.consider(head_key, head, data)
                self._conclude(head_key, offer.hash, author, result)
            elif self._shares(head_key.tenant) and not self._heads.incumbent(head_key):
                install = partial(self._heads.install, head_key.tenant, data, replace=False)
                await trio.to_thread.run_sync(install)
                log.info("head on trial", head=head_key.name, hash=offer.hash[:12], author=author)
        except (ModelError, StorageError) as error:
            log.warning("cannot adopt a head", hash=offer.hash[:12], cause=str(error))
            return False
        adopted = self.offer_store.offered(head_key.tenant, offer.hash)
        if adopted and random.random() * self._network.size < ECHOES:
            tag = self._network.keys.tag(head_key.tenant)
            await self._network.publish(NOTICES, HeadNotice(tag, offer.hash))
        return on_trial

    def _on_trial(self) -> dict[HeadKey, Envelope]:
        """Peers' heads that are in use, and that this node has had no answers to evaluate on."""
        own = self._network.identity.peer_id
        return {key: each for key, each in self.offer_store.unevaluated() if each.signer != own}

    async def _end_trial(self, head_key: HeadKey, author: str) -> None:
        if head := self._heads.held.get(head_key):
            result = await self._evaluator.review(head_key, head)
            self._conclude(head_key, head.hash, author, result)
            self.offer_store.mark_evaluated(head_key.tenant, head.hash)

    def _conclude(self, head_key: HeadKey, hash: str, author: str, result: AdoptionResult) -> None:
        log.info(
            "head adopted" if result.adopted else "head declined",
            head=head_key.name,
            hash=hash[:12],
            author=author,
            merit=round(result.score.gain, 3),
            rival=result.incumbent and round(result.incumbent.gain, 3),
        )
        if result.adopted:
            self._network.reward(author)
