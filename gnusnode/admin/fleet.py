"""The daemon's half of `gnusnode fleet`. The command signs, so the key never reaches the daemon."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import trio

from gnusnode.api.backend import Control
from gnusnode.constants import Json
from gnusnode.errors import BadRequest
from gnusnode.fleet.service import FleetServices
from gnusnode.swarm.files.messages import FileId
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer, Envelope

T = TypeVar("T")

SPREAD_S = 3.0  # the longest that a change waits to reach the neighbours and to take effect here


@dataclass(frozen=True)
class Upload:
    file: FileId
    chunks: dict[int, bytes]


@dataclass(frozen=True)
class Submission:
    manifest: Envelope
    after: list[Envelope]  # the heads that it was made from


@dataclass(frozen=True)
class Gathering:
    tenant: str
    order: Envelope
    via: list[str]


def fleet_controls(fleet: FleetServices, profile: Callable[[], Profile]) -> Control:
    network, ledger = fleet.network, fleet.manifests.ledger

    async def describe(_: Json) -> Json:
        me = network.identity.peer_id
        models = {each.peer_id: each.profile.fingerprint for each in network.members()}
        return {
            "peer_id": me,
            "authority": msgspec.to_builtins(fleet.authority),
            "heads": msgspec.to_builtins([each.envelope for each in ledger.heads]),
            "tenants": {name: network.keys.tag(name).hex() for name in network.keys.tenants},
            "models": models | {me: profile().fingerprint},
        }

    async def upload(arguments: Json) -> Json:
        sent = _read(arguments, Upload)
        return {"whole": not (await fleet.files.receive(sent.file, sent.chunks)).lacking}

    async def submit(arguments: Json) -> Json:
        sent = _read(arguments, Submission)
        if sent.after != [each.envelope for each in ledger.heads]:
            raise BadRequest("Another change came first. Run the command again.")
        try:
            fleet.manifests.submit(sent.manifest)
        except BadPeer as error:
            raise BadRequest(f"Not a manifest for this swarm: {error}.") from None

        def told() -> list[bool]:
            return [ledger.agrees_with(peer) for peer in fleet.manifests.neighbours()]

        with trio.move_on_after(SPREAD_S):
            while not all(told()) or fleet.rollout.state().state == "trying":  # noqa: ASYNC110
                await trio.sleep(0.05)
        return {"neighbours": sum(told()), "refused": fleet.rollout.state().cause}

    async def examples(arguments: Json) -> Json:
        sent = _read(arguments, Gathering)
        if sent.tenant not in network.keys.tenants:
            raise BadRequest(f"This node shares no tenant {sent.tenant!r}.")
        try:
            gathered = await fleet.examples.gather(sent.tenant, sent.order, sent.via)
        except (Unreachable, BadPeer) as error:
            return {"failed": str(error)}
        return {
            "boxes": [base64.b64encode(box).decode() for box in gathered.boxes],
            "neighbours": gathered.neighbours,
            "left_out_mb": gathered.left_out_mb,
        }

    return {
        "fleet/describe": describe,
        "fleet/upload": upload,
        "fleet/submit": submit,
        "fleet/examples": examples,
    }


def _read(arguments: Json, kind: type[T]) -> T:
    try:
        return msgspec.convert(arguments, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise BadRequest(f"The arguments are wrong: {error}.") from None
