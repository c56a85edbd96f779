"""What `gnusnode vtg` does. The daemon serves these, and without one the command calls them.

Files travel inside the messages, since a daemon in a sandbox cannot reach the operator's folders.
"""

import base64
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial

import trio

from gnusnode.constants import Json
from gnusnode.errors import BadRequest
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.sync.signing import is_authentic
from gnusnode.tenants import Tenant
from gnusnode.vtg.export import MAX_ARCHIVE_BYTES, export_graph, import_edges, open_archive
from gnusnode.vtg.graph import Graph


class GraphCommands:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._upload = bytearray()

    def by_name(self) -> dict[str, Callable[[Json], Json]]:
        return {
            "vtg/stats": self.stats,
            "vtg/export": self.export,
            "vtg/import": self.take_piece,
            "vtg/forget": self.forget,
        }

    def stats(self, _: Json) -> Json:
        return asdict(self._graph.stats()) | {"forgotten": self._graph.forgotten}

    def export(self, arguments: Json) -> Json:
        tenant = self._tenant(arguments)
        data, edges = export_graph(self._graph, tenant)
        return {"data": base64.b64encode(data).decode(), "edges": edges, "scope": tenant.scope}

    def take_piece(self, arguments: Json) -> Json:
        """Pieces come in order, each with its `offset` and the file's `size`."""
        tenant, offset, size = (
            self._tenant(arguments),
            arguments.get("offset"),
            arguments.get("size"),
        )
        if offset == 0:
            self._upload.clear()
        if offset != len(self._upload) or not isinstance(size, int) or size > MAX_ARCHIVE_BYTES:
            raise BadRequest(f"An import comes in order, and in {MAX_ARCHIVE_BYTES} bytes at most.")
        try:
            self._upload += base64.b64decode(arguments.get("data", ""), validate=True)
        except (ValueError, TypeError):
            raise BadRequest("The data is not base64.", param="data") from None
        if len(self._upload) < size:
            return {}
        data, self._upload = bytes(self._upload), bytearray()
        return self._import(tenant, data)

    def forget(self, arguments: Json) -> Json:
        """The tenant may have left the configuration already."""
        name = arguments.get("tenant")
        stored = {space.tenant for space in list(self._graph.own.tables)}
        if not isinstance(name, str) or name not in {*stored, *self._graph.forgotten}:
            name = self._tenant(arguments).name
        return {"edges": self._graph.forget(name, refill=bool(arguments.get("refill")))}

    def _import(self, tenant: Tenant, data: bytes) -> Json:
        graph = self._graph
        by_model, fragments = open_archive(data, tenant)
        import_edges(graph, tenant, by_model)
        if (holdings := graph.peer_graph.holdings.get(tenant.name)) is not None:
            tag = Keys(graph.tenants).tag(tenant.name)
            authentic = [each for each in fragments if is_authentic(each, tag)]
            with graph.lock:
                holdings.merge(authentic)
            graph.evict()
            graph.digest()
        graph.flush()
        counts = [(model, len(edges)) for model, edges in by_model.items()]
        counts += [(each.label.model, each.label.length) for each in fragments]
        return {
            "edges": sum(count for _, count in counts),
            "other_models": sum(n for model, n in counts if graph.model not in (None, model)),
            "fault": graph.stats().fault,
        }

    def _tenant(self, arguments: Json) -> Tenant:
        name, tenants = arguments.get("tenant"), self._graph.tenants
        if not isinstance(name, str) or name not in tenants:
            raise BadRequest(f"No tenant {name!r}. This node has: {', '.join(tenants)}.")
        return tenants[name]


def graph_controls(graph: Graph) -> dict[str, Callable[[Json], Awaitable[Json]]]:
    one_at_a_time = trio.CapacityLimiter(1)

    async def run(command: Callable[[Json], Json], arguments: Json) -> Json:
        return await trio.to_thread.run_sync(command, arguments, limiter=one_at_a_time)

    return {name: partial(run, each) for name, each in GraphCommands(graph).by_name().items()}
