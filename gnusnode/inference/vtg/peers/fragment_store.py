"""The rules of merging fragments. No I/O.

- A node with a model takes only that model's fragments. One without takes any, to pass them on.
- In each slot the higher version replaces the lower, so order, path and repeats do not matter.
- For each family a node holds a few origins, and in all a fixed number of bytes. What it keeps
  is decided by rank, not by arrival, so a swarm of any size costs it about the same.
"""

import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from gnusnode.inference.vtg.edges import COMMON
from gnusnode.inference.vtg.peers.accuracy import OriginAccuracy
from gnusnode.inference.vtg.peers.fragment import FIRST_SEQUENCE, Fragment, FragmentLabel, Slot
from gnusnode.inference.vtg.shard import footprint

MAX_ORIGINS = 16  # for one model and family, beside this node
MAX_FRAGMENTS = 2048
_NAME_BYTES = 96  # what a fragment's name in the shard may take


@dataclass
class FetchPreferences:
    """What decides which fragments this node takes, and which first (§24.7)."""

    model: bytes | None
    origin: bytes = b""  # this node's
    families: Collection[int] = ()  # those that it served lately
    traits: bytes = bytes(4)
    accuracy: OriginAccuracy = field(default_factory=OriginAccuracy)
    blocked: Callable[[bytes], bool] = lambda origin: False  # for causes beyond its fragments

    def refuses(self, origin: bytes) -> bool:
        return origin != self.origin and (origin in self.accuracy.suspended or self.blocked(origin))


class FragmentStore:
    """The fragments that a node holds for one tenant.

    Any thread may call it: its methods take `lock`, which is the graph's.
    """

    def __init__(
        self,
        preferences: FetchPreferences,
        budget_bytes: int,
        lock: "threading.RLock | None" = None,
    ) -> None:
        self.preferences = preferences
        self._lock = lock or threading.RLock()
        self.epoch = secrets.token_bytes(8)  # positions mean something only within one epoch
        self.position = 0  # how many fragments were ever added
        self.changes = 0  # rises whenever anything is added or dropped
        self.size = 0
        self.budget_bytes = budget_bytes
        self._held: dict[Slot, tuple[int, Fragment]] = {}  # in order of position

    def __iter__(self) -> Iterator[Fragment]:
        return (fragment for _, fragment in list(self._held.values()))

    def __len__(self) -> int:
        return len(self._held)

    def get(self, slot: Slot) -> Fragment | None:
        with self._lock:
            held = self._held.get(slot)
        return held and held[1]

    def list_since(self, position: int) -> tuple[int, dict[int, FragmentLabel]]:
        """The current position, and the labels added between the two, by position."""
        with self._lock:
            added = ((at, each.label) for at, each in self._held.values() if at > position)
            return self.position, {at: label for at, label in added if not self.withdraws(label)}

    def withdraws(self, label: FragmentLabel) -> bool:
        """Whether this node signed it in an earlier release, and holds it only to replace it."""
        return label.origin == self.preferences.origin and label.sequence < FIRST_SEQUENCE

    def wanted(self, labels: Iterable[FragmentLabel]) -> list[FragmentLabel]:
        """Those that are new and would be kept, the most useful first."""
        with self._lock:
            if not (new := self._newer(labels)):
                return []
            kept = [label for label in self._select(new) if label.slot in new]
            return sorted(kept, key=self._fetch_priority, reverse=True)

    def merge(self, fragments: Iterable[Fragment]) -> list[Fragment]:
        """Add fragments whose signatures were checked, and return those that were kept."""
        offered = {fragment.label: fragment for fragment in fragments}
        with self._lock:
            if not (new := self._newer(offered)):
                return []
            kept = self._select(new)
            self._keep_only({label.slot for label in kept} - new.keys())
            added = [offered[label] for label in kept if label.slot in new]
            for fragment in added:
                self.position += 1
                self._held[fragment.label.slot] = (self.position, fragment)
                self.size += room_for(fragment.label)
            self.changes += len(added)
            return added

    def prune(self) -> None:
        """Drop what the node would no longer take."""
        with self._lock:
            self._keep_only({label.slot for label in self._select({})})

    def close(self) -> None:
        """Drop everything, and keep nothing from a pull that is still under way."""
        self.budget_bytes = 0
        self.prune()

    def _keep_only(self, slots: set[Slot]) -> None:
        for slot in self._held.keys() - slots:
            self.size -= room_for(self._held.pop(slot)[1].label)
            self.changes += 1

    def _admits(self, label: FragmentLabel) -> bool:
        preferences = self.preferences
        return preferences.model in (None, label.model) and not preferences.refuses(label.origin)

    def _newer(self, labels: Iterable[FragmentLabel]) -> dict[Slot, FragmentLabel]:
        new: dict[Slot, FragmentLabel] = {}
        for label in labels:
            slot = label.slot
            held = self._held.get(slot)
            known = new.get(slot) or (held and held[1].label)
            newer = not known or (label != known and label.version > known.version)
            if newer and self._admits(label):
                new[slot] = label
        return new

    def _select(self, new: dict[Slot, FragmentLabel]) -> list[FragmentLabel]:
        """The best of what is held and what is new, within every limit."""
        held = {slot: each.label for slot, (_, each) in self._held.items()}
        families: dict[tuple[bytes, int], dict[bytes, list[FragmentLabel]]] = {}
        for label in filter(self._admits, (held | new).values()):
            families.setdefault(label[1:3], {}).setdefault(label.origin, []).append(label)
        own: list[FragmentLabel] = []
        ranked = []
        for (_, family), origins in families.items():
            served = family == COMMON or family in self.preferences.families
            own += origins.pop(self.preferences.origin, ())
            best = sorted(origins.values(), key=self._origin_rank, reverse=True)[:MAX_ORIGINS]
            # Where bytes are short, a few origins of each family beat all the origins of one.
            for rank, labels in enumerate(best):
                ranked += [(not served, rank + label.bucket // 4, label) for label in labels]
        # The node's own come first, up to half. Those of families long gone are the oldest.
        own.sort(key=lambda label: label.version, reverse=True)
        own = _fitting(own, self.budget_bytes // 2, MAX_FRAGMENTS // 2)
        others = [label for _, _, label in sorted(ranked)]
        return _fitting(own + others, self.budget_bytes, MAX_FRAGMENTS)

    def _origin_rank(self, labels: list[FragmentLabel]) -> tuple[bool, int, int, bytes]:
        """Proven origins, then those with most edges, then by a hash that all nodes share."""
        origin, _, family = labels[0][:3]
        extent = max([label.extent for label in labels]).bit_length() // 2
        tiebreak = (int.from_bytes(origin[:4]) ^ family) * 0x9E3779B1 % 2**32
        return origin in self.preferences.accuracy.proven, extent, tiebreak, origin

    def _fetch_priority(self, label: FragmentLabel) -> tuple[bool, int, int]:
        similarity = sum(map(int.__eq__, label.traits, self.preferences.traits))
        return label.family in self.preferences.families, similarity, -label.bucket


def _fitting(labels: list[FragmentLabel], room: int, most: int) -> list[FragmentLabel]:
    for count, label in enumerate(labels[:most]):
        if (room := room - room_for(label)) < 0:
            return labels[:count]
    return labels[:most]


def room_for(label: FragmentLabel) -> int:
    return footprint(label.size + _NAME_BYTES)
