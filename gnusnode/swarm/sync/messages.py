"""Sync's messages, and how they are sealed and signed. `protocols/sync.md` specifies them."""

from dataclasses import dataclass
from typing import Annotated, TypeVar

from msgspec import Meta

from gnusnode.inference.vtg.peers.fragment import LABEL, MAX_FRAGMENT_BYTES, Fragment, FragmentLabel
from gnusnode.inference.vtg.peers.fragment_store import MAX_FRAGMENTS
from gnusnode.swarm.protocol.identity import Identity, signed_by
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.network import GossipTopic, Stream, StreamProtocol, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, Count, Tag, decode, encode

T = TypeVar("T")

MAX_BATCH = 24  # fragments in one delivery
MAX_FRAME = 262_144
MAX_NOTICE = 256
FRAGMENT_DOMAIN = b"gnus fragment 1\0"

Eight = Annotated[bytes, Meta(min_length=8, max_length=8)]
EightOrNone = Annotated[bytes, Meta(max_length=8)]


@dataclass(frozen=True)
class Sealed:
    """The encrypted wrapper of every other message."""

    tenant: Tag
    box: bytes


@dataclass(frozen=True)
class Notice:
    """Word that the sender has new fragments, sent to a neighbour or as gossip."""

    model: EightOrNone
    summary: Eight


@dataclass(frozen=True)
class ListingRequest:
    """A request for the labels of the fragments added since a position."""

    model: EightOrNone  # empty for every model
    summary: Eight
    epoch: EightOrNone
    position: Count


@dataclass(frozen=True)
class Listing:
    """The reply to a `ListingRequest`: the labels, and the position to ask from next time."""

    epoch: Eight
    position: Count
    labels: Annotated[bytes, Meta(max_length=MAX_FRAGMENTS * LABEL.size)]


@dataclass(frozen=True)
class Want:
    """A request for fragments, by index in the listing. An empty one ends the stream."""

    places: Annotated[tuple[Count, ...], Meta(max_length=MAX_BATCH)]


@dataclass(frozen=True)
class Delivery:
    """The reply to a `Want`."""

    fragments: Annotated[
        tuple[Annotated[bytes, Meta(max_length=MAX_FRAGMENT_BYTES)], ...],
        Meta(max_length=MAX_BATCH),
    ]


ANNOUNCEMENTS = GossipTopic("fragments/1", Sealed, MAX_NOTICE, per_minute=30)
NOTICE = StreamProtocol("notice/1", MAX_NOTICE, max_streams=16, per_minute=600)
SYNC = StreamProtocol("sync/1", MAX_FRAME, max_streams=16, per_minute=600)


@dataclass(frozen=True)
class SealedChannel:
    """One tenant's messages between two peers. They open for no other pair, or direction."""

    keys: Keys
    tenant: str
    here: str
    there: str  # empty for gossip

    def seal(self, message: object) -> Sealed:
        box = self.keys.seal(self.tenant, encode(message), _context(self.here, self.there))
        return Sealed(self.keys.tag(self.tenant), box)

    def open(self, sealed: Sealed, kind: type[T]) -> T:
        try:
            plain = self.keys.unseal(self.tenant, sealed.box, _context(self.there, self.here))
        except BadPeer:
            # For a moment after a revocation, honest peers hold different keys.
            raise Unreachable("the peer does not hold this tenant's current key") from None
        return decode(plain, kind, MAX_FRAME)

    async def receive(self, stream: Stream, kind: type[T]) -> T:
        return self.open(await stream.receive(Sealed), kind)


def _context(sender: str, receiver: str) -> bytes:
    return f"sync/1 {sender} {receiver}".encode()


def sign_label(identity: Identity, tag: bytes, label: FragmentLabel) -> bytes:
    """`tag` is the tenant's, so that nobody can move a fragment to another tenant."""
    return identity.sign(FRAGMENT_DOMAIN + tag + label.pack())


def is_authentic(fragment: Fragment, tag: bytes) -> bool:
    label = fragment.label
    return signed_by(label.origin, FRAGMENT_DOMAIN + tag + label.pack(), fragment.signature)


def open_fragment(data: bytes, tag: bytes) -> Fragment:
    """Honest nodes pass on only what they checked, so a bad fragment is its sender's fault."""
    try:
        fragment = Fragment.unpack(data)
    except ValueError as error:
        raise BadPeer(str(error)) from None
    if not is_authentic(fragment, tag):
        raise BadPeer("a wrong signature on a fragment")
    return fragment
