"""What the graph holds, counted. It takes no lock and scans no edges."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gnusnode.vtg.local_edges import LocalEdges
from gnusnode.vtg.peers.peer_graph import PeerGraph
from gnusnode.vtg.persistence import ShardStore
from gnusnode.vtg.types import EdgeKind


@dataclass(frozen=True)
class KindStats:
    edges: int
    proposed: int  # best guesses since the node started
    confirmed: int  # tokens since then that one of this node's edges had foreseen


@dataclass(frozen=True)
class GraphStats:
    edges: int  # in use: this node's own, and its peers'
    bytes: int  # of the file
    budget_bytes: int
    heard_edges: int
    dormant_edges: int  # of other models and keys
    fragments: int
    quarantined: int  # origins
    answers: int
    written_bytes: int  # since the node started
    by_tenant: Mapping[str, int]
    by_kind: Mapping[str, KindStats]
    fault: str | None


def collect_stats(
    own: LocalEdges,
    peer_graph: PeerGraph,
    keeper: ShardStore,
    tenants: Collection[tuple[str, bytes]],
    proposed: Mapping[int, int],
) -> GraphStats:
    """`tenants` gives each name with its key, as a `Space` has them."""
    by_kind, confirmed, by_tenant, dormant = Counter[int](), Counter[int](), Counter[str](), 0
    for space, table in list(own.tables.items()):
        if space[:2] in tenants and peer_graph.interest.model in (None, space.model):
            by_kind.update(dict(enumerate(table.by_kind)))
            confirmed.update(dict(enumerate(table.confirmed)))
            by_tenant[space.tenant] += len(table)
        else:
            dormant += len(table)
    verified = by_tenant.total()
    for tenant, _ in tenants:
        by_kind.update(dict(enumerate(peer_graph.peer_edges(tenant).by_kind)))
        by_tenant[tenant] += peer_graph.heard(tenant)
    return GraphStats(
        edges=by_tenant.total(),
        bytes=keeper.size,
        budget_bytes=keeper.budget_bytes,
        heard_edges=by_tenant.total() - verified,
        dormant_edges=dormant,
        fragments=sum(map(len, list(peer_graph.holdings.values()))),
        quarantined=len(peer_graph.interest.credit.quarantined),
        answers=own.now,
        written_bytes=keeper.written,
        by_tenant=dict(by_tenant),
        by_kind={
            kind.name.lower(): KindStats(by_kind[kind], proposed[kind], confirmed[kind])
            for kind in EdgeKind
        },
        fault=keeper.fault,
    )
