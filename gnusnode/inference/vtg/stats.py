"""What the graph holds, counted. It takes no lock and scans no edges."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gnusnode.inference.vtg.local_edges import LocalEdges
from gnusnode.inference.vtg.peers.peer_graph import PeerGraph
from gnusnode.inference.vtg.persistence import ShardStore
from gnusnode.inference.vtg.types import EdgeKind


@dataclass(frozen=True)
class KindStats:
    """The counts for one kind of edge."""

    edges: int
    proposed: int  # best guesses since the node started
    confirmed: int  # tokens since then that one of this node's edges had predicted


@dataclass(frozen=True)
class GraphStats:
    """The `vtg` section of the status."""

    edges: int  # in use: local edges and peer edges
    bytes: int  # of the file
    budget_bytes: int
    heard_edges: int  # from peers
    dormant_edges: int  # of other models and keys
    fragments: int
    quarantined: int  # suspended origins
    answers: int
    written_bytes: int  # since the node started
    by_tenant: Mapping[str, int]
    by_kind: Mapping[str, KindStats]
    fault: str | None


def collect_stats(
    local: LocalEdges,
    peer_graph: PeerGraph,
    shard: ShardStore,
    tenants: Collection[tuple[str, bytes]],
    proposed: Mapping[int, int],
) -> GraphStats:
    """`tenants` gives each name with its key, as a `TableKey` has them."""
    by_kind, confirmed, by_tenant, dormant = Counter[int](), Counter[int](), Counter[str](), 0
    for key, table in list(local.tables.items()):
        if key.shared:  # the same answers again, as peers may see them
            continue
        if key[:2] in tenants and peer_graph.preferences.model in (None, key.model):
            by_kind.update(dict(enumerate(table.by_kind)))
            confirmed.update(dict(enumerate(table.confirmed)))
            by_tenant[key.tenant] += len(table)
        else:
            dormant += len(table)
    verified = by_tenant.total()
    for tenant, _ in tenants:
        by_kind.update(dict(enumerate(peer_graph.peer_edges(tenant).by_kind)))
        by_tenant[tenant] += peer_graph.edge_count(tenant)
    return GraphStats(
        edges=by_tenant.total(),
        bytes=shard.size,
        budget_bytes=shard.budget_bytes,
        heard_edges=by_tenant.total() - verified,
        dormant_edges=dormant,
        fragments=sum(map(len, list(peer_graph.stores.values()))),
        quarantined=len(peer_graph.preferences.accuracy.suspended),
        answers=local.now,
        written_bytes=shard.written,
        by_tenant=dict(by_tenant),
        by_kind={
            kind.name.lower(): KindStats(by_kind[kind], proposed[kind], confirmed[kind])
            for kind in EdgeKind
        },
        fault=shard.fault,
    )
