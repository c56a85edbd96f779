"""What `gnusnode specialist` does in the node."""

import base64
import re
from collections.abc import Mapping

import msgspec
import trio

from gnusnode.admin.arguments import Upload, tenant_in
from gnusnode.api.backend import Control
from gnusnode.constants import Json
from gnusnode.errors import BadRequest, StorageError
from gnusnode.model.loading import Model
from gnusnode.specialists.card import NAME, NAME_RULE
from gnusnode.specialists.store import SpecialistStore
from gnusnode.tenants import Tenant

MODEL_CHUNK_BYTES = 8_000_000


def specialist_controls(
    store: SpecialistStore, model: Model, tenants: Mapping[str, Tenant]
) -> Control:
    upload = Upload(store.budget_bytes, "specialists.budget_mb allows")

    def named(arguments: Json) -> tuple[str, str]:
        return tenant_in(arguments, tenants).name, str(arguments.get("name"))

    async def listing(arguments: Json) -> Json:
        if "tenant" in arguments:  # `teach` asks so, to hear of a wrong name before it trains.
            tenant_in(arguments, tenants)
        return {
            "specialists": store.describe(),
            "budget_bytes": store.budget_bytes,
            "refused": list(store.refused.values()),
            "model": {
                "name": model.name,
                "path": str(model.path),
                "fingerprint": model.fingerprint.hex(),
                "bytes": model.size_bytes,
                "template": model.template.source,
                "settings": msgspec.to_builtins(model.settings, enc_hook=str),
            },
        }

    async def model_chunk(arguments: Json) -> Json:
        """For teaching on a device whose service keeps its model where the operator cannot read."""
        if not isinstance(offset := arguments.get("offset"), int) or offset < 0:
            raise BadRequest("`offset` must be a whole number of bytes.", param="offset")
        async with await trio.open_file(model.path, "rb") as file:
            await file.seek(min(offset, model.size_bytes))
            return {"data": base64.b64encode(await file.read(MODEL_CHUNK_BYTES)).decode()}

    async def next_version(arguments: Json) -> Json:
        tenant, name = tenant_in(arguments, tenants), str(arguments.get("name"))
        if not re.match(NAME, name):
            raise BadRequest(f"A specialist's name has {NAME_RULE}. {name[:100]!r} does not.")
        return {"version": await trio.to_thread.run_sync(store.next_version, tenant.name, name)}

    async def import_chunk(arguments: Json) -> Json:
        tenant, data = tenant_in(arguments, tenants), upload.add(arguments)
        return {} if data is None else (await store.install(tenant.name, data)).describe()

    async def export(arguments: Json) -> Json:
        specialist = store.get(*named(arguments))
        path = store.path(specialist.tenant, specialist.card.name)
        try:
            data = await trio.Path(path).read_bytes()
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
        return specialist.describe() | {"data": base64.b64encode(data).decode()}

    async def rollback(arguments: Json) -> Json:
        return (await store.rollback(*named(arguments))).describe()

    async def remove(arguments: Json) -> Json:
        await store.remove(*named(arguments))
        return {}

    return {
        "specialist/list": listing,
        "specialist/model": model_chunk,
        "specialist/next-version": next_version,
        "specialist/import": import_chunk,
        "specialist/export": export,
        "specialist/rollback": rollback,
        "specialist/remove": remove,
    }
