"""The operator's commands for heads, which `gnusnode train` sends."""

from collections.abc import Awaitable, Callable, Mapping

import trio

from gnusnode.admin.arguments import Upload, tenant_in
from gnusnode.constants import DEFAULT_TENANT, Json
from gnusnode.drafters.heads.file_format import MAX_BYTES
from gnusnode.drafters.heads.recent_answers import RecentAnswers
from gnusnode.drafters.heads.store import HeadStore
from gnusnode.errors import GnusError
from gnusnode.swarm.learning.head_exchange import HeadExchange
from gnusnode.tenants import Tenant


def head_controls(
    heads: HeadStore,
    recent_answers: RecentAnswers,
    exchange: HeadExchange | None,
    tenants: Mapping[str, Tenant],
) -> dict[str, Callable[[Json], Awaitable[Json]]]:
    """A node that is alone has no exchange."""
    upload = Upload(MAX_BYTES, "a head may have")

    async def listing(_: Json) -> Json:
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
        return {"heads": held, "refused": {str(path): why for path, why in heads.refused.items()}}

    async def reload(arguments: Json) -> Json:
        await trio.to_thread.run_sync(heads.reload)
        return await listing(arguments)

    async def import_chunk(arguments: Json) -> Json:
        tenant, data = tenant_in(arguments, tenants), upload.add(arguments)
        if data is not None:
            await trio.to_thread.run_sync(heads.install, tenant.name, data)
        return {}

    async def answers(arguments: Json) -> Json:
        recent = recent_answers.recent(
            arguments.get("tenant", DEFAULT_TENANT), arguments.get("role")
        )
        model = heads.model.fingerprint.hex()
        return {"model": model, "answers": [recorded.to_json() for recorded in recent]}

    def sharing() -> HeadExchange:
        if exchange is None:
            raise GnusError("This node is in no swarm. Start it with --listen or --bootstrap.")
        return exchange

    async def audience(arguments: Json) -> Json:
        return {"audience": sharing().audience(arguments.get("tenant", DEFAULT_TENANT))}

    async def publish(arguments: Json) -> Json:
        tenant, name = arguments.get("tenant", DEFAULT_TENANT), arguments.get("name")
        readers = await audience(arguments)
        for head_key, head in heads.held.items():
            if (head_key.tenant, head_key.name) == (tenant, name):
                await sharing().publish(head_key)
                return {"hash": head.hash} | readers
        raise GnusError(f"Tenant {tenant} has no head named {name}. See `gnusnode train list`.")

    return {
        "heads/list": listing,
        "heads/reload": reload,
        "heads/import": import_chunk,
        "heads/journal": answers,
        "heads/audience": audience,
        "heads/publish": publish,
    }
