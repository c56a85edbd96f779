"""The operator's commands for heads, which `gnusnode train` sends."""

from collections.abc import Awaitable, Callable

import trio

from gnusnode.constants import DEFAULT_TENANT, Json
from gnusnode.drafters.heads.recent_answers import RecentAnswers
from gnusnode.drafters.heads.store import HeadStore
from gnusnode.errors import GnusError
from gnusnode.swarm.learning.head_exchange import HeadExchange


def head_controls(
    heads: HeadStore, recent_answers: RecentAnswers, exchange: HeadExchange | None
) -> dict[str, Callable[[Json], Awaitable[Json]]]:
    """A node that is alone has no exchange."""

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

    async def answers(arguments: Json) -> Json:
        recent = recent_answers.recent(
            arguments.get("tenant", DEFAULT_TENANT), arguments.get("role")
        )
        model = heads.model.fingerprint.hex()
        return {"model": model, "answers": [recorded.to_json() for recorded in recent]}

    async def publish(arguments: Json) -> Json:
        tenant, name = arguments.get("tenant", DEFAULT_TENANT), arguments.get("name")
        if exchange is None:
            raise GnusError("This node is in no swarm. Start it with --listen or --bootstrap.")
        for head_key, head in heads.held.items():
            if (head_key.tenant, head_key.name) == (tenant, name):
                await exchange.publish(head_key)
                return {"hash": head.hash, "audience": exchange.audience(tenant)}
        raise GnusError(f"Tenant {tenant} has no head named {name}. See `gnusnode train list`.")

    return {
        "heads/list": listing,
        "heads/reload": reload,
        "heads/journal": answers,
        "heads/publish": publish,
    }
