"""The checks that gossip passes before it is used or forwarded. No I/O, and no wall clock.

Rejected, by raising BadPeer: what any node can tell is wrong, so the forwarder could have too.
Ignored, by returning None: a replay or an excess, which an honest forwarder may well pass on.
"""

import bisect
from typing import Generic, TypeVar

from gnusnode.base.limits import LruDict, RateLimiter
from gnusnode.swarm.protocol.network import GossipTopic
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, decode, verify

T = TypeVar("T")

ENVELOPE_BYTES = 160  # around its body
WINDOW = 32  # a message may be overtaken by fewer than this many of its signer's on the topic


class GossipValidator(Generic[T]):
    """The signature, replay and rate checks of one topic."""

    def __init__(self, topic: GossipTopic[T], domain: str) -> None:
        self._topic = topic
        self._domain = domain
        self._rate = RateLimiter(topic.per_minute)
        self._sequences: LruDict[str, list[int]] = LruDict()

    def unwrap(self, data: bytes, author: str) -> Envelope:
        envelope = decode(data, Envelope, self._topic.max_bytes + ENVELOPE_BYTES)
        if envelope.signer != author:
            raise BadPeer("an envelope published under another's name")
        return envelope

    def admit(self, envelope: Envelope, now: float) -> T | None:
        message = verify(envelope, self._domain, self._topic.kind, self._topic.max_bytes)
        seen = self._sequences.get(envelope.signer, [])
        if envelope.sequence in seen or (len(seen) == WINDOW and envelope.sequence < seen[0]):
            return None
        if not self._rate.allows(envelope.signer, now):
            return None
        bisect.insort(seen, envelope.sequence)
        self._sequences[envelope.signer] = seen[-WINDOW:]
        return message

    def rewind(self, signer: str, sequence: int) -> None:
        """Forgets numbers from `sequence` up, after a handshake: the signer may have lost count."""
        if signer in self._sequences:
            self._sequences[signer] = [each for each in self._sequences[signer] if each < sequence]
