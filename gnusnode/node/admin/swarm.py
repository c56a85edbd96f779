"""The operator's commands on a running swarm, for `api.control`."""

from collections.abc import Awaitable, Callable

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest
from gnusnode.base.tenants import LASTING_BYTES
from gnusnode.inference.model.files import names
from gnusnode.inference.model.loading import Model
from gnusnode.swarm.membership.models import usual_model
from gnusnode.swarm.membership.revocation import MAX_DECREE_BYTES, rank
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, decode
from gnusnode.swarm.swarm import Swarm


def swarm_controls(
    swarm: Swarm, model: Model | None
) -> dict[str, Callable[[Json], Awaitable[Json]]]:
    me, keys = swarm.network.identity.peer_id, swarm.network.keys

    async def invite(_: Json) -> Json:
        bootstrap = [
            str(each) for addresses in swarm.address_book.bootstrap.values() for each in addresses
        ]
        usual = usual_model(swarm.network.members(), model.name if model else "")
        # A file's name means nothing on another device, and a peer may name any repository.
        pullable = usual in names.known() or bool(model and usual == model.settings.name)
        return {
            "name": swarm.settings.name,
            "model": usual,
            "model_can_be_pulled": pullable,
            "key": keys.swarm_key and keys.swarm_key.hex(),
            "bootstrap": list(dict.fromkeys(swarm.addresses + bootstrap)),
        }

    async def roster(_: Json) -> Json:
        return {
            "peer_id": me,
            "operator": keys.swarm_key and keys.swarm_key[:LASTING_BYTES].hex(),
            "epoch": rank(swarm.revocations.latest)[0],
            "members": sorted(swarm.known_members()),
            "revoked": sorted(swarm.revocations.revoked),
            "neighbours": len(swarm.roster.neighbours),
        }

    async def revoke(arguments: Json) -> Json:
        try:
            revocation = decode(bytes.fromhex(arguments["decree"]), Envelope, MAX_DECREE_BYTES)
            swarm.adopt(revocation)
        except (BadPeer, KeyError, TypeError, ValueError) as error:
            raise BadRequest(f"Not a revocation for this swarm: {error}.") from None
        if swarm.revocations.latest != revocation:
            raise BadRequest("Another revocation came first. Run the command again.")
        return {"epoch": revocation.sequence}

    return {"swarm/invite": invite, "swarm/roster": roster, "swarm/revoke": revoke}
