"""The shard's file: named, checksummed blobs in LMDB, within a fixed size.

Blobs are cut into chunks of one page, so any free page will do for any write and the file never
fragments. The file is read once, at start. Lookups are served from memory, so no reader can pin
old pages, and a failing disk cannot take a request down.
"""

import mmap
import signal
import subprocess
import sys
import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import lmdb

from gnusnode.base.errors import StorageError
from gnusnode.base.home import refuse_newer

FORMAT = 2  # 1 had no deflated blobs
PAGE = mmap.PAGESIZE
_CHUNK = PAGE - 16  # what one of LMDB's overflow pages holds
_INDEX_BYTES, _CHECK_BYTES = 2, 4
_COMMIT_PAGES = 8  # the paths to the root of both trees, and the meta page

# LMDB trusts its file, and a damaged one can crash or hang the reader. So a child reads it first.
_PROBE = """
import lmdb, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, (20, 21))
with lmdb.open(sys.argv[1], subdir=False, readonly=True, lock=False).begin() as reading:
    for _ in reading.cursor(): pass
"""
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGXCPU}


class Damaged(Exception):
    """The file is not what was written."""


class Full(Exception):
    """The file has reached its budget."""


@lru_cache(maxsize=1024)
def footprint(size: int) -> int:
    """The most of the file that a blob of this many bytes takes."""
    pages, rest = divmod(size + _CHECK_BYTES, _CHUNK)
    # A short chunk lies in a leaf, which may be half empty. Each chunk also needs a key there.
    return pages * (PAGE + 128) + min(2 * rest, PAGE) + 128


def read_shard(path: Path) -> dict[bytes, bytes]:
    """Every blob. Raises `Damaged`, or `StorageError` if the file must be left alone."""
    try:
        path.open("rb").close()
        _probe(path)
        with (
            lmdb.open(str(path), subdir=False, readonly=True, lock=False) as env,
            env.begin() as txn,
        ):
            _check_format(path, txn.get(b"format"))
            chunks = ((key, value) for key, value in txn.cursor() if key != b"format")
            return {
                name: _checked(name, b"".join(value for _, value in group))
                for name, group in groupby(chunks, lambda chunk: chunk[0][:-_INDEX_BYTES])
            }
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
    except (lmdb.Error, MemoryError) as error:
        raise Damaged(str(error)) from None


class Shard:
    """Writes one file. The home's lock keeps other processes out, so LMDB needs none."""

    def __init__(self, path: Path, budget_bytes: int) -> None:
        size = budget_bytes // PAGE * PAGE
        try:
            self._env = lmdb.open(str(path), size, subdir=False, lock=False, mode=0o600)
        except lmdb.Error as error:
            raise OSError(str(error)) from None

    def write(self, blobs: Mapping[bytes, bytes], delete: Iterable[bytes] = ()) -> int:
        """All or nothing. Returns about how many bytes reached the disk; raises `Full`, OSError."""
        try:
            with self._env.begin(write=True) as txn:
                if txn.get(b"format") != b"%d" % FORMAT:
                    txn.put(b"format", b"%d" % FORMAT)
                for name in {*delete, *blobs}:
                    index = 0
                    while txn.delete(name + index.to_bytes(_INDEX_BYTES)):
                        index += 1
                for name, blob in blobs.items():
                    blob += _checksum(name, blob)
                    for index, at in enumerate(range(0, len(blob), _CHUNK)):
                        txn.put(name + index.to_bytes(_INDEX_BYTES), blob[at : at + _CHUNK])
        except lmdb.MapFullError:
            raise Full("it would exceed vtg.budget_mb") from None
        except lmdb.Error as error:
            raise OSError(str(error)) from None
        return _COMMIT_PAGES * PAGE + sum(footprint(len(blob)) for blob in blobs.values())

    def close(self) -> None:
        self._env.close()


def _probe(path: Path) -> None:
    try:
        child = subprocess.run([sys.executable, "-P", "-c", _PROBE, path], capture_output=True)
    except OSError:
        return  # failing to start a child says nothing about the file
    if -child.returncode in _CRASHES:
        raise Damaged(f"reading it ends in {signal.Signals(-child.returncode).name}")


def _check_format(path: Path, stored: bytes | None) -> None:
    if not stored or not stored.isdigit():
        raise Damaged("it names no format")
    refuse_newer(path, int(stored), FORMAT)


def _checksum(name: bytes, blob: bytes) -> bytes:
    return zlib.crc32(blob, zlib.crc32(name)).to_bytes(_CHECK_BYTES)


def _checked(name: bytes, stored: bytes) -> bytes:
    blob = stored[:-_CHECK_BYTES]
    if stored[-_CHECK_BYTES:] != _checksum(name, blob):
        raise Damaged("a checksum does not match")
    return blob
