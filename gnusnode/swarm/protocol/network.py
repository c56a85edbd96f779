"""What sync, routing and learning need from the swarm, independent of libp2p.

Everything here happens on trio's thread. Handlers may be registered before the network runs, or
while it does. A handler that raises `BadPeer` penalizes the peer; no exception ends the node.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from gnusnode.errors import GnusError
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import Envelope

T = TypeVar("T")

MAX_GOSSIP_BYTES = 65_536


class Unreachable(GnusError):
    """A peer cannot be dialled, hung up or fell silent. Nobody is penalized for it."""


@dataclass(frozen=True)
class GossipTopic(Generic[T]):
    """Gossip that reaches every member, as `/gnus/SWARM/name`."""

    name: str  # with its version: "events/1"
    kind: type[T]
    max_bytes: int  # of the encoded message, up to MAX_GOSSIP_BYTES
    per_minute: int  # from one signer; a minute's worth may come at once


@dataclass(frozen=True)
class GossipMessage(Generic[T]):
    """A message from another member, whose size, shape, signature, novelty and rate are right."""

    message: T
    envelope: Envelope  # to pass on: `wire.verify(envelope, network.domain(topic), ...)` opens it
    via: str  # the neighbour that forwarded it

    @property
    def signer(self) -> str:
        return self.envelope.signer


@dataclass(frozen=True)
class StreamProtocol:
    """A conversation between two members, as the libp2p protocol `/gnus/name`."""

    name: str  # with its version: "sync/1"
    max_bytes: int  # of one frame
    timeout_s: float = 10  # for each frame; the handler bounds how many there are
    max_streams: int = 4  # served at once for one peer
    per_minute: int = 120  # streams served for one peer


@dataclass(frozen=True)
class Member:
    """Another node of the swarm, as this node knows it."""

    peer_id: str
    profile: Profile
    connected: bool  # a neighbour; the others are known by gossip, and `open` dials them
    tenants: frozenset[str]  # those whose key it proved to hold; empty unless connected
    latency_ms: float | None  # a round trip
    standing: float  # its reputation, as `Network.standing`
    protocols: tuple[str, ...] = ()  # that it serves; empty unless connected, and in release 0.1.0


class Stream(Protocol):
    """Length-prefixed frames. Both methods raise `Unreachable`, also when the peer has closed."""

    @property
    def member(self) -> Member: ...

    async def send(self, message: object) -> None: ...

    async def receive(self, kind: type[T], timeout_s: float | None = None) -> T:
        """Raises `BadPeer` for a frame of the wrong size or shape."""


class Network(Protocol):
    """The swarm, as its services use it."""

    @property
    def identity(self) -> Identity: ...

    @property
    def keys(self) -> Keys: ...

    @property
    def size(self) -> int:
        """About how many members there are, this one included. Stretch intervals by it."""

    @property
    def near_cap(self) -> bool:
        """Whether traffic is running ahead of the monthly cap. Put off what can wait."""

    def domain(self, topic: GossipTopic[T]) -> str:
        """What envelopes on this topic are signed as."""

    def subscribe(self, topic: GossipTopic[T], handler: Callable[[GossipMessage[T]], None]) -> None:
        """The handler must be quick. It runs before forwarding, which `BadPeer` prevents."""

    async def publish(self, topic: GossipTopic[T], message: T) -> Envelope:
        """Best effort: it never fails for want of peers, and this node does not receive it."""

    def serve(self, service: StreamProtocol, handler: Callable[[Stream], Awaitable[None]]) -> None:
        """Only members get through. The stream closes when the handler returns."""

    def open(self, peer_id: str, service: StreamProtocol) -> AbstractAsyncContextManager[Stream]:
        """Raises `Unreachable`. A `BadPeer` that leaves the block is reported, then raised."""

    def members(self) -> Sequence[Member]:
        """The other members, bar those in quarantine and those whose profile has expired."""

    def on_join(self, listener: Callable[[Member], None]) -> None:
        """Called when a member becomes a neighbour, or does again."""

    def on_quarantine(self, listener: Callable[[str], None]) -> None:
        """Called with a peer id, so that its data can be dropped."""

    def standing(self, peer_id: str) -> float:
        """A peer's reputation with this node: 0 in quarantine, 0.2 if new, at most 1."""

    def reward(self, peer_id: str, weight: float = 1) -> None:
        """This node checked something from the peer, and it was right."""

    def penalize(self, peer_id: str, cause: str, weight: float = 1) -> None:
        """It was wrong. A net weight of 5 puts a newcomer in quarantine."""
