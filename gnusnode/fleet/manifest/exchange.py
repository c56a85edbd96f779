"""Which manifests a node holds, and both ends of `/gnus/manifest/1`. The `Ledger` does no I/O.

1. A manifest *covers* those in its history, and all that are older than its history goes back.
2. A node holds the *heads*: the manifests that no other covers. Usually there is one. There are
   more when the operator made changes on both sides of a partition.
3. What is in force is the merge of the heads, until the next manifest covers them all.
4. Two nodes compare heads when they meet, and when the heads of either change. Never else.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Annotated

import structlog
import trio
from msgspec import UNSET, Meta, UnsetType

from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.base.limits import LruDict, RetryQueue
from gnusnode.base.wakeup import Wakeup
from gnusnode.fleet.manifest import changes
from gnusnode.fleet.manifest.document import (
    MAX_BYTES,
    WINDOW,
    Authority,
    Change,
    ChangeId,
    Manifest,
    SignedManifest,
)
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.gossip_validator import ENVELOPE_BYTES
from gnusnode.swarm.protocol.network import Member, Stream, StreamProtocol, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, Count, Envelope, decode, encode

log = structlog.get_logger()

MAX_HEADS = 4
ROUNDS = 2  # of one conversation: the first compares, and the second delivers
MANIFEST = StreamProtocol("manifest/1", MAX_HEADS * (MAX_BYTES + ENVELOPE_BYTES) + 256)
MAX_CALLS = 64  # at once


@dataclass(frozen=True)
class Update:
    """Every frame of `manifest/1`, in either direction."""

    number: Count  # of the sender's manifest in force; 0 if it has none
    heads: Annotated[tuple[ChangeId, ...], Meta(max_length=MAX_HEADS)]
    manifests: Annotated[tuple[Envelope, ...], Meta(max_length=MAX_HEADS)] = ()
    unsaved: bool | UnsetType = UNSET  # true while the sender's disk refuses the heads


class Ledger:
    """One node's heads, and the neighbours that are due a conversation."""

    def __init__(self, authority: Authority, clock: Callable[[], float]) -> None:
        self.authority = authority
        self.heads: tuple[SignedManifest, ...] = ()  # the highest rank first
        self.current: Manifest | None = None  # their merge
        self.due = RetryQueue(clock)
        self.saved = True
        self._theirs: LruDict[str, Update] = LruDict()

    @property
    def lost(self) -> list[Change]:
        heads = [each.manifest for each in self.heads]
        return changes.lost(heads, self.current.entries) if self.current else []

    def add(self, envelopes: Iterable[Envelope]) -> bool:
        """Whether the heads changed. Raises `BadPeer` for a forgery, and then nothing has.

        It also drops those of an operator's key that has been replaced since.
        """
        held, lapsed = {each.envelope for each in self.heads}, self.authority.operators.has_lapsed
        new = [self.authority.open(e) for e in envelopes if e not in held and not lapsed(e)]
        valid = [each for each in self.heads if not lapsed(each.envelope)]
        heads: list[SignedManifest] = []
        for each in sorted([*valid, *new], key=lambda each: each.rank, reverse=True):
            if not any(_covers(head.manifest, each.manifest) for head in heads):
                heads.append(each)
        before, self.heads = self.heads, tuple(heads[:MAX_HEADS])
        if self.heads == before:
            return False
        self.current = changes.merged([each.manifest for each in self.heads]) if heads else None
        return True

    def hear(self, peer: str, update: Update) -> bool:
        """Whether the heads changed."""
        self._theirs[peer] = replace(update, manifests=())
        return self.add(update.manifests)

    def update(self, answering: Update | None = None) -> Update:
        """A node that is behind sends no manifest, since the other's probably covers its own."""
        number = self.current.number if self.current else 0
        lacking: Iterable[SignedManifest] = ()
        if answering and answering.number <= number:
            lacking = (h for h in self.heads if h.manifest.change.id not in answering.heads)
        manifests = tuple(each.envelope for each in lacking)
        return Update(number, self._ids, manifests, UNSET if self.saved else True)

    def agrees_with(self, peer: str) -> bool:
        return peer in self._theirs and self._theirs[peer].heads == self._ids

    def is_saved_by(self, peer: str) -> bool:
        return self.agrees_with(peer) and not self._theirs[peer].unsaved

    def meet(self, peer: str) -> None:
        self._theirs.pop(peer, None)
        self.due.drop(peer)
        self.due.add(peer)

    def next_call(self) -> str | None:
        while peer := self.due.take():
            if not self.agrees_with(peer):
                return peer
        return None

    @property
    def _ids(self) -> tuple[str, ...]:
        return tuple(each.manifest.change.id for each in self.heads)


def _covers(later: Manifest, earlier: Manifest) -> bool:
    if earlier.number <= later.number - WINDOW:
        return True
    return any(each.id == earlier.change.id for each in later.history)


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
        self._calls = trio.CapacityLimiter(MAX_CALLS)
        try:
            self.ledger.add(_stored_heads(home))
        except (BadPeer, ValueError) as error:
            log.warning("stored manifest not used", cause=str(error))
        network.serve(MANIFEST, self._serve)
        network.on_join(self._on_join)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            task_status.started()
            while True:
                while peer := self.ledger.next_call():
                    nursery.start_soon(self._call_neighbour, peer)
                await self._wakeup.wait_until(self.ledger.due.next_at)

    def submit(self, envelope: Envelope) -> None:
        """Take a manifest from the operator. Raises `BadPeer`."""
        if self.ledger.add([envelope]):
            self._changed()

    def neighbours(self) -> list[str]:
        """Those that take manifests."""
        return [each.peer_id for each in self._network.members() if MANIFEST.name in each.protocols]

    def save(self) -> None:
        if not self.ledger.saved:
            heads = [encode(each.envelope).hex() for each in self.ledger.heads]
            self.ledger.saved = self._record.write({"heads": heads})

    def _changed(self) -> None:
        self.ledger.saved = False
        self.save()
        if current := self.ledger.current:
            log.info("manifest received", number=current.number, change=current.change.summary)
        for each in self.ledger.lost:
            log.warning("a conflicting change lost", number=each.number, change=each.summary)
        for peer in self.neighbours():
            self.ledger.due.add(peer)
        self._wakeup.set()
        self._on_change()

    def _on_join(self, member: Member) -> None:
        if self.ledger.add([]):  # the handshake has brought a new key of the operator's
            self._changed()
        if MANIFEST.name in member.protocols:
            self.ledger.meet(member.peer_id)
            self._wakeup.set()

    async def _call_neighbour(self, peer: str) -> None:
        if peer in self._network.roster.neighbours and not await self._call(peer):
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
    except (BadPeer, ValueError):
        return []


def _stored_heads(home: Home) -> list[Envelope]:
    stored = map(bytes.fromhex, (_record(home).read() or {}).get("heads", ()))
    return [decode(each, Envelope, MANIFEST.max_bytes) for each in stored]


def _record(home: Home) -> VersionedJsonFile[dict[str, list[str]]]:
    return VersionedJsonFile(home.path / "manifest.json", dict[str, list[str]])
