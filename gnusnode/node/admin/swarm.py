"""The operator's commands on a running swarm, for `api.control`."""

from dataclasses import dataclass

import msgspec

from gnusnode.base.constants import Json
from gnusnode.base.errors import StorageError
from gnusnode.base.tenants import LASTING_BYTES
from gnusnode.inference.api.backend import Control
from gnusnode.inference.model.files import names
from gnusnode.inference.model.loading import Model
from gnusnode.node.admin.arguments import typed
from gnusnode.swarm.membership.models import usual_model
from gnusnode.swarm.membership.revocation import rank
from gnusnode.swarm.swarm import Swarm


@dataclass(frozen=True)
class Retired:
    peer_ids: list[str]


def swarm_controls(swarm: Swarm, model: Model | None) -> Control:
    me, keys = swarm.network.identity.peer_id, swarm.network.keys

    async def invite() -> Json:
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

    async def roster() -> Json:
        return {
            "peer_id": me,
            "operator": keys.swarm_key and keys.swarm_key[:LASTING_BYTES].hex(),
            "epoch": rank(swarm.revocations.latest)[0],
            "members": sorted(swarm.known_members()),
            "revoked": sorted(swarm.revocations.revoked),
            "decrees": msgspec.to_builtins(list(swarm.revocations.held)),
            "neighbours": sorted(swarm.roster.neighbours),
        }

    async def forget(arguments: Retired) -> Json:
        if not swarm.roster.forget(arguments.peer_ids):
            raise StorageError("The list cannot be saved, so they will be back after a restart.")
        return {}

    return typed({"swarm/invite": invite, "swarm/roster": roster, "swarm/forget": forget})
