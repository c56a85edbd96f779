"""The files that the manifest names, as this device holds, fetches and serves them.

Each has a folder named for its hash. A model's has a link of the model's name too, since a model
is known by the name of its file.
"""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import structlog
import trio

from gnusnode.base.constants import MB
from gnusnode.base.errors import BadRequest, GnusError, explained
from gnusnode.base.home import Home
from gnusnode.fleet.manifest.document import MAX_ENTRIES, ModelFile, SpecialistFile
from gnusnode.fleet.manifest.exchange import Ledger
from gnusnode.inference.model.files import cache
from gnusnode.swarm.files.chunked_file import INDEX, ChunkedFile, FileId
from gnusnode.swarm.files.exchange import FileExchange, Open
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.network import peer_timeout
from gnusnode.teaching.specialists import store

log = structlog.get_logger()

DATA = "data"
CARRY_S = 120.0  # without a chunk, after which a file is no longer fetched for a neighbour
HANDOVER_POLL_S = 0.25


class FleetFiles:
    """The folder of the manifest's files."""

    def __init__(
        self,
        home: Home,
        ledger: Ledger,
        exchange: FileExchange,
        keys: Keys,
        *,
        carries: bool,
        is_hub: Callable[[], bool],
        budget_mb: int,
        shares: Callable[[str], bool],
    ) -> None:
        """A node that `carries` also fetches what a neighbour can get from nobody else.

        If it is a hub too, it does not wait to be asked. `budget_mb` bounds both.
        """
        self._is_hub, self._budget_mb = is_hub, budget_mb
        self._home, self.folder = home, home.fleet_files
        self.shares = shares  # whether a tenant's files are exchanged: not once it is forgotten
        self._ledger, self._exchange, self._keys, self._carries = ledger, exchange, keys, carries
        self._files: dict[str, ChunkedFile] = {}
        self._opening = trio.Lock()
        self._fetching: defaultdict[str, trio.Lock] = defaultdict(trio.Lock)
        self._uploaded: str | None = None  # by the operator, who has yet to sign for it
        self._carrying: dict[str, trio.CancelScope] = {}
        self._carry, self._to_carry = trio.open_memory_channel[tuple[FileId, str | None]](
            MAX_ENTRIES
        )
        exchange.finders.append(self._find)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            task_status.started()
            async for id, tenant in self._to_carry:
                if id.hash not in self._carrying:
                    scope = self._carrying[id.hash] = trio.CancelScope()
                    nursery.start_soon(self._fetch_for_others, id, tenant, scope)

    def keep(self) -> None:
        """On a hub, fetch all that is published, since those who hold it now may go off."""
        if self._carries and self._is_hub():
            for (hash, tenant), id in self._published().items():
                if hash not in self._files or self._files[hash].lacking:
                    self._carry_if_affordable(id, tenant)

    async def handed_over(self, peer: str, wait_s: float) -> float:
        """The share that a peer has of the published files that this node could give it."""
        held = total = 0
        deadline = trio.current_time() + wait_s
        for (_, tenant), id in self._published().items():
            if not (await self.open(id)).lacking:
                chunks = await self._exchange.held_by(peer, id, tenant)
                while chunks < id.chunks and trio.current_time() < deadline:
                    await trio.sleep(HANDOVER_POLL_S)
                    chunks = await self._exchange.held_by(peer, id, tenant)
                held, total = held + chunks, total + id.chunks
        return held / total if total else 1.0

    async def open(self, id: FileId) -> ChunkedFile:
        """What the device has of a file, whether on its own disk or in the cache of models."""
        async with self._opening:
            if id.hash not in self._files or self._files[id.hash].id != id:
                file = ChunkedFile(self.folder / id.hash / DATA, id)
                await trio.to_thread.run_sync(_look_for, file)
                self._files[id.hash] = file
            return self._files[id.hash]

    async def fetch(self, id: FileId, tenant: str | None, give_up_s: float = math.inf) -> None:
        lock = self._fetching[id.hash]
        with peer_timeout(give_up_s):  # it may be under way for others, who are more patient
            await lock.acquire()
        try:
            file, similar = await self.open(id), self._specialists(tenant, id) if tenant else ()
            await self._exchange.fetch(file, tenant, give_up_s=give_up_s, similar=similar)
        finally:
            lock.release()

    async def has_model(self, model: ModelFile) -> bool:
        """Whether it is whole, and then it is at its `path`."""
        if (await self.open(model.file)).lacking:
            return False
        with explained("Cannot store the model"), suppress(FileExistsError):
            await trio.Path(self.folder / model.path).symlink_to(DATA)
        return True

    async def receive(self, id: FileId, chunk: int, data: bytes) -> None:
        """Take a chunk from the operator, who sends the index first."""
        self._uploaded = id.hash
        file = await self.open(id)
        if not file.matches(chunk, data):
            raise BadRequest("A chunk does not match its hash. Did the file change?")
        if chunk == INDEX:
            await trio.to_thread.run_sync(file.check_room)
        if chunk == INDEX or file.lacking >> chunk & 1:
            await trio.to_thread.run_sync(file.write, chunk, data)

    async def prune(self, in_use: Collection[str]) -> None:
        """Delete all but those hashes, and the files that the manifest keeps."""
        named = {hash for hash, _ in self._named()}
        if self._uploaded in named:
            self._uploaded = None
        if not in_use:  # with no model, it holds earlier versions only for others
            named = {hash for hash, _ in self._published()} | self._affordable()
        kept = {*in_use, self._uploaded, *named}
        await self._delete([each.name for each in self.folder.glob("*") if each.name not in kept])

    async def forget(self, tenant: str) -> None:
        await self._delete([hash for hash, owner in self._named() if owner == tenant])

    def _named(self) -> dict[tuple[str, str | None], FileId]:
        """The files that this device may hold, by hash and tenant."""
        named: dict[tuple[str, str | None], FileId] = {}
        for each in (file for head in self._ledger.heads for file in head.manifest.files()):
            if not isinstance(each, SpecialistFile):
                named[each.file.hash, None] = each.file
            elif tenant := self._keys.tenant_tagged(each.tenant):
                named[each.file.hash, tenant] = each.file
        return named

    def _published(self) -> dict[tuple[str, str | None], FileId]:
        """Those of them that some device should run now."""
        entries = self._ledger.current.entries if self._ledger.current else ()
        files = (each.model or each.specialist for each in entries)
        hashes = {each.file.hash for each in files if each}
        return {key: id for key, id in self._named().items() if id.hash in hashes}

    def _affordable(self) -> set[str]:
        """The hashes of the files that the budget has room for, the published ones first."""
        hashes, room = set(), self._budget_mb * MB
        for id in (self._published() | self._named()).values():
            if id.size <= room:
                hashes.add(id.hash)
                room -= id.size
        return hashes

    def _carry_if_affordable(self, id: FileId, tenant: str | None) -> None:
        if id.hash in self._affordable() and (tenant is None or self.shares(tenant)):
            with suppress(trio.WouldBlock):
                self._carry.send_nowait((id, tenant))

    def _specialists(self, tenant: str, but: FileId) -> list[Path]:
        """The others on this disk, which may have a new one's encoder or adapter."""
        hashes = {hash for hash, owner in self._named() if owner} - {but.hash}
        paths = [self.folder / hash / DATA for hash in hashes]
        paths += self._home.tenant_folder(store.FOLDER, tenant).glob("*.gguf")
        by_inode = {}  # An installed specialist may be a link to the file that was fetched.
        for path in paths:
            with suppress(OSError):
                by_inode[path.stat().st_ino] = path
        return list(by_inode.values())

    async def _delete(self, hashes: Collection[str]) -> None:
        async with self._opening:
            for hash in hashes:
                if scope := self._carrying.get(hash):
                    scope.cancel()
                self._files.pop(hash, None)
                self._fetching.pop(hash, None)
                await trio.to_thread.run_sync(shutil.rmtree, self.folder / hash, True)

    async def _find(self, opened: Open, tenant: str | None, peer: str) -> ChunkedFile | None:
        id = self._named().get((opened.hash, tenant))
        if id is None or (tenant and not self.shares(tenant)):
            return None
        file = await self.open(id)
        if file.lacking and not self._fetching[id.hash].locked():
            if opened.stuck and self._carries:
                self._carry_if_affordable(id, tenant)
            elif not file.held:
                return None
        return file

    async def _fetch_for_others(
        self, id: FileId, tenant: str | None, scope: trio.CancelScope
    ) -> None:
        try:
            with scope:
                await self.fetch(id, tenant, CARRY_S)
                self.keep()  # another may have been given up on while this one filled the link
        except GnusError as error:
            log.info("cannot fetch a file for a neighbour", hash=id.hash[:12], cause=str(error))
        finally:
            del self._carrying[id.hash]


def _look_for(file: ChunkedFile) -> None:
    file.scan()
    if file.lacking:
        with suppress(GnusError, OSError):
            for entry in cache.entries():
                if entry.fact("sha256") == file.id.hash and file.lacking:
                    file.link_to(entry.path)
