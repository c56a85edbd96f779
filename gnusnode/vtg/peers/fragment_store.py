"""The fragments that a node holds for one tenant, and the rules of merging. No I/O.

- A node with a model takes only that model's fragments. One without takes any, to pass them on.
- In each slot the higher version replaces the lower, so order, path and repeats do not matter.
- For each family a node holds a few origins, and in all a fixed number of bytes. What it keeps
  is decided by rank, not by arrival, so a swarm of any size costs it about the same.
"""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from gnusnode.vtg.edges import COMMON
from gnusnode.vtg.peers.accuracy import OriginAccuracy
from gnusnode.vtg.peers.fragment import Fragment, FragmentLabel, Slot
from gnusnode.vtg.shard import footprint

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
    credit: OriginAccuracy = field(default_factory=OriginAccuracy)
    blocked: Callable[[bytes], bool] = lambda origin: False  # for causes beyond its fragments

    def refuses(self, origin: bytes) -> bool:
        return origin != self.origin and (self.credit.refuses(origin) or self.blocked(origin))


class FragmentStore:
    def __init__(self, interest: FetchPreferences, budget_bytes: int) -> None:
        self.interest = interest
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
        held = self._held.get(slot)
        return held and held[1]

    def since(self, position: int) -> list[tuple[int, FragmentLabel]]:
        return [(at, each.label) for at, each in list(self._held.values()) if at > position]

    def wanted(self, labels: Iterable[FragmentLabel]) -> list[FragmentLabel]:
        """Those that are news and would be kept, the most useful first."""
        news = self._news(labels)
        if not news:
            return []
        kept = [label for label in self._select(news) if label.slot in news]
        return sorted(kept, key=self._urgency, reverse=True)

    def merge(self, fragments: Iterable[Fragment]) -> list[Fragment]:
        """Take in fragments whose signatures are right, and return those that were kept."""
        offered = {fragment.label: fragment for fragment in fragments}
        news = self._news(offered)
        if not news:
            return []
        kept = self._select(news)
        self._keep_only({label.slot for label in kept} - news.keys())
        added = [offered[label] for label in kept if label.slot in news]
        for fragment in added:
            self.position += 1
            self._held[fragment.label.slot] = (self.position, fragment)
            self.size += room_for(fragment.label)
        self.changes += len(added)
        return added

    def review(self) -> None:
        """Drop what the node would no longer take."""
        self._keep_only({label.slot for label in self._select({})})

    def clear(self) -> None:
        self._keep_only(set())

    def _keep_only(self, slots: set[Slot]) -> None:
        for slot in self._held.keys() - slots:
            self.size -= room_for(self._held.pop(slot)[1].label)
            self.changes += 1

    def _admits(self, label: FragmentLabel) -> bool:
        interest = self.interest
        return interest.model in (None, label.model) and not interest.refuses(label.origin)

    def _news(self, labels: Iterable[FragmentLabel]) -> dict[Slot, FragmentLabel]:
        news: dict[Slot, FragmentLabel] = {}
        for label in labels:
            slot = label.slot
            held = self._held.get(slot)
            known = news.get(slot) or (held and held[1].label)
            newer = not known or (label != known and label.version > known.version)
            if newer and self._admits(label):
                news[slot] = label
        return news

    def _select(self, news: dict[Slot, FragmentLabel]) -> list[FragmentLabel]:
        """The best of what is held and what is new, within every limit."""
        held = {slot: each.label for slot, (_, each) in self._held.items()}
        families: dict[tuple[bytes, int], dict[bytes, list[FragmentLabel]]] = {}
        for label in filter(self._admits, (held | news).values()):
            families.setdefault(label[1:3], {}).setdefault(label.origin, []).append(label)
        own: list[FragmentLabel] = []
        ranked = []
        for (_, family), origins in families.items():
            familiar = family == COMMON or family in self.interest.families
            own += origins.pop(self.interest.origin, ())
            best = sorted(origins.values(), key=self._merit, reverse=True)[:MAX_ORIGINS]
            # Where bytes are short, a few origins of each family beat all the origins of one.
            for place, labels in enumerate(best):
                ranked += [(not familiar, place + label.bucket // 4, label) for label in labels]
        # The node's own come first, up to half. Those of families long gone are the oldest.
        own.sort(key=lambda label: label.version, reverse=True)
        own = _fitting(own, self.budget_bytes // 2, MAX_FRAGMENTS // 2)
        others = [label for _, _, label in sorted(ranked)]
        return _fitting(own + others, self.budget_bytes, MAX_FRAGMENTS)

    def _merit(self, labels: list[FragmentLabel]) -> tuple[bool, int, int, bytes]:
        """Proven origins, then those that know most, then by a lottery that all nodes share."""
        origin, _, family = labels[0][:3]
        extent = max([label.extent for label in labels]).bit_length() // 2
        lot = (int.from_bytes(origin[:4]) ^ family) * 0x9E3779B1 % 2**32
        return origin in self.interest.credit.proven, extent, lot, origin

    def _urgency(self, label: FragmentLabel) -> tuple[bool, int, int]:
        likeness = sum(map(int.__eq__, label.traits, self.interest.traits))
        return label.family in self.interest.families, likeness, -label.bucket


def _fitting(labels: list[FragmentLabel], room: int, most: int) -> list[FragmentLabel]:
    for count, label in enumerate(labels[:most]):
        if (room := room - room_for(label)) < 0:
            return labels[:count]
    return labels[:most]


def room_for(label: FragmentLabel) -> int:
    return footprint(label.size + _NAME_BYTES)
