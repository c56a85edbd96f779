"""The operator's commands on a running swarm, for `api.control`."""

from dataclasses import dataclass

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest, StorageError
from gnusnode.base.tenants import LASTING_BYTES
from gnusnode.inference.api.backend import Control
from gnusnode.inference.model.files import names
from gnusnode.inference.model.loading import Model
from gnusnode.node.admin.arguments import typed
from gnusnode.swarm.membership.models import usual_model
from gnusnode.swarm.membership.revocation import MAX_DECREE_BYTES, rank
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, decode
from gnusnode.swarm.swarm import Swarm


@dataclass(frozen=True)
class Retired:
    peer_ids: list[str]


def swarm_controls(swarm: Swarm, model: Model | None) -> Control:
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

    async def forget(arguments: Retired) -> Json:
        if not swarm.roster.forget(arguments.peer_ids):
            raise StorageError("The list cannot be saved, so they will be back after a restart.")
        return {}

    controls = {"swarm/invite": invite, "swarm/roster": roster, "swarm/revoke": revoke}
    return {**controls, **typed({"swarm/forget": forget})}
