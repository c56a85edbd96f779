"""Both ends of `/gnus/files/1` (protocols/files.md)."""

import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Annotated

import trio
from msgspec import Meta

from gnusnode.base.errors import StorageError
from gnusnode.swarm.files.chunked_file import (
    CHUNK_BYTES,
    INDEX,
    MAX_CHUNKS,
    ChunkedFile,
    Digest,
    FileId,
)
from gnusnode.swarm.files.schedule import CHUNK_S, MAX_SOURCES, MIN_PIECE, FetchSchedule
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.keys import SEAL_OVERHEAD
from gnusnode.swarm.protocol.network import (
    Member,
    Stream,
    StreamProtocol,
    Unreachable,
    peer_timeout,
)
from gnusnode.swarm.protocol.wire import BadPeer, Tag

POLL_S = 0.1
STUCK_POLL_S = 1.0

Bitmap = Annotated[bytes, Meta(max_length=MAX_CHUNKS // 8)]

FILES = StreamProtocol("files/1", CHUNK_BYTES + SEAL_OVERHEAD + 2200, timeout_s=30, max_streams=2)


@dataclass(frozen=True)
class Open:
    """The first frame of a stream."""

    hash: Digest
    tenant: Tag | None = None  # whose key seals the file
    stuck: bool = False  # the client has found no source, and asks the server to become one


@dataclass(frozen=True)
class ChunkRequest:
    chunk: Annotated[int, Meta(ge=INDEX, lt=MAX_CHUNKS)] | None = None  # None: only the bitmaps
    insist: bool = False  # send it even if it is not spare
    piece: Annotated[int, Meta(ge=MIN_PIECE, le=2**31)] | None = None  # the most data in a reply


@dataclass(frozen=True)
class ChunkReply:
    """The answer to `Open`, and to each `ChunkRequest`."""

    held: Bitmap
    spare: Bitmap  # the held chunks that the server has not yet sent its share of
    data: bytes | None = None
    more: bool = False  # `data` is a piece, and the next request gets the next. Bitmaps come last


# Given what a peer opens, the tenant whose key it has proved for that, and its peer id.
Finder = Callable[[Open, str | None, str], Awaitable[ChunkedFile | None]]


class FileExchange:
    """Serves the files that its `finders` know, and fetches files from whoever has them."""

    def __init__(self, network: PeerNetwork) -> None:
        self.finders: list[Finder] = []
        self._network = network
        self._schedules: list[FetchSchedule] = []
        network.serve(FILES, self._serve)
        network.on_join(self._on_join)

    async def fetch(
        self,
        file: ChunkedFile,
        tenant: str | None,
        *,
        among: Collection[str] | None = None,
        give_up_s: float = math.inf,
        similar: Collection[Path] = (),
    ) -> None:
        """Return when the file is whole. `among` limits the peers that are asked.

        Chunks that the `similar` files on this disk have are not fetched.
        Raises `StorageError`, or `Unreachable` once no chunk has come for `give_up_s`.
        """
        if not file.lacking:
            return
        await trio.to_thread.run_sync(file.check_room)
        if similar:
            await self._fetch_while(lambda: file.index is None, file, tenant, among, give_up_s)
            await trio.to_thread.run_sync(file.reuse, similar)
        await self._fetch_while(lambda: bool(file.lacking), file, tenant, among, give_up_s)

    async def _fetch_while(
        self,
        wanting: Callable[[], bool],
        file: ChunkedFile,
        tenant: str | None,
        among: Collection[str] | None,
        give_up_s: float,
    ) -> None:
        schedule = FetchSchedule(trio.current_time, Random())
        failures: list[StorageError] = []

        async def draw_on(peer: str) -> None:
            lied = False
            try:
                await self._download(peer, file, tenant, schedule, wanting)
            except (Unreachable, BadPeer) as error:
                lied = isinstance(error, BadPeer)
            except StorageError as error:
                failures.append(error)
            schedule.dismiss(peer, lied)

        self._schedules.append(schedule)
        try:
            async with trio.open_nursery() as nursery:
                while wanting() and not failures and schedule.idle_s < give_up_s:
                    for peer in schedule.recruit(*self._candidates(tenant, among)):
                        nursery.start_soon(draw_on, peer)
                    await trio.sleep(STUCK_POLL_S if schedule.stuck else POLL_S)
                nursery.cancel_scope.cancel()
        finally:
            self._schedules.remove(schedule)
        if wanting():
            raise failures[0] if failures else Unreachable("no peer sends the file")

    async def held_by(self, peer: str, id: FileId, tenant: str | None) -> int:
        """How many of a file's chunks a peer says that it has."""
        with suppress(Unreachable, BadPeer):
            async with self._network.open(peer, FILES) as stream:
                await stream.send(Open(id.hash, self._network.keys.tag(tenant) if tenant else None))
                return min(
                    id.chunks, from_bitmap((await stream.receive(ChunkReply)).held).bit_count()
                )
        return 0

    def _candidates(
        self, tenant: str | None, among: Collection[str] | None
    ) -> tuple[list[str], list[str]]:
        """The neighbours that could have a file, and the members of which that is unknown."""
        members = () if self._network.near_cap else self._network.members()
        members = [each for each in members if among is None or each.peer_id in among]
        able = (each for each in members if FILES.name in each.protocols)
        return (
            [each.peer_id for each in able if tenant is None or tenant in each.tenants],
            [each.peer_id for each in members if not each.connected],
        )

    def _on_join(self, member: Member) -> None:
        for schedule in self._schedules:
            schedule.rejoined(member.peer_id)

    async def _download(
        self,
        peer: str,
        file: ChunkedFile,
        tenant: str | None,
        schedule: FetchSchedule,
        wanting: Callable[[], bool],
    ) -> None:
        keys = self._network.keys
        async with self._network.open(peer, FILES) as stream:
            if tenant and tenant not in stream.member.tenants:
                return
            tag = keys.tag(tenant) if tenant else None
            await stream.send(Open(file.id.hash, tag, schedule.stuck))
            reply = await stream.receive(ChunkReply)
            while wanting() and not self._network.near_cap:
                schedule.heard(peer, from_bitmap(reply.held), from_bitmap(reply.spare))
                if not schedule.worth_keeping(peer):
                    return
                if not schedule.takes_turn(peer, file.lacking):
                    await trio.sleep(POLL_S)
                    continue
                if file.index is None:
                    ask = ChunkRequest(INDEX if reply.held else None)
                else:
                    ask = ChunkRequest(*schedule.choose(peer, file.lacking) or ())
                if ask.chunk is None:
                    await trio.sleep(STUCK_POLL_S if schedule.stuck else POLL_S)
                reply = await _ask_in_pieces(stream, ask, schedule, file)
                if ask.chunk is not None and (data := reply.data) is not None:
                    if tenant:
                        data = keys.unseal(tenant, data, sealing(file.id.hash, ask.chunk))
                    await trio.to_thread.run_sync(_store, file, ask.chunk, data)
                    schedule.received(peer)

    async def _serve(self, stream: Stream) -> None:
        opened, tenant = await stream.receive(Open), None
        if opened.tenant:
            tenant = self._network.keys.tenant_tagged(opened.tenant)
            if tenant not in stream.member.tenants:
                return
        for find in () if self._network.near_cap else tuple(self.finders):
            if file := await find(opened, tenant, stream.member.peer_id):
                await self._upload(stream, file, tenant)
                return

    async def _upload(self, stream: Stream, file: ChunkedFile, tenant: str | None) -> None:
        """A stream carries the file's worth of chunks at most, so finders can count streams."""
        ask, left = ChunkRequest(), file.id.chunks + 1
        while left and not self._network.near_cap:
            data = await self._chunk_for(ask, file, tenant)
            while data and ask.piece and len(data) > ask.piece:
                await stream.send(ChunkReply(b"", b"", data[: ask.piece], more=True))
                data = data[ask.piece :]
                ask = await stream.receive(ChunkRequest)
            spare = file.held & ~file.rations.used_up
            await stream.send(ChunkReply(to_bitmap(file.held), to_bitmap(spare), data))
            if data is None:
                await trio.sleep(POLL_S / 2)  # so that empty asks cannot keep this node busy
            left -= data is not None
            # The client may be waiting for every other source's turn.
            ask = await stream.receive(ChunkRequest, timeout_s=MAX_SOURCES * CHUNK_S)

    async def _chunk_for(
        self, ask: ChunkRequest, file: ChunkedFile, tenant: str | None
    ) -> bytes | None:
        if (chunk := ask.chunk) is None:
            return None
        if chunk != INDEX and not (
            file.held >> chunk & 1 and file.rations.grant(chunk, ask.insist)
        ):
            return None
        data = await trio.to_thread.run_sync(file.read, chunk)
        if tenant and data:
            return self._network.keys.seal(tenant, data, sealing(file.id.hash, chunk))
        return data


async def _ask_in_pieces(
    stream: Stream, ask: ChunkRequest, schedule: FetchSchedule, file: ChunkedFile
) -> ChunkReply:
    """The last reply, with the data of all."""
    peer, data = stream.member.peer_id, b""
    round_trip_s = (stream.member.latency_ms or 0) / 1000
    with peer_timeout(CHUNK_S):
        while True:
            size, began = schedule.piece(peer), trio.current_time()
            await stream.send(replace(ask, piece=size))
            reply = await stream.receive(ChunkReply)
            piece = reply.data or b""
            data += piece
            if len(data) > FILES.max_bytes or (reply.more and len(piece) != size):
                raise BadPeer("a piece of a chunk that has the wrong size")
            if piece and ask.chunk is not None:
                file.arrived += len(piece)
                took_s = trio.current_time() - began - round_trip_s
                schedule.received_piece(peer, len(piece), took_s)
            if not reply.more:
                return replace(reply, data=data or None)


def _store(file: ChunkedFile, chunk: int, data: bytes) -> None:
    if not file.matches(chunk, data):
        raise BadPeer("a chunk that does not match its hash")
    file.write(chunk, data)


def to_bitmap(chunks: int) -> bytes:
    """In memory, a set of chunks is an integer with one bit for each."""
    return chunks.to_bytes(-(-chunks.bit_length() // 8), "little")


def from_bitmap(bitmap: bytes) -> int:
    return int.from_bytes(bitmap, "little")


def sealing(hash: str, chunk: int) -> bytes:
    """The associated data of a sealed chunk."""
    return f"files/1 {hash} {chunk}".encode()
