"""Keeps the ledger on disk, and runs both ends of `/gnus/manifest/1`."""

import math
from collections.abc import Callable

import structlog
import trio

from gnusnode.fleet.manifest.document import MAX_BYTES, Authority, Manifest
from gnusnode.fleet.manifest.ledger import MANIFEST, ROUNDS, Ledger, Update
from gnusnode.home import Home, VersionedJsonFile
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.network import Member, Stream, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, decode, encode
from gnusnode.wakeup import Wakeup

log = structlog.get_logger()

MAX_CALLS = 16  # at once
SAVE_AGAIN_S = 60.0  # if the disk refused


class ManifestExchange:
    """This node's copy of the manifest, kept equal to its neighbours'."""

    def __init__(
        self, home: Home, network: PeerNetwork, authority: Authority, on_change: Callable[[], None]
    ) -> None:
        self.ledger = Ledger(authority, trio.current_time)
        self._on_change = on_change
        self._network = network
        self._record = _record(home)
        self._wakeup = Wakeup()
        self._save_at = math.inf
        self._calls = trio.CapacityLimiter(MAX_CALLS)
        try:
            self.ledger.add(_stored_heads(home))
        except (BadPeer, TypeError, ValueError) as error:
            log.warning("stored manifest not used", cause=str(error))
        network.serve(MANIFEST, self._serve)
        network.on_join(self._on_join)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            task_status.started()
            while True:
                while peer := self.ledger.next_call():
                    nursery.start_soon(self._call_neighbour, peer)
                await self._wakeup.wait_until(min(self.ledger.due.next_at, self._save_at))
                if self._save_at <= trio.current_time():
                    self._save()

    def submit(self, envelope: Envelope) -> None:
        """Take a manifest from the operator. Raises `BadPeer`."""
        if self.ledger.add([envelope]):
            self._changed()

    def neighbours(self) -> list[str]:
        """Those that take manifests."""
        return [each.peer_id for each in self._network.members() if MANIFEST.name in each.protocols]

    def _save(self) -> None:
        heads = [encode(each.envelope).hex() for each in self.ledger.heads]
        saved = self._record.write({"heads": heads})
        self._save_at = math.inf if saved else trio.current_time() + SAVE_AGAIN_S

    def _changed(self) -> None:
        self._save()
        current, *lost = (each.manifest.change for each in self.ledger.heads)
        log.info("manifest received", number=current.number, change=current.summary)
        for each in lost:
            log.warning("a conflicting manifest lost", number=each.number, change=each.summary)
        for peer in self.neighbours():
            self.ledger.due.add(peer)
        self._wakeup.set()
        self._on_change()

    def _on_join(self, member: Member) -> None:
        if MANIFEST.name in member.protocols:
            self.ledger.meet(member.peer_id)
            self._wakeup.set()

    async def _call_neighbour(self, peer: str) -> None:
        if peer in self.neighbours() and not await self._call(peer):
            self.ledger.due.failed(peer)
            self._wakeup.set()
        else:
            self.ledger.due.succeeded(peer)

    async def _call(self, peer: str) -> bool:
        try:
            async with self._calls, self._network.open(peer, MANIFEST) as stream:
                theirs = None
                for _ in range(ROUNDS):
                    await stream.send(self.ledger.update(theirs))
                    theirs = await self._receive(stream)
                    if self.ledger.agrees_with(peer):
                        break
        except (Unreachable, BadPeer):
            return False
        return True

    async def _serve(self, stream: Stream) -> None:
        for _ in range(ROUNDS):
            await stream.send(self.ledger.update(await self._receive(stream)))

    async def _receive(self, stream: Stream) -> Update:
        update = await stream.receive(Update)
        if self.ledger.hear(stream.member.peer_id, update):
            self._changed()
        return update


def stored_manifests(home: Home) -> list[Manifest]:
    """Without checking who signed them, which takes the swarm's key."""
    try:
        return [decode(each.body, Manifest, MAX_BYTES) for each in _stored_heads(home)]
    except (BadPeer, TypeError, ValueError):
        return []


def _stored_heads(home: Home) -> list[Envelope]:
    stored = map(bytes.fromhex, (_record(home).read() or {}).get("heads", ()))
    return [decode(each, Envelope, MANIFEST.max_bytes) for each in stored]


def _record(home: Home) -> VersionedJsonFile:
    return VersionedJsonFile(home.path / "manifest.json", 1)
