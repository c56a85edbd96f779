"""Messages on a stream: four bytes of length, then msgpack."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import trio

from gnusnode.swarm.protocol.network import Member, StreamProtocol, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, decode, encode

T = TypeVar("T")

LENGTH_BYTES = 4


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
        limit = self._service.max_bytes
        with peer_timeout(self._service.timeout_s if timeout_s is None else timeout_s):
            length = int.from_bytes(await self._pipe.read(LENGTH_BYTES), "big")
            if length > limit:
                raise BadPeer(f"a frame of {length} bytes, where {limit} is the limit")
            data = await self._pipe.read(length)
        return decode(data, kind, limit)


class MemberFrames(Frames):
    """A `Stream`."""

    def __init__(self, pipe: Pipe, service: StreamProtocol, member: Member) -> None:
        super().__init__(pipe, service)
        self.member = member
