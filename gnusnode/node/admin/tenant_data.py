"""Getting a tenant's data out of a node, and erasing it. The tenant may have left the settings."""

import os
import shutil
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from gnusnode.base.constants import DEFAULT_TENANT, Json
from gnusnode.base.errors import BadRequest, StorageError, explained
from gnusnode.base.home import Home
from gnusnode.base.tenants import Tenant
from gnusnode.fleet.manifest.applied import read_applied
from gnusnode.fleet.manifest.document import SpecialistFile
from gnusnode.fleet.manifest.exchange import stored_manifests
from gnusnode.inference.api.backend import Control, Download
from gnusnode.inference.vtg.graph import Graph
from gnusnode.node.admin.arguments import ForTenant, typed
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.teaching.feedback import FeedbackStore

TenantStore = Callable[[str], Awaitable[None]]  # erases what one service holds of a tenant

_FOLDERS = ("heads", "specialists", "jobs", "teaching", "feedback")


@dataclass(frozen=True)
class Forgetting:
    tenant: str
    refill: bool = False


def feedback_controls(store: FeedbackStore) -> Control:
    async def export(arguments: ForTenant) -> Download:
        tenant = arguments.tenant
        if not (tenant in store.tenants or store.holds(tenant)):
            raise BadRequest(
                f"This node keeps no feedback for the tenant {tenant!r}. Set "
                f"tenants.{tenant}.keep_feedback = true."
            )
        return Download(await store.read(tenant), {})

    return typed({"feedback/export": export})


def forget_controls(
    home: Home, graph: Graph, feedback: FeedbackStore, services: Sequence[TenantStore] = ()
) -> Control:
    """The `services` that run let go of the tenant first. Its files are erased without them."""

    async def forget(arguments: Forgetting) -> Json:
        tenant = arguments.tenant
        if not (tenant in graph.stored_tenants or _folders(home, tenant)):
            ForTenant(tenant=tenant).among(graph.tenants)
        published = [*_fleet_files(home, _keys(home, graph.tenants), tenant)]
        erased = await _inventory(home, feedback, tenant) | {"fleet_files": len(published)}
        folders = _folders(home, tenant) + published
        try:
            for erase in *services, feedback.forget:
                await erase(tenant)
            await trio.to_thread.run_sync(_erase, _folders(home, tenant) + published)
            forget_edges = partial(graph.forget, tenant, refill=arguments.refill)
            edges = await trio.to_thread.run_sync(forget_edges)
        except StorageError as error:
            raise StorageError(f"{error} {_what_is_left(home, folders)}") from None
        return erased | {"edges": edges, "fault": graph.stats().fault}

    return typed({"vtg/forget": forget})


async def _inventory(home: Home, feedback: FeedbackStore, tenant: str) -> Json:
    def names(kind: str, pattern: str) -> list[str]:
        paths = home.tenant_folder(kind, tenant).glob(pattern)
        return sorted({path.name.partition(".")[0] for path in paths})

    corrections = unsure = 0
    # What cannot be read is erased all the same.
    with suppress(StorageError), closing(await feedback.read(tenant)) as kept:
        corrections, unsure = kept.corrections, kept.unsure
    return {
        "specialists": names("specialists", "*.gguf"),
        "teachings": names("teaching", "*"),
        "heads": len([*home.tenant_folder("heads", tenant).glob("*.safetensors")]),
        "corrections": corrections,
        "unsure": unsure,
    }


def _what_is_left(home: Home, folders: Sequence[Path]) -> str:
    """After a failure. The graph goes last."""
    gone, left = list[str](), ["the tenant's graph"]
    for folder in folders:
        (left if folder.exists() else gone).append(str(folder.relative_to(home.path)))
    return f"Erased: {', '.join(gone) or 'nothing'}. Not erased, or in part: {', '.join(left)}."


def _folders(home: Home, tenant: str) -> list[Path]:
    every = (home.tenant_folder(kind, tenant) for kind in _FOLDERS if tenant)
    return [folder for folder in every if os.path.isdir(folder)]  # noqa: PTH112  (never raises)


def _keys(home: Home, tenants: Mapping[str, Tenant]) -> Keys:
    """The swarm's key may be a flag that only the daemon had. The rollout keeps enough of it."""
    lasting = bytes.fromhex(read_applied(home).swarm.rpartition(" ")[2])
    if lasting and tenants[DEFAULT_TENANT].scope == "private":
        tenants = {**tenants, DEFAULT_TENANT: Tenant(DEFAULT_TENANT, "keyed", lasting)}
    return Keys(tenants)


def _fleet_files(home: Home, keys: Keys, tenant: str) -> Iterator[Path]:
    """All but the models and other tenants' specialists: the tenant's own key may be gone."""
    kept = {
        each.file.hash
        for manifest in stored_manifests(home)
        for each in manifest.files()
        if not isinstance(each, SpecialistFile)
        or keys.tenant_tagged(each.tenant) not in (tenant, None)
    }
    for folder in home.fleet_files.glob("*"):
        is_model = any(folder.glob("*.gguf"))  # One that has run outlasts its manifest.
        if folder.name not in kept and not is_model:
            yield folder


def _erase(folders: Sequence[Path]) -> None:
    for folder in filter(Path.is_dir, folders):
        with explained(f"Cannot erase {folder}"):
            shutil.rmtree(folder)
