"""The messages of `files/1` (protocols/files.md). No I/O."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from gnusnode.swarm.protocol.keys import SEAL_OVERHEAD
from gnusnode.swarm.protocol.network import StreamProtocol

CHUNK_BYTES = 1 << 18
HASH_BYTES = 32
MAX_CHUNKS = CHUNK_BYTES // HASH_BYTES  # so that the index is no longer than a chunk
MAX_FILE_BYTES = MAX_CHUNKS * CHUNK_BYTES
INDEX = -1  # asked for as if it were a chunk

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Tag = Annotated[bytes, Meta(min_length=8, max_length=8)]
Bitmap = Annotated[bytes, Meta(max_length=MAX_CHUNKS // 8)]

FILES = StreamProtocol("files/1", CHUNK_BYTES + SEAL_OVERHEAD + 2200, timeout_s=30, max_streams=2)


@dataclass(frozen=True)
class FileId:
    """Names a file. Whoever trusts it can check each chunk, whichever peer sent that."""

    hash: Digest  # the SHA-256 of the file
    size: Annotated[int, Meta(ge=1, le=MAX_FILE_BYTES)]
    index: Digest  # the SHA-256 of the index, which is the SHA-256 of each chunk in turn

    @property
    def chunks(self) -> int:
        return -(-self.size // CHUNK_BYTES)


@dataclass(frozen=True)
class Open:
    """The first frame of a stream."""

    hash: Digest
    tenant: Tag | None = None  # whose key seals the file
    stuck: bool = False  # the client has found no source, and asks the server to become one


@dataclass(frozen=True)
class Ask:
    chunk: Annotated[int, Meta(ge=INDEX, lt=MAX_CHUNKS)] | None = None  # None: only the bitmaps
    insist: bool = False  # send it even if it is not spare


@dataclass(frozen=True)
class Reply:
    """The answer to `Open`, and to each `Ask`."""

    held: Bitmap
    spare: Bitmap  # the held chunks that the server has not yet sent its share of
    data: bytes | None = None


def identify(chunks: Iterable[bytes]) -> tuple[FileId, bytes]:
    """A file's id and its index."""
    whole, index, size = hashlib.sha256(), bytearray(), 0
    for chunk in chunks:
        whole.update(chunk)
        index += hashlib.sha256(chunk).digest()
        size += len(chunk)
    return FileId(whole.hexdigest(), size, hashlib.sha256(index).hexdigest()), bytes(index)


def to_bitmap(chunks: int) -> bytes:
    """In memory, a set of chunks is an integer with one bit for each."""
    return chunks.to_bytes(-(-chunks.bit_length() // 8), "little")


def from_bitmap(bitmap: bytes) -> int:
    return int.from_bytes(bitmap, "little")


def sealing(hash: str, chunk: int) -> bytes:
    """The associated data of a sealed chunk."""
    return f"files/1 {hash} {chunk}".encode()
