"""Which manifests a node holds, and what it tells its neighbours. No I/O.

1. A manifest *covers* those in its history, and all that are older than its history goes back.
2. A node holds the *heads*: the manifests that no other covers. Usually there is one. There are
   more when the operator made changes on both sides of a partition.
3. The head of the highest rank is in force. The others have *lost*. They travel too, so that any
   member can tell the operator, until the next manifest covers them.
4. Two nodes compare heads when they meet, and when the heads of either change. Never else.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from gnusnode.fleet.manifest.document import (
    MAX_BYTES,
    WINDOW,
    Authority,
    ChangeId,
    Manifest,
    SignedManifest,
)
from gnusnode.limits import LruDict, RetryQueue
from gnusnode.swarm.protocol.gossip_validator import ENVELOPE_BYTES
from gnusnode.swarm.protocol.network import StreamProtocol
from gnusnode.swarm.protocol.wire import Count, Envelope

MAX_HEADS = 4
ROUNDS = 2  # of one conversation: the first compares, and the second delivers
MANIFEST = StreamProtocol("manifest/1", MAX_HEADS * (MAX_BYTES + ENVELOPE_BYTES) + 256)


@dataclass(frozen=True)
class Update:
    """Every frame of `manifest/1`, in either direction."""

    number: Count  # of the sender's manifest in force; 0 if it has none
    heads: Annotated[tuple[ChangeId, ...], Meta(max_length=MAX_HEADS)]
    manifests: Annotated[tuple[Envelope, ...], Meta(max_length=MAX_HEADS)] = ()


class Ledger:
    """One node's heads, and the neighbours that are due a conversation."""

    def __init__(self, authority: Authority, clock: Callable[[], float]) -> None:
        self.authority = authority
        self.heads: tuple[SignedManifest, ...] = ()  # the highest rank first
        self.due = RetryQueue(clock)
        self._theirs: LruDict[str, tuple[str, ...]] = LruDict()

    @property
    def current(self) -> Manifest | None:
        return self.heads[0].manifest if self.heads else None

    def add(self, envelopes: Iterable[Envelope]) -> bool:
        """Whether the heads changed. Raises `BadPeer` for a forgery, and then nothing has."""
        held = {each.envelope for each in self.heads}
        new = [self.authority.open(each) for each in envelopes if each not in held]
        heads: list[SignedManifest] = []
        for each in sorted([*self.heads, *new], key=lambda each: each.rank, reverse=True):
            if not any(_covers(head.manifest, each.manifest) for head in heads):
                heads.append(each)
        before, self.heads = self.heads, tuple(heads[:MAX_HEADS])
        return self.heads != before

    def hear(self, peer: str, update: Update) -> bool:
        """Whether the heads changed."""
        self._theirs[peer] = update.heads
        return self.add(update.manifests)

    def update(self, answering: Update | None = None) -> Update:
        """A node that is behind sends no manifest, since the other's probably covers its own."""
        number = self.current.number if self.current else 0
        lacking: Iterable[SignedManifest] = ()
        if answering and answering.number <= number:
            lacking = (h for h in self.heads if h.manifest.change.id not in answering.heads)
        return Update(number, self._ids, tuple(each.envelope for each in lacking))

    def agrees_with(self, peer: str) -> bool:
        return self._theirs.get(peer) == self._ids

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
