"""What `gnusnode vtg` does. The daemon serves these, and without one the command calls them."""

import base64
import os
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import trio

from gnusnode.admin.arguments import Upload, tenant_in
from gnusnode.constants import Json
from gnusnode.errors import StorageError
from gnusnode.home import Home
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.sync.messages import is_authentic
from gnusnode.tenants import Tenant
from gnusnode.vtg.edges import Edges
from gnusnode.vtg.export import MAX_ARCHIVE_BYTES, open_archive, pack_archive
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.peers.fragment import Fragment

TenantStore = Callable[[str], Awaitable[None]]  # erases what one service keeps about a tenant

_TENANT_FOLDERS = ("heads", "specialists", "teaching", "feedback")


def graph_controls(
    graph: Graph, tenant_stores: Sequence[TenantStore] = (), home: Home | None = None
) -> dict[str, Callable[[Json], Awaitable[Json]]]:
    commands = GraphCommands(graph, tenant_stores, home)
    return {
        "vtg/stats": partial(commands.in_thread, commands.stats),
        "vtg/export": partial(commands.in_thread, commands.export),
        "vtg/import": partial(commands.in_thread, commands.import_chunk),
        "vtg/forget": commands.forget,
    }


def tenant_files(home: Home) -> TenantStore:
    """Erases a tenant's folders. A node with a model first unloads what it serves from them."""

    def erase(tenant: str) -> None:
        for folder in _folders(home, tenant):
            try:
                shutil.rmtree(folder)
            except OSError as error:
                raise StorageError(f"Cannot erase {folder}: {error.strerror}.") from None

    return lambda tenant: trio.to_thread.run_sync(erase, tenant)


def _folders(home: Home, tenant: str) -> list[Path]:
    every = (home.tenant_folder(kind, tenant) for kind in _TENANT_FOLDERS if tenant)
    return [folder for folder in every if os.path.isdir(folder)]  # noqa: PTH112  (never raises)


class GraphCommands:
    """The `vtg/*` commands on one graph."""

    def __init__(
        self, graph: Graph, tenant_stores: Sequence[TenantStore], home: Home | None
    ) -> None:
        self._graph, self._tenant_stores, self._home = graph, tenant_stores, home
        self._one_at_a_time = trio.CapacityLimiter(1)
        self._upload = Upload(MAX_ARCHIVE_BYTES, "an import may have")

    async def in_thread(self, command: Callable[[Json], Json], arguments: Json) -> Json:
        return await trio.to_thread.run_sync(command, arguments, limiter=self._one_at_a_time)

    def stats(self, _: Json) -> Json:
        return asdict(self._graph.stats()) | {"forgotten": self._graph.forgotten}

    def export(self, arguments: Json) -> Json:
        tenant = self._tenant(arguments)
        by_model, fragments = self._graph.export(tenant.name)
        return {
            "data": base64.b64encode(pack_archive(tenant, by_model, fragments)).decode(),
            "edges": _edges_by_model(by_model, fragments).total(),
            "scope": tenant.scope,
        }

    def import_chunk(self, arguments: Json) -> Json:
        tenant, data = self._tenant(arguments), self._upload.add(arguments)
        return {} if data is None else self._import(tenant, data)

    async def forget(self, arguments: Json) -> Json:
        """Erase all that the node keeps about a tenant, which may have left the configuration."""
        name = arguments.get("tenant")
        if not isinstance(name, str) or not self._has_data(name):
            name = self._tenant(arguments).name
        for erase in self._tenant_stores:
            await erase(name)
        forget = partial(self._graph.forget, name, refill=bool(arguments.get("refill")))
        edges = await trio.to_thread.run_sync(forget, limiter=self._one_at_a_time)
        return {"edges": edges, "fault": self._graph.stats().fault}

    def _has_data(self, tenant: str) -> bool:
        return tenant in self._graph.stored_tenants or bool(
            self._home and _folders(self._home, tenant)
        )

    def _import(self, tenant: Tenant, data: bytes) -> Json:
        graph = self._graph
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

    def _tenant(self, arguments: Json) -> Tenant:
        return tenant_in(arguments, self._graph.tenants)


def _edges_by_model(by_model: dict[bytes, Edges], fragments: list[Fragment]) -> Counter[bytes]:
    counts = Counter({model: len(edges) for model, edges in by_model.items()})
    for each in fragments:
        counts[each.label.model] += each.label.length
    return counts
