"""The operator's commands for specialists, and for the model that they are taught on."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import trio

from gnusnode.base.constants import Json
from gnusnode.base.errors import explained
from gnusnode.base.tenants import Tenant
from gnusnode.inference.api.backend import Control, Download
from gnusnode.inference.model.heap import trim_heap
from gnusnode.inference.model.loading import Model
from gnusnode.node.admin.arguments import ForTenant, TenantsFile, typed
from gnusnode.teaching.specialists.card import check_name, outline
from gnusnode.teaching.specialists.store import SpecialistStore, UnloadedModel


@dataclass(frozen=True)
class NamedSpecialist(ForTenant):
    name: str


def specialist_controls(
    store: SpecialistStore, model: Model | UnloadedModel | None, tenants: Mapping[str, Tenant]
) -> Control:
    """With no daemon the model is not loaded, and a new home has none."""

    def named(arguments: NamedSpecialist) -> tuple[str, str]:
        return arguments.among(tenants).name, arguments.name

    async def listing(arguments: ForTenant) -> Json:
        arguments.among(tenants)  # `teach` hears of a wrong name before it trains.
        return {
            "specialists": store.describe(),
            "budget_bytes": store.budget_bytes,
            "refused": list(store.refused.values()),
            "model": await describe_model() if model else None,
        }

    async def jobs(arguments: ForTenant) -> Json:
        cards = store.cards(arguments.among(tenants).name)
        return {"cards": msgspec.to_builtins([*map(outline, cards)])}

    async def describe_model() -> Json:
        assert model
        return {
            "name": model.name,
            "path": str(model.path),
            "fingerprint": model.fingerprint.hex(),
            "bytes": model.size_bytes,
            "template": model.template.source if isinstance(model, Model) else None,
            "settings": msgspec.to_builtins(model.settings, enc_hook=str),
        }

    async def export_model() -> Download:
        """For teaching on a device whose service keeps its model where the operator cannot read."""
        assert model
        return _download(model.path, {})

    async def next_version(arguments: NamedSpecialist) -> Json:
        check_name(arguments.name)
        return {"version": await trio.to_thread.run_sync(store.next_version, *named(arguments))}

    async def import_(arguments: TenantsFile) -> Json:
        tenant = arguments.among(tenants)
        data = await arguments.upload.whole(store.max_file_bytes, "specialists.budget_mb allows")
        specialist = await store.install(tenant.name, data)
        del data
        trim_heap()
        return specialist.describe()

    async def export(arguments: NamedSpecialist) -> Download:
        card = store.get(*named(arguments)).card
        return _download(store.path(*named(arguments)), {"version": card.version})

    async def rollback(arguments: NamedSpecialist) -> Json:
        return (await store.rollback(*named(arguments))).describe()

    async def remove(arguments: NamedSpecialist) -> Json:
        await store.remove(*named(arguments))
        return {}

    return typed(
        {
            "model/describe": describe_model,
            "model/export": export_model,
            "specialist/list": listing,
            "specialist/jobs": jobs,
            "specialist/next-version": next_version,
            "specialist/import": import_,
            "specialist/export": export,
            "specialist/rollback": rollback,
            "specialist/remove": remove,
        }
    )


def _download(path: Path, reply: Json) -> Download:
    with explained(f"Cannot read {path}"):
        return Download(path.open("rb"), reply)
