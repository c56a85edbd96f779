"""A file on disk that is read and written in checked chunks. Every method blocks.

Nothing records which chunks have arrived. They are found again by their hashes, so a kill or a
power cut costs only what never reached the disk, and damage looks like a chunk that is missing.
"""

import errno
import hashlib
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from gnusnode.base.constants import MB
from gnusnode.base.errors import StorageError, explained
from gnusnode.base.home import make_folder, replace_file
from gnusnode.swarm.files.schedule import Rations

CHUNK_BYTES = 1 << 18
HASH_BYTES = 32
MAX_CHUNKS = CHUNK_BYTES // HASH_BYTES  # so that the index is no longer than a chunk
MAX_FILE_BYTES = MAX_CHUNKS * CHUNK_BYTES
INDEX = -1  # asked for as if it were a chunk
SPARE_BYTES = 50 * MB  # that a large file leaves free on its disk, for the shard and the logs

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


@dataclass(frozen=True)
class FileId:
    """Names a file. Whoever trusts it can check each chunk, whichever peer sent that."""

    hash: Digest  # the SHA-256 of the file
    size: Annotated[int, Meta(ge=1, le=MAX_FILE_BYTES)]
    index: Digest  # the SHA-256 of the index, which is the SHA-256 of each chunk in turn

    @property
    def chunks(self) -> int:
        return -(-self.size // CHUNK_BYTES)


def identify(chunks: Iterable[bytes]) -> tuple[FileId, bytes]:
    """A file's id and its index."""
    whole, index, size = hashlib.sha256(), bytearray(), 0
    for chunk in chunks:
        whole.update(chunk)
        index += hashlib.sha256(chunk).digest()
        size += len(chunk)
    return FileId(whole.hexdigest(), size, hashlib.sha256(index).hexdigest()), bytes(index)


def identify_file(path: Path) -> tuple[FileId, bytes]:
    return identify(_chunks_of(path))


def _chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


class ChunkedFile:
    """A file that may be whole, partly there or absent. Its index lies beside it."""

    def __init__(self, path: Path, id: FileId) -> None:
        self.path, self.id = path, id
        self.index: bytes | None = None
        self.held = 0  # a bit for each chunk
        self.arrived = 0  # bytes from peers. On a slow link it grows long before `held` does
        self.rations = Rations()
        self._index_path = path.with_suffix(".index")
        self._lock = threading.Lock()

    @classmethod
    def of(cls, path: Path) -> "ChunkedFile":
        """A file that is whole by definition. Raises `OSError`."""
        id, index = identify_file(path)
        file = cls(path, id)
        file.index, file.held = index, file.every_chunk
        return file

    @property
    def every_chunk(self) -> int:
        return (1 << self.id.chunks) - 1

    @property
    def lacking(self) -> int:
        return self.every_chunk & ~self.held

    @property
    def held_bytes(self) -> int:
        return min(self.id.size, self.held.bit_count() * CHUNK_BYTES)

    def scan(self) -> None:
        """Find out what is on the disk."""
        with suppress(OSError):
            if self.matches(INDEX, index := self._index_path.read_bytes()):
                self.index = index
                chunks = range(self.id.chunks)
                self.held = sum(1 << chunk for chunk in chunks if self.read(chunk) is not None)

    def matches(self, chunk: int, data: bytes) -> bool:
        digest = hashlib.sha256(data).digest()
        if chunk == INDEX:
            return digest.hex() == self.id.index and len(data) == self.id.chunks * HASH_BYTES
        return digest == (self.index or b"")[chunk * HASH_BYTES : (chunk + 1) * HASH_BYTES]

    def read(self, chunk: int) -> bytes | None:
        """None if it is missing or damaged, so that this node never sends a bad chunk."""
        if chunk == INDEX:
            return self.index
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), CHUNK_BYTES, chunk * CHUNK_BYTES)
            if self.matches(chunk, data):
                return data
        with self._lock:
            self.held &= ~(1 << chunk)
        return None

    def check_room(self) -> None:
        with self._writing():
            make_folder(self.path.parent)
            needed = self.id.size - self.held_bytes + min(SPARE_BYTES, self.id.size // 4)
            if (free := shutil.disk_usage(self.path.parent).free) < needed:
                cause = f"the disk is full ({needed / MB:.1f} MB needed, {free / MB:.1f} MB free)"
                raise OSError(errno.ENOSPC, cause)

    def write(self, chunk: int, data: bytes) -> None:
        """Store a chunk that `matches`. With the last one, the file is durable."""
        with self._writing(), self._lock:
            if chunk == INDEX:
                replace_file(self._index_path, data)
                self.index = data
                return
            with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(chunk * CHUNK_BYTES)
                file.write(data)
                if not self.lacking & ~(1 << chunk):
                    file.truncate(self.id.size)
                    os.fsync(file.fileno())
            self.held |= 1 << chunk

    def reuse(self, sources: Iterable[Path]) -> None:
        """Copy the chunks that other files have too, wherever they have them. Needs the index."""
        index, wanted = self.index or b"", defaultdict[bytes, list[int]](list)
        for chunk in range(self.id.chunks):
            if self.lacking >> chunk & 1:
                wanted[index[chunk * HASH_BYTES : (chunk + 1) * HASH_BYTES]].append(chunk)
        for source in sources:
            with suppress(OSError):
                for data in _chunks_of(source) if wanted else ():
                    for chunk in wanted.pop(hashlib.sha256(data).digest(), ()):
                        self.write(chunk, data)

    def link_to(self, source: Path) -> None:
        """Become whole without a transfer, if `source` is the same file and is never rewritten."""
        with suppress(OSError, StorageError):
            id, index = identify_file(source)
            if id == self.id:
                make_folder(self.path.parent)
                self.write(INDEX, index)
                self.path.unlink(missing_ok=True)
                self.held = 0
                try:
                    os.link(source, self.path)
                except OSError:
                    self.check_room()
                    shutil.copyfile(source, self.path)
                self.held = self.every_chunk

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with explained("Cannot store a file from peers"):
            yield
