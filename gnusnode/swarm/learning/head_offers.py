"""The messages by which heads are shared (protocols/heads.md), and what a node keeps of them."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from gnusnode.base.constants import ROLES
from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.inference.drafters.heads.file_format import KINDS, MAX_BYTES, Digest
from gnusnode.inference.drafters.heads.store import HeadKey, HeadStore
from gnusnode.swarm.files.chunked_file import CHUNK_BYTES
from gnusnode.swarm.protocol import wire
from gnusnode.swarm.protocol.keys import SEAL_OVERHEAD
from gnusnode.swarm.protocol.network import GossipTopic, StreamProtocol
from gnusnode.swarm.protocol.wire import Envelope, Name, Tag

MAX_OFFER_BYTES = 512
MAX_OFFERS = 32  # in a listing
MAX_JUDGED = 256
SEALED_AS = b"heads/1 listing"  # the associated data


@dataclass(frozen=True)
class Offer:
    """A head's description, signed by its author and passed on by whoever adopts it."""

    hash: Digest
    size: Annotated[int, Meta(ge=1, le=MAX_BYTES)]
    model: Digest
    drafter: Name
    role: Name | None
    index: Digest | None = None  # of its `FileId`. A stored offer without it cannot be fetched

    def head_key(self, tenant: str) -> HeadKey | None:
        """None for a drafter or a role that only a later release knows."""
        head_keys = (HeadKey(tenant, drafter, role) for drafter in KINDS for role in (None, *ROLES))
        return next(
            (head_key for head_key in head_keys if head_key[1:] == (self.drafter, self.role)), None
        )


@dataclass(frozen=True)
class HeadNotice:
    """Gossip that says that its signer offers a head."""

    tenant: Tag
    hash: Digest


@dataclass(frozen=True)
class OffersRequest:
    tenant: Tag
    hash: Digest | None = None  # a request for the head itself, which is declined


@dataclass(frozen=True)
class SealedListing:
    data: bytes


@dataclass(frozen=True)
class OfferListing:
    offers: Annotated[tuple[Envelope, ...], Meta(max_length=MAX_OFFERS)]


NOTICES = GossipTopic("heads/1", HeadNotice, max_bytes=256, per_minute=12)
HEADS = StreamProtocol("heads/1", CHUNK_BYTES + SEAL_OVERHEAD + 64, timeout_s=30, per_minute=30)


def offer_domain(tag: bytes) -> str:
    """An offer is good for one tenant only."""
    return f"heads/1 offer {tag.hex()}"


@dataclass
class _StoredOffers:
    offers: dict[str, dict[str, Envelope]]  # by tenant, then by the head's hash
    judged: list[tuple[str, str]]  # tenant and hash, oldest first


class OfferStore:
    """What this node offers, and what it has evaluated. A restart must not fetch it all again."""

    def __init__(self, home: Home, heads: HeadStore) -> None:
        self._heads = heads
        self._record = VersionedJsonFile(home.path / "head-offers.json", _StoredOffers)
        self._state = self._record.read() or _StoredOffers({}, [])
        if any(not path.exists() for path in heads.refused):
            self._state.judged = []  # One was damaged and set aside, and peers may have it whole.

    def offers(self, tenant: str) -> dict[str, Envelope]:
        """An offer lapses when its head is replaced or deleted."""
        held = self._held(tenant)
        offers = self._state.offers.get(tenant, {})
        return {hash: envelope for hash, envelope in offers.items() if hash in held}

    def offered(self, tenant: str, hash: str) -> HeadKey | None:
        return self._held(tenant)[hash] if hash in self.offers(tenant) else None

    def unevaluated(self) -> list[tuple[HeadKey, Envelope]]:
        return [
            (head_key, envelope)
            for head_key, head in self._heads.held.items()
            if (envelope := self._state.offers.get(head_key.tenant, {}).get(head.hash))
            and (head_key.tenant, head.hash) not in self._state.judged
        ]

    def knows(self, tenant: str, hash: str) -> bool:
        return (tenant, hash) in self._state.judged or hash in self._held(tenant)

    def add(self, tenant: str, envelope: Envelope) -> None:
        """It may come before its head, and counts once that is held."""
        hash = wire.decode(envelope.body, Offer, MAX_OFFER_BYTES).hash
        latest = dict(list(self._state.offers.get(tenant, {}).items())[-MAX_OFFERS:])
        self._state.offers[tenant] = latest | self.offers(tenant) | {hash: envelope}
        self._record.write(self._state)

    def mark_evaluated(self, tenant: str, hash: str) -> None:
        self._state.judged = [*self._state.judged, (tenant, hash)][-MAX_JUDGED:]
        self._record.write(self._state)

    def _held(self, tenant: str) -> dict[str, HeadKey]:
        return {
            head.hash: head_key
            for head_key, head in self._heads.held.items()
            if head_key.tenant == tenant
        }
