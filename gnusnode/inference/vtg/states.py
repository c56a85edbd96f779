"""States: keyed hashes of what came just before a token.

Each position has states for use at home, which cover the prompt too, and states for sharing, which
cover nothing that came from the request. Shards store both and peers must hash alike, so any change
here needs a new version of the shard's format and of the sync protocol.
"""

import hashlib
import struct
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

from gnusnode.inference.vtg.edges import COPIED, STATE_BYTES
from gnusnode.inference.vtg.types import Anchor, EdgeKind, GraphScope

MAX_ANCHORS = 2
BROAD_DEPTH = 4  # with fewer tokens and no anchor, a state says little about one workload
# The anchors that the schema and the tools spell out. The others' labels may quote the request.
_PUBLIC_KINDS = (EdgeKind.SCHEMA_SEGMENT, EdgeKind.TOOL_CALL_FRAGMENT, EdgeKind.WORKFLOW_TRANSITION)
_SHARED_REACH = 48  # tokens that a shared state looks back over, before runs are joined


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


class _Hashers:
    """A hasher for each level, bound to one request."""

    def __init__(
        self, salt: bytes, model: bytes, topic: GraphScope, family: str, anchors: list[Anchor]
    ) -> None:
        if topic.specialist:  # It writes other tokens, so it shares no state with the bare model.
            model = short_hash(model + topic.specialist.encode())
        labels = {
            "anchor": sorted(anchors, key=_precedence)[:MAX_ANCHORS],
            "family": [Anchor(EdgeKind.TOKEN_BLOCK, family)],
            "tenant": [Anchor(EdgeKind.TOKEN_BLOCK, "")],
        }
        self.levels: list[BoundLevel] = []
        self._hashers = []
        for index, (scope, depth, prior) in enumerate(LEVELS):
            for anchor in labels[scope]:
                self.levels.append(BoundLevel(index, anchor.kind, depth, prior))
                hasher = _hasher(salt, model, anchor.kind, depth, anchor.label)
                self._hashers.append((hasher.copy, -4 * depth, scope == "anchor"))

    def _after(self, recent: Sequence[int], answered: int) -> Iterator[bytes]:
        """One state for each of `levels`. A lookup that stops early hashes no further."""
        packed = _PACKERS[len(recent)](*recent)
        answer = packed[max(len(packed) - 4 * answered, 0) :]
        for copy, reach, anchored in self._hashers:
            hasher = copy()
            hasher.update((answer if anchored else packed)[reach:])
            yield hasher.digest()


class HomeStates(_Hashers):
    """The states under which a node learns an answer, which begins at `start`, for itself."""

    def __init__(self, salt: bytes, model: bytes, topic: GraphScope, start: int) -> None:
        super().__init__(salt, model, topic, topic.family, list(topic.anchors))
        self._start = start

    def before(self, tokens: Sequence[int], position: int) -> Iterator[bytes]:
        return self._after(tokens[max(position - _LONGEST, 0) : position], position - self._start)


class SharedStates(_Hashers):
    """The states that peers exchange: the answer alone, with each copied run as one placeholder."""

    def __init__(self, salt: bytes, model: bytes, topic: GraphScope, start: int) -> None:
        anchors = [
            anchor if anchor.kind in _PUBLIC_KINDS else Anchor(anchor.kind, "")
            for anchor in topic.anchors
        ]
        super().__init__(salt, model, topic, topic.shared_family, anchors)
        # Without a schema or tools, nothing but the answer's first tokens tells jobs apart.
        self.tells_job = any(anchor.label for anchor in anchors)
        self._start = start
        self._looks_copied = cache(topic.text.looks_copied) if topic.text else lambda token: False

    def before(
        self, tokens: Sequence[int], position: int, copied: Collection[int] = ()
    ) -> Iterator[bytes]:
        """Whoever stores these states must give the positions of all that was `copied`."""
        backwards: list[int] = []
        for at in reversed(range(max(position - _SHARED_REACH, self._start), position)):
            if not (at in copied or self._looks_copied(tokens[at])):
                backwards.append(tokens[at])
            elif not backwards or backwards[-1] != COPIED:
                backwards.append(COPIED)
            if len(backwards) == _LONGEST:
                break
        return self._after(backwards[::-1], len(backwards))


def _precedence(anchor: Anchor) -> bool:
    """In a retry, the verifier's error is the anchor that matters most."""
    return anchor.kind != EdgeKind.VERIFIER_CORRECTION
