"""Keeps the graph on disk with few writes, to spare flash storage.

Edges are spread by their hashes, so writing them in place would rewrite a page for each. A flush
instead appends the changed edges to a journal. Once that is long, a checkpoint writes the tables
out, one block at a time, and deletes it. Reading applies the journal to the blocks; the later
version of an edge wins, so a crash may come at any point. Both are stored deflated.

Most edges of a shared table never recur. Until one may leave the node, it waits for a checkpoint or
a clean stop, and a crash only delays its sharing.

Memory holds everything, so any other failure is repaired by writing a new file.
"""

import json
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import structlog

from gnusnode.base.constants import MB
from gnusnode.base.home import set_aside
from gnusnode.base.limits import DAY_S, TokenBucket
from gnusnode.inference.vtg.edges import EDGE, EDGES, STATE_BYTES, Edges, seen_in
from gnusnode.inference.vtg.local_edges import LocalEdges, TableKey
from gnusnode.inference.vtg.peers.peer_graph import PeerGraph
from gnusnode.inference.vtg.settings import VtgSettings
from gnusnode.inference.vtg.shard import Damaged, Full, Shard, footprint, read_shard
from gnusnode.inference.vtg.table import BLOCKS

log = structlog.get_logger()

# Shares of the budget: for edges and fragments; for the journal's edges before they are deflated,
# which a start must hold in memory; and for all that is stored. The rest is for LMDB, which copies
# a page before it changes it.
CONTENT_SHARE, JOURNAL_SHARE, FILLED_SHARE = 0.6, 0.6, 0.86
# A file that reads well may still crash LMDB when written. So after this many runs in a row that
# did not end cleanly, it is replaced.
MAX_STRIKES = 3
WRITE_CAP = "the daily write cap is reached; what is learned stays in memory for now"

# The journal sorts just before `_META`, so that a flush changes one path of LMDB's tree.
_BLOCK, _PEERS, _JOURNAL, _META = b"d", b"c", b"k", b"meta"
_PLAIN_BLOCK, _PLAIN_JOURNAL = b"b", b"j"  # format 1's, which the next checkpoint replaces

Blobs = dict[bytes, bytes]


class ShardStore:
    """Loads and saves the graph. One thread at a time may call it; `lock` guards `contents`."""

    def __init__(
        self,
        folder: Path,
        settings: VtgSettings,
        contents: tuple[LocalEdges, PeerGraph],
        lock: threading.RLock,
        clock: Callable[[], float],
    ) -> None:
        self.path = folder / "shard.mdb"
        self.budget_bytes = int(settings.budget_mb * MB)
        self.written = 0
        self.fault: str | None = None
        self._local, self._peer_graph = contents
        self._lock, self._share_after = lock, settings.share_after
        self._write_budget = TokenBucket(settings.daily_write_mb * MB, DAY_S, clock)
        self._unclean_stops = folder / "unclean-stops"
        self._temporary = folder / "shard.mdb.new"
        self._shard: Shard | None = None
        self._updatable = False  # whether the file can be brought up to date in place
        self._tables: dict[bytes, int] = {}  # the blocks and journal entries there, by footprint
        self._dumped: Blobs = {}  # the peer graph's blobs there
        self._entries = 0
        self._journalled = 0  # bytes of edges
        self._behind = False  # the journal has missed changes
        self._waiting: dict[TableKey, int] = {}  # since when a shared table has unsaved edges

    @property
    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def load(self) -> None:
        """Raises `StorageError` for a file that must be left alone."""
        if not self.path.exists():
            return
        try:
            blobs = read_shard(self.path)
            meta = json.loads(blobs.pop(_META, b"null"))
            if not meta:
                raise Damaged("it is incomplete")
        except Damaged as damage:
            set_aside(self.path, str(damage))
            return
        self._local.now, self._entries = meta["now"], meta["entries"]
        self._write_budget.resume(meta["allowance"])
        self._dumped = {name: blobs.pop(name) for name in list(blobs) if name[:1] == _PEERS}
        self._peer_graph.restore({name[1:]: blob for name, blob in self._dumped.items()})
        self._tables = {name: footprint(len(blob)) for name, blob in blobs.items()}
        parts: dict[TableKey, list[bytes]] = {}
        while blobs:
            name, blob = blobs.popitem()
            plain = blob if name[:1] in (_PLAIN_BLOCK, _PLAIN_JOURNAL) else _inflated(blob)
            parts.setdefault(_key_of(name), []).append(plain)
            self._journalled += len(plain) if name[:1] in (_JOURNAL, _PLAIN_JOURNAL) else 0
        while parts:
            key, edges = parts.popitem()
            self._local.table(key).merge(np.frombuffer(b"".join(edges), EDGES))
        stops = self._unclean_stops.stat().st_size if self._unclean_stops.exists() else 0
        self._updatable = stops < MAX_STRIKES and self.size <= self.budget_bytes

    def flush(self, *, last: bool = False) -> None:
        """Never raises for a disk error: `fault` names it until a flush works again."""
        try:
            self._flush(last=last)
        except Exception:
            self._behind = True  # the changes that it took for the journal are in the tables only
            raise

    def _take_changes(self, *, last: bool) -> dict[TableKey, Edges]:
        changed = {}
        while self._local.unsaved:
            key, packed = self._local.unsaved.popitem()
            changed[key] = edges = np.frombuffer(b"".join(packed.values()), EDGES)
            if key.shared:
                self._waiting.setdefault(key, edges["verified"].min(initial=self._local.now))
                changed[key] = edges[seen_in(edges, self._share_after)]
        while last and self._waiting:
            key, since = self._waiting.popitem()
            edges = self._local.table(key).edges()
            changed[key] = edges[edges["verified"] >= since]
        return changed

    def _flush(self, *, last: bool) -> None:
        with self._lock:
            changed = self._take_changes(last=last)
            dumped = {_PEERS + name: blob for name, blob in self._peer_graph.dump().items()}
        self._updatable = self._updatable and self.path.exists()
        if self._updatable and not (changed or self._behind) and dumped == self._dumped:
            return
        self._entries += 1
        entries = {
            _name(_JOURNAL, self._entries, key): _deflated(edges)
            for key, edges in changed.items()
            if len(edges)
        }
        self._journalled += EDGE.size * sum(map(len, changed.values()))
        self._behind = self._behind or not self._has_room(entries)
        cost = len(self._local) * EDGE.size if self._behind else 0
        if (self._updatable or self.fault) and self._write_budget.wait_s(cost):
            self._behind = True
            self._report(WRITE_CAP)
        else:
            self._write(entries, dumped)

    def erase(self) -> None:
        """Write a new file, whatever the write cap, since LMDB keeps the bytes that it deletes.

        With no room for it, the old one is deleted, and the next flush writes it. Raises OSError.
        """
        self._updatable, self.fault = False, None
        self.path.with_name(self.path.name + ".damaged").unlink(missing_ok=True)
        self.flush()
        if self.fault:
            self.path.unlink(missing_ok=True)
            self.fault = None

    def require_checkpoint(self) -> None:
        """Call it after a change to the tables that bypassed the journal."""
        self._behind = True

    def close(self) -> None:
        if self._shard is not None:
            self._release()
            with suppress(OSError):
                self._unclean_stops.unlink()

    def _has_room(self, entries: Blobs) -> bool:
        """Whether the journal can take these."""
        stored = sum(self._tables.values()) + sum(footprint(len(one)) for one in entries.values())
        spare = FILLED_SHARE * self.budget_bytes - self._peer_graph.size
        return self._journalled <= JOURNAL_SHARE * self.budget_bytes and stored <= spare

    def _write(self, entries: Blobs, dumped: Blobs) -> None:
        try:
            if not (self._updatable and self._update(entries, dumped)):
                self._rewrite(dumped)
        except (OSError, Full) as error:
            # A full disk leaves the file as it was. LMDB's own errors may mean damage.
            self._behind, self._updatable = True, self._updatable and "MDB_" not in str(error)
            self._release()
            self._report(f"cannot write {self.path}: {error}")
        else:
            self._report(None)

    def _update(self, entries: Blobs, dumped: Blobs) -> bool:
        """False if the file had no room, and is gone: two at once would break the budget."""
        try:
            shard = self._open()
            if self._behind:
                self._checkpoint(shard)
            elif entries:
                self._write_tables(shard, entries)
            self._write_peer_graph(shard, dumped)
        except Full:
            self.path.unlink()
            return False
        return True

    def _rewrite(self, dumped: Blobs) -> None:
        self._release()
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._temporary.unlink(missing_ok=True)
        self._tables, self._dumped, self._updatable = {}, {}, False
        try:
            with closing(Shard(self._temporary, self.budget_bytes)) as shard:
                self._checkpoint(shard)
                self._write_peer_graph(shard, dumped)
            self._temporary.replace(self.path)
        finally:
            self._temporary.unlink(missing_ok=True)
        self._unclean_stops.unlink(missing_ok=True)
        self._updatable = True

    def _checkpoint(self, shard: Shard) -> None:
        outdated = set(self._tables)
        for blobs in self._blocks():
            self._write_tables(shard, blobs)
            outdated -= blobs.keys()
        self._write_tables(shard, {}, outdated)
        self._behind, self._journalled, self._waiting = False, 0, {}

    def _blocks(self) -> Iterator[Blobs]:
        """The tables in batches, small enough that LMDB has room to copy one."""
        batch: Blobs = {}
        for block in range(BLOCKS):
            with self._lock:
                parts = {key: table.block(block) for key, table in list(self._local.tables.items())}
            for key, edges in parts.items():
                if len(edges):
                    batch[_name(_BLOCK, block, key)] = _deflated(edges)
            if sum(map(len, batch.values())) > self.budget_bytes / 100 or block == BLOCKS - 1:
                yield batch
                batch = {}

    def _write_tables(self, shard: Shard, blobs: Blobs, delete: set[bytes] | None = None) -> None:
        meta = {
            "now": self._local.now,
            "entries": self._entries,
            "allowance": self._write_budget.left,
        }
        self._count(shard.write(blobs | {_META: json.dumps(meta).encode()}, delete or ()))
        self._tables |= {name: footprint(len(blob)) for name, blob in blobs.items()}
        for name in delete or ():
            del self._tables[name]

    def _write_peer_graph(self, shard: Shard, dumped: Blobs) -> None:
        changed = {name: blob for name, blob in dumped.items() if self._dumped.get(name) != blob}
        gone = self._dumped.keys() - dumped.keys()
        if changed or gone:
            self._count(shard.write(changed, gone))
        self._dumped = dumped

    def _count(self, written: int) -> None:
        self.written += written
        self._write_budget.spend(written)

    def _open(self) -> Shard:
        if self._shard is None:
            self._temporary.unlink(missing_ok=True)
            if not self.fault:
                with self._unclean_stops.open("ab") as stops:
                    stops.write(b"x")
            self._shard = Shard(self.path, self.budget_bytes)
        return self._shard

    def _release(self) -> None:
        if self._shard is not None:
            self._shard.close()
            self._shard = None

    def _report(self, fault: str | None) -> None:
        if fault and not self.fault:
            log.warning("shard not saved", cause=fault)
        elif self.fault and not fault:
            log.info("shard saved again")
        self.fault = fault


def _deflated(edges: Edges) -> bytes:
    """Byte by byte across the edges, which puts like beside like. The hashes follow, plain."""
    table = edges.view(np.uint8).reshape(-1, EDGE.size)
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    fields = deflate.compress(table[:, STATE_BYTES:].T.tobytes()) + deflate.flush()
    return fields + table[:, :STATE_BYTES].tobytes()


def _inflated(blob: bytes) -> bytes:
    inflate = zlib.decompressobj()
    fields = np.frombuffer(inflate.decompress(blob), np.uint8)
    states = np.frombuffer(inflate.unused_data, np.uint8).reshape(-1, STATE_BYTES)
    return np.hstack([states, fields.reshape(-1, len(states)).T]).tobytes()


def _name(prefix: bytes, number: int, key: TableKey) -> bytes:
    table = key.key + key.model + key.tenant.encode() + bytes([key.shared])
    return prefix + number.to_bytes(8) + table


def _key_of(name: bytes) -> TableKey:
    return TableKey(name[25:-1].decode(), name[9:17], name[17:25], shared=bool(name[-1]))
