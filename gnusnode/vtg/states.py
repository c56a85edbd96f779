"""States: keyed hashes of what came just before a token. Peers must hash alike, so any change
here needs a new version of the shard's format and of the sync protocol.
"""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from gnusnode.vtg.edges import STATE_BYTES
from gnusnode.vtg.types import Anchor, EdgeKind, GraphScope

MAX_ANCHORS = 2


class Level(NamedTuple):
    """A scope and a context length. An anchored context stops at the start of the answer."""

    scope: Literal["anchor", "family", "tenant"]
    depth: int  # tokens
    prior: float  # a state with n visits takes n / (n + prior) of the probability that is left


# Most specific first. The priors were fitted to held-out answers of the default model.
LEVELS = (
    Level("anchor", 12, 3.0),
    Level("family", 16, 1.4),
    Level("anchor", 5, 8.0),
    Level("family", 6, 5.0),
    Level("tenant", 4, 6.0),
    Level("family", 3, 3.0),
    Level("tenant", 2, 3.0),
    Level("tenant", 1, 4.0),
)
_LONGEST = max(level.depth for level in LEVELS)
_PACKERS = [struct.Struct(f"<{count}I").pack for count in range(_LONGEST + 1)]


class BoundLevel(NamedTuple):
    """A level, bound to one request's family or to one of its anchors."""

    level: int  # its index in LEVELS
    kind: EdgeKind
    depth: int
    prior: float
    anchored: bool
    broad: bool  # so short and general that it says little about one workload


def short_hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def family_tag(family: str) -> int:
    """A family's name in edges and fragments. It is odd, so never `COMMON`."""
    return int.from_bytes(short_hash(family.encode())[:4], "little") | 1


def _hasher(salt: bytes, model: bytes, kind: EdgeKind, depth: int, label: str) -> hashlib.blake2b:
    prefix = model + bytes([kind, depth]) + short_hash(label.encode())
    return hashlib.blake2b(prefix, key=salt, person=b"gnus.state.1", digest_size=STATE_BYTES)


def anchor_state(salt: bytes, model: bytes, anchor: Anchor) -> bytes:
    """The state of an anchor alone, with no tokens."""
    return _hasher(salt, model, anchor.kind, 0, anchor.label).digest()


class StateHasher:
    """Hashes the positions of one answer, which begins at `start`."""

    def __init__(self, salt: bytes, model: bytes, topic: GraphScope, start: int) -> None:
        if topic.specialist:  # It writes other tokens, so it shares no state with the bare model.
            model = short_hash(model + topic.specialist.encode())
        labels = {
            "anchor": sorted(topic.anchors, key=_precedence)[:MAX_ANCHORS],
            "family": [Anchor(EdgeKind.TOKEN_BLOCK, topic.family)],
            "tenant": [Anchor(EdgeKind.TOKEN_BLOCK, "")],
        }
        self.levels: list[BoundLevel] = []
        self._hashers = []
        self._start = start
        for index, (scope, depth, prior) in enumerate(LEVELS):
            for anchor in labels[scope]:
                anchored, broad = scope == "anchor", scope == "tenant" and depth < 4
                self.levels.append(BoundLevel(index, anchor.kind, depth, prior, anchored, broad))
                hasher = _hasher(salt, model, anchor.kind, depth, anchor.label)
                self._hashers.append((hasher.copy, -4 * depth, anchored))

    def before(self, tokens: Sequence[int], position: int) -> Iterator[bytes]:
        """One state for each of `levels`. A lookup that stops early hashes no further."""
        recent = tokens[max(position - _LONGEST, 0) : position]
        packed = _PACKERS[len(recent)](*recent)
        answer = packed[max(len(packed) - 4 * (position - self._start), 0) :]
        for copy, reach, anchored in self._hashers:
            hasher = copy()
            hasher.update((answer if anchored else packed)[reach:])
            yield hasher.digest()


def _precedence(anchor: Anchor) -> bool:
    """In a retry, the verifier's error is the anchor that matters most."""
    return anchor.kind != EdgeKind.VERIFIER_CORRECTION
