"""The graph's dealings with peers: fragments held, hearsay made of them, and their origins' credit.

No I/O, and no locks: `Graph` holds its own around every call that changes anything.
"""

import json
from collections.abc import Iterable, Mapping

from gnusnode.tenants import Tenant
from gnusnode.vtg.local_edges import Observation
from gnusnode.vtg.peers.accuracy import AccuracyChange, OriginAccuracy
from gnusnode.vtg.peers.fragment import SLOT_BYTES, Fragment
from gnusnode.vtg.peers.fragment_store import FetchPreferences, FragmentStore
from gnusnode.vtg.peers.peer_edges import PeerEdges
from gnusnode.vtg.states import BoundLevel, short_hash

RECENT_FAMILIES = 64
_SILENCE = PeerEdges()


class PeerGraph:
    def __init__(self, tenants: Iterable[Tenant], model: bytes | None, budget_bytes: int) -> None:
        self._families: dict[int, None] = {}  # a set, oldest first
        self.interest = FetchPreferences(model, families=self._families)
        self._keys = {
            each.name: short_hash(each.salt) for each in tenants if each.scope != "private"
        }
        share = budget_bytes // max(len(self._keys), 1)
        self.holdings = {name: FragmentStore(self.interest, share) for name in self._keys}
        self.reviews = 0  # that made room
        self._peer_edges: dict[str, PeerEdges] = {}
        self._digested: dict[str, object] = {}

    @property
    def size(self) -> int:
        return sum(holdings.size for holdings in self.holdings.values())

    def peer_edges(self, tenant: str) -> PeerEdges:
        return self._peer_edges.get(tenant, _SILENCE)

    def heard(self, tenant: str) -> int:
        """Edges from peers. With no model there is no hearsay, so it counts the fragments'."""
        if self.interest.model is not None:
            return len(self.peer_edges(tenant))
        labels = [each.label for each in self.holdings.get(tenant, ())]
        return sum(label.length for label in labels if label.origin != self.interest.origin)

    def stale(self) -> dict[str, list[Fragment]]:
        """For each tenant whose hearsay is out of date, what to make it from. Asked only once."""
        due = {}
        for tenant, holdings in self.holdings.items():
            others = [each for each in holdings if each.label.origin != self.interest.origin]
            weight = self.interest.credit.weight
            basis = hash(tuple((each.label, weight(each.label.origin)) for each in others))
            if self.interest.model is not None and self._digested.get(tenant) != basis:
                self._digested[tenant], due[tenant] = basis, others
        return due

    def believe(self, tenant: str, peer_edges: PeerEdges) -> None:
        if tenant in self.holdings:
            self._peer_edges[tenant] = peer_edges

    def meet(self, family: int) -> None:
        self._families.pop(family, None)
        self._families[family] = None
        if len(self._families) > RECENT_FAMILIES:
            del self._families[next(iter(self._families))]

    def audit(
        self, tenant: str, views: list[BoundLevel], sightings: list[Observation], now: int
    ) -> list[tuple[bytes, AccuracyChange]]:
        """Hold each origin to its edges, and return the changes of standing."""
        credit, peer_edges = self.interest.credit, self.peer_edges(tenant)
        credit.release(now)
        if not peer_edges.origins:
            return []
        # An honest peer with another workload is often wrong about the broad states.
        narrow = [index for index, view in enumerate(views) if not view.broad]
        states = [[sighting.states[index] for index in narrow] for sighting in sightings]
        accounts = peer_edges.audit(states, [sighting.token for sighting in sightings])
        findings = [
            (origin, finding)
            for origin, account in accounts.items()
            if not credit.refuses(origin) and (finding := credit.record(origin, *account, now))
        ]
        if any(finding in ("suspected", "quarantined") for _, finding in findings):
            # Digesting takes a while, and the next request must not be misled meanwhile.
            self._peer_edges[tenant], self._digested[tenant] = peer_edges.muted(), None
            self.review()
        return findings

    def review(self) -> None:
        """Drop the fragments of origins that the node no longer wants."""
        before = self.size
        for holdings in self.holdings.values():
            holdings.review()
        self.reviews += self.size < before

    def close(self, tenant: str) -> None:
        """Drop a tenant's fragments, and neither take nor give any more."""
        if (holdings := self.holdings.pop(tenant, None)) is not None:
            holdings.clear()
        self._peer_edges.pop(tenant, None)

    def dump(self) -> dict[bytes, bytes]:
        credit = self.interest.credit
        standing = {
            "origin": self.interest.origin.hex(),
            "proven": [origin.hex() for origin in credit.proven],
            "quarantined": {origin.hex(): until for origin, until in credit.quarantined.items()},
        }
        return {b"credit": json.dumps(standing).encode()} | {
            self._keys[tenant] + each.data[:SLOT_BYTES]: each.data
            for tenant, holdings in self.holdings.items()
            for each in holdings
        }

    def restore(self, dumped: Mapping[bytes, bytes]) -> None:
        if b"credit" in dumped:
            standing = json.loads(dumped[b"credit"])
            self.interest.origin = bytes.fromhex(standing["origin"])
            self.interest.credit = OriginAccuracy(
                dict.fromkeys(map(bytes.fromhex, standing["proven"])),
                {bytes.fromhex(origin): at for origin, at in standing["quarantined"].items()},
            )
        for tenant, holdings in self.holdings.items():
            key = self._keys[tenant]
            holdings.merge(Fragment.unpack(dumped[name]) for name in dumped if name.startswith(key))
