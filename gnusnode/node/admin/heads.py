"""The operator's commands for heads, which `gnusnode train` sends."""

from collections.abc import Mapping
from dataclasses import dataclass

import trio

from gnusnode.base.constants import Json, Role
from gnusnode.base.errors import GnusError
from gnusnode.base.tenants import Tenant
from gnusnode.inference.api.backend import Control
from gnusnode.inference.drafters.heads.file_format import MAX_BYTES
from gnusnode.inference.drafters.heads.recent_answers import RecentAnswers
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.node.admin.arguments import ForTenant, TenantsFile, typed
from gnusnode.swarm.learning.head_exchange import HeadExchange


@dataclass(frozen=True)
class ForRole(ForTenant):
    role: Role | None = None


@dataclass(frozen=True)
class NamedHead(ForTenant):
    name: str


def head_controls(
    heads: HeadStore,
    recent_answers: RecentAnswers,
    exchange: HeadExchange | None,
    tenants: Mapping[str, Tenant],
) -> Control:
    """A node that is alone has no exchange."""

    async def listing() -> Json:
        held = [
            {
                "tenant": head_key.tenant,
                "name": head_key.name,
                "hash": head.hash,
                "bytes": head.size_bytes,
                "offered": bool(
                    exchange and exchange.offer_store.offered(head_key.tenant, head.hash)
                ),
            }
            for head_key, head in heads.held.items()
        ]
        refused = {str(path): why for path, why in heads.refused.items()}
        return {"heads": held, "refused": refused, "shipped": heads.shipped and heads.shipped.hash}

    async def reload() -> Json:
        await trio.to_thread.run_sync(heads.reload)
        return await listing()

    async def import_(arguments: TenantsFile) -> Json:
        tenant = arguments.among(tenants)
        data = await arguments.upload.whole(MAX_BYTES, "a head may have")
        await trio.to_thread.run_sync(heads.install, tenant.name, data)
        return {}

    async def answers(arguments: ForRole) -> Json:
        recent = recent_answers.recent(arguments.tenant, arguments.role)
        model = heads.model.fingerprint.hex()
        return {"model": model, "answers": [recorded.to_json() for recorded in recent]}

    def sharing() -> HeadExchange:
        if exchange is None:
            raise GnusError("This node is in no swarm. Start it with --listen or --bootstrap.")
        return exchange

    async def audience(arguments: ForTenant) -> Json:
        return {"audience": sharing().audience(arguments.tenant)}

    async def publish(arguments: NamedHead) -> Json:
        tenant, name = arguments.tenant, arguments.name
        readers = await audience(arguments)
        for head_key, head in heads.held.items():
            if (head_key.tenant, head_key.name) == (tenant, name):
                await sharing().publish(head_key)
                return {"hash": head.hash} | readers
        raise GnusError(f"Tenant {tenant} has no head named {name}. See `gnusnode train list`.")

    return typed(
        {
            "heads/list": listing,
            "heads/reload": reload,
            "heads/import": import_,
            "heads/journal": answers,
            "heads/audience": audience,
            "heads/publish": publish,
        }
    )
