"""The operator's commands for specialists, and for the model that they are taught on."""

import os
import statistics
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path

import msgspec
import trio

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import BadRequest, explained
from gnusnode.base.tenants import Tenant
from gnusnode.fleet.manifest.document import ModelFile
from gnusnode.fleet.manifest.files import DATA
from gnusnode.inference.api.backend import Control, Download, Upload
from gnusnode.inference.model.heap import trim_heap
from gnusnode.inference.model.loading import Model
from gnusnode.inference.model.settings import ModelSettings
from gnusnode.node.admin.arguments import ForTenant, TenantsFile, typed
from gnusnode.node.admin.fleet import GIVE_UP_S
from gnusnode.node.membership import Membership
from gnusnode.swarm.files.chunked_file import Digest
from gnusnode.swarm.membership.models import usual_model
from gnusnode.teaching.specialists.card import check_name, outline
from gnusnode.teaching.specialists.store import SpecialistStore, UnloadedModel
from gnusnode.teaching.specialists.taught_folder import Part


@dataclass(frozen=True)
class NamedSpecialist(ForTenant):
    name: str


@dataclass(frozen=True)
class TaughtPart(NamedSpecialist):
    part: Part
    hash: Digest | None = None  # of the version that it belongs to


@dataclass(frozen=True, kw_only=True)
class TaughtFile(TaughtPart):
    upload: Upload


def specialist_controls(
    store: SpecialistStore,
    model: Model | UnloadedModel | None,
    tenants: Mapping[str, Tenant],
    highest_published: Callable[[str, str], int] | None = None,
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
        template = model.template.source if isinstance(model, Model) else None
        more = {"path": str(model.path), "bytes": model.size_bytes, "template": template}
        return _described(model.name, model.fingerprint.hex(), model.settings) | more

    async def export_model() -> Download:
        """For teaching on a device whose service keeps its model where the operator cannot read."""
        assert model
        return _download(model.path, {})

    async def taught(arguments: TaughtPart) -> Download:
        """Empty if the home has none for that version."""
        part, hash = arguments.part, arguments.hash
        path = await trio.to_thread.run_sync(store.taught(*named(arguments)).file, part, hash)
        if hash:
            with suppress(OSError):
                os.utime(path)  # so that a version that the fleet keeps going back to stays
        return _download(path, {}) if await trio.Path(path).exists() else Download(BytesIO(), {})

    async def keep_taught(arguments: TaughtFile) -> Json:
        specialist, upload = store.get(*named(arguments)), arguments.upload
        if specialist.hash != arguments.hash:
            raise BadRequest(f"Another version of {arguments.name} was installed meanwhile.")
        chunks = iter(partial(trio.from_thread.run, upload.read, MB), b"")
        await store.keep_taught(specialist, arguments.part, chunks)
        return {}

    async def next_version(arguments: NamedSpecialist) -> Json:
        check_name(arguments.name)
        own = await trio.to_thread.run_sync(store.next_version, *named(arguments))
        published = highest_published(*named(arguments)) if highest_published else 0
        return {"version": max(own, published + 1)}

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
            "specialist/taught": taught,
            "specialist/keep-taught": keep_taught,
            "specialist/jobs": jobs,
            "specialist/next-version": next_version,
            "specialist/import": import_,
            "specialist/export": export,
            "specialist/rollback": rollback,
            "specialist/remove": remove,
        }
    )


def fleet_model_controls(settings: ModelSettings, membership: Membership | None) -> Control:
    """A node that runs no model teaches on the manifest's, or else on the one that most run."""
    fleet = membership.fleet if membership else None

    def from_manifest() -> ModelFile | None:
        plan = fleet.rollout.plan() if fleet else None
        return plan.model if plan else None

    async def describe() -> Json:
        members = membership.swarm.network.members() if membership else ()
        if model := from_manifest():
            name, fingerprint = model.name, model.file.hash
        elif usual := usual_model(members):
            theirs = [each.profile.fingerprint for each in members if each.profile.model == usual]
            name, fingerprint = usual, statistics.mode(theirs)
        else:
            raise BadRequest(
                "This node runs no model, and knows of no fleet that does. Start it with one, or "
                "give the fleet one with `gnusnode fleet model`."
            )
        path = str(fleet.files.folder / fingerprint / DATA) if fleet and model else ""
        return _described(name, fingerprint, settings) | {"path": path}

    async def export() -> Download:
        model = from_manifest()
        if not (fleet and model):
            raise BadRequest("This node runs no model, and the manifest names none.")
        await fleet.files.fetch(model.file, None, GIVE_UP_S)
        return _download(fleet.files.folder / model.file.hash / DATA, {})

    return typed({"model/describe": describe, "model/export": export})


def _described(name: str, fingerprint: str, settings: ModelSettings) -> Json:
    plain = msgspec.to_builtins(settings, enc_hook=str)
    return {"name": name, "fingerprint": fingerprint, "settings": plain}


def _download(path: Path, reply: Json) -> Download:
    with explained(f"Cannot read {path}"):
        return Download(path.open("rb"), reply)
