"""What members talk over: gossip topics, and streams of frames. Independent of libp2p."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import trio

from gnusnode.base.errors import GnusError
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, decode, encode

T = TypeVar("T")

MAX_GOSSIP_BYTES = 65_536
LENGTH_BYTES = 4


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
    outlasts_reload: bool = False  # whether a stream under way goes on after its handler's removal


@dataclass(frozen=True)
class Member:
    """Another node of the swarm, as this node knows it."""

    peer_id: str
    profile: Profile
    connected: bool  # a neighbour; the others are known by gossip, and `open` dials them
    tenants: frozenset[str]  # those whose key it proved to hold; empty unless connected
    latency_ms: float | None  # a round trip
    standing: float  # its reputation, as `PeerNetwork.standing`
    protocols: tuple[str, ...] = ()  # that it serves; empty unless connected


class Pipe(Protocol):
    """Both methods raise `Unreachable`."""

    async def read(self, count: int) -> bytes:
        """Exactly this many."""

    async def write(self, data: bytes) -> None: ...


@contextmanager
def peer_timeout(seconds: float) -> Iterator[None]:
    """Raises `Unreachable` after this long. libp2p would wait for ever on a silent peer."""
    with trio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise Unreachable(f"no answer in {seconds:g} s")


class Frames:
    """Four bytes of length, then msgpack. Both methods raise `Unreachable`, as after a close."""

    def __init__(self, pipe: Pipe, service: StreamProtocol) -> None:
        self._pipe = pipe
        self._service = service

    async def send(self, message: object) -> None:
        data = encode(message)
        if len(data) > self._service.max_bytes:
            raise ValueError(f"{len(data)} bytes do not fit in a frame of {self._service.name}")
        with peer_timeout(self._service.timeout_s):
            await self._pipe.write(len(data).to_bytes(LENGTH_BYTES, "big") + data)

    async def receive(self, kind: type[T], timeout_s: float | None = None) -> T:
        """Raises `BadPeer` for a frame of the wrong size or shape."""
        limit = self._service.max_bytes
        with peer_timeout(self._service.timeout_s if timeout_s is None else timeout_s):
            length = int.from_bytes(await self._pipe.read(LENGTH_BYTES), "big")
            if length > limit:
                raise BadPeer(f"a frame of {length} bytes, where {limit} is the limit")
            data = await self._pipe.read(length)
        return decode(data, kind, limit)


class Stream(Frames):
    """The frames to and from a member."""

    def __init__(self, pipe: Pipe, service: StreamProtocol, member: Member) -> None:
        super().__init__(pipe, service)
        self.member = member
