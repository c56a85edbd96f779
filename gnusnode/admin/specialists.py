"""What `gnusnode specialist` does in the node."""

import base64
from collections.abc import Mapping

import trio

from gnusnode.admin.arguments import Upload, tenant_in
from gnusnode.api.backend import Control
from gnusnode.constants import Json
from gnusnode.errors import StorageError
from gnusnode.model.loading import Model
from gnusnode.specialists.store import SpecialistStore
from gnusnode.tenants import Tenant


def specialist_controls(
    store: SpecialistStore, model: Model, tenants: Mapping[str, Tenant]
) -> Control:
    upload = Upload(store.budget_bytes, "specialists.budget_mb allows")

    def named(arguments: Json) -> tuple[str, str]:
        return tenant_in(arguments, tenants).name, str(arguments.get("name"))

    async def listing(_: Json) -> Json:
        return {
            "specialists": store.describe(),
            "refused": list(store.refused.values()),
            "model": {
                "name": model.name,
                "path": str(model.path),
                "fingerprint": model.fingerprint.hex(),
            },
        }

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
        "specialist/import": import_chunk,
        "specialist/export": export,
        "specialist/rollback": rollback,
        "specialist/remove": remove,
    }
