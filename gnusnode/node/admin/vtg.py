"""The operator's commands on the graph: its figures, its copies, and what peers give it."""

from collections import Counter
from dataclasses import asdict
from io import BytesIO

import trio

from gnusnode.base.constants import Json
from gnusnode.base.tenants import Tenant
from gnusnode.inference.api.backend import Control, Download
from gnusnode.inference.vtg.edges import Edges
from gnusnode.inference.vtg.export import MAX_ARCHIVE_BYTES, open_archive, pack_archive
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.peers.fragment import Fragment
from gnusnode.node.admin.arguments import ForTenant, TenantsFile, typed
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.sync.messages import is_authentic


def graph_controls(graph: Graph) -> Control:
    one_at_a_time = trio.CapacityLimiter(1)  # Each copies the whole graph.

    async def stats() -> Json:
        return asdict(await trio.to_thread.run_sync(graph.stats)) | {"forgotten": graph.forgotten}

    async def export(arguments: ForTenant) -> Download:
        tenant = arguments.among(graph.tenants)
        return await trio.to_thread.run_sync(_export, graph, tenant, limiter=one_at_a_time)

    async def import_(arguments: TenantsFile) -> Json:
        tenant = arguments.among(graph.tenants)
        data = await arguments.upload.whole(MAX_ARCHIVE_BYTES, "an import may have")
        return await trio.to_thread.run_sync(_import, graph, tenant, data, limiter=one_at_a_time)

    async def refill(arguments: ForTenant) -> Json:
        if arguments.tenant not in graph.forgotten:  # One that is may have left the settings.
            arguments.among(graph.tenants)
        await trio.to_thread.run_sync(graph.allow_refill, arguments.tenant)
        return {}

    async def drop_fragments(arguments: ForTenant) -> Json:
        tenant = arguments.among(graph.tenants)
        dropped = await trio.to_thread.run_sync(graph.drop_fragments, tenant.name)
        return {"fragments": dropped, "fault": graph.stats().fault}

    return typed(
        {
            "vtg/stats": stats,
            "vtg/export": export,
            "vtg/import": import_,
            "vtg/refill": refill,
            "vtg/drop-fragments": drop_fragments,
        }
    )


def _export(graph: Graph, tenant: Tenant) -> Download:
    by_model, fragments = graph.export(tenant.name)
    reply = {"edges": _edges_by_model(by_model, fragments).total(), "scope": tenant.scope}
    return Download(BytesIO(pack_archive(tenant, by_model, fragments)), reply)


def _import(graph: Graph, tenant: Tenant, data: bytes) -> Json:
    by_model, fragments = open_archive(data, tenant)
    authentic = []
    if graph.shares(tenant.name):  # a private tenant has no tag
        tag = Keys(graph.tenants).tag(tenant.name)
        authentic = [each for each in fragments if is_authentic(each, tag)]
    graph.import_(tenant.name, by_model, authentic)
    graph.flush()
    counts = _edges_by_model(by_model, fragments)
    return {
        "edges": counts.total(),
        "other_models": counts.total() - counts[graph.model] if graph.model else 0,
        "fault": graph.stats().fault,
    }


def _edges_by_model(by_model: dict[bytes, Edges], fragments: list[Fragment]) -> Counter[bytes]:
    counts = Counter({model: len(edges) for model, edges in by_model.items()})
    for each in fragments:
        counts[each.label.model] += each.label.length
    return counts
