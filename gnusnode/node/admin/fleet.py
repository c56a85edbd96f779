"""The daemon's half of `gnusnode fleet`. The command signs, so the key never reaches the daemon."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import trio

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest, explained
from gnusnode.fleet.service import FleetServices
from gnusnode.fleet.status.service import FleetStatus
from gnusnode.inference.api.backend import Control, Download, Upload
from gnusnode.node.admin.arguments import typed
from gnusnode.swarm.files.chunked_file import CHUNK_BYTES, FileId
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer, Envelope

POLL_S = 0.05
CATCH_UP_S = 5.0
SPREAD_S = 3.0  # the longest that a change waits to reach the neighbours and to take effect here


@dataclass(frozen=True)
class Purpose:
    to_change: bool = False


@dataclass(frozen=True)
class FileChunks:
    file: FileId
    first: int  # the number of the upload's first chunk
    upload: Upload


@dataclass(frozen=True)
class Submission:
    manifest: Envelope
    after: list[Envelope]  # the heads that it was made from


@dataclass(frozen=True)
class Handover:
    wait_s: float


@dataclass(frozen=True)
class Gathering:
    tenant: str
    orders: list[Envelope]


def fleet_controls(
    fleet: FleetServices, status: FleetStatus, profile: Callable[[], Profile]
) -> Control:
    network, ledger = fleet.network, fleet.manifests.ledger

    async def describe(arguments: Purpose) -> Json:
        if arguments.to_change:
            await _catch_up(fleet)
        me, swarm = network.identity.peer_id, fleet.swarm
        known = {peer: each.announcement for peer, each in swarm.roster.members.items()}
        models = {
            peer: each.profile.fingerprint
            for peer, each in known.items()
            if each and peer not in network.banned
        }
        return {
            "peer_id": me,
            "authority": msgspec.to_builtins(fleet.authority),
            "heads": msgspec.to_builtins([each.envelope for each in ledger.heads]),
            "tenants": {name: network.keys.tag(name).hex() for name in network.keys.tenants},
            "models": models | {me: profile().fingerprint},
            "online": [me, *(each.peer_id for each in network.members())],
            "knows_most": len(known) > 0 and 2 * (1 + len(known)) > network.size,
        }

    async def upload(arguments: FileChunks) -> Json:
        file, number = await fleet.files.open(arguments.file), arguments.first
        while data := await arguments.upload.read(CHUNK_BYTES):
            await fleet.files.receive(arguments.file, number, data)
            number += 1
        return {"whole": not file.lacking}

    async def submit(arguments: Submission) -> Json:
        if arguments.after != [each.envelope for each in ledger.heads]:
            raise BadRequest("Another change came first. Run the command again.")
        try:
            fleet.manifests.submit(arguments.manifest)
        except BadPeer as error:
            raise BadRequest(f"Not a manifest for this swarm: {error}.") from None

        def told() -> list[bool]:
            return [ledger.agrees_with(peer) for peer in fleet.manifests.neighbours()]

        with trio.move_on_after(SPREAD_S):
            while not all(told()) or fleet.rollout.state().state == "trying":  # noqa: ASYNC110
                await trio.sleep(POLL_S)
        return {"neighbours": sum(told()), "refused": fleet.rollout.state().cause}

    async def handover(arguments: Handover) -> Json:
        """How much of the published files the first bootstrap node that is connected has."""
        roster = fleet.swarm.roster
        for hub in fleet.swarm.address_book.bootstrap:
            if hub in roster.neighbours:
                share = await fleet.files.handed_over(hub, arguments.wait_s)
                return {"hub": roster.name(hub) or hub, "share": share}
        return {"hub": None}

    async def examples(arguments: Gathering) -> Download:
        """A line for each box, with its device. They wait on the disk, since they may be many."""
        tenant, orders = arguments.tenant, arguments.orders
        if tenant not in network.keys.tenants:
            raise BadRequest(f"This node shares no tenant {tenant!r}.")
        with explained("Cannot hold the devices' examples"):
            spool = tempfile.TemporaryFile(dir=fleet.files.folder.parent)  # noqa: SIM115

        def keep(device: str, box: bytes) -> None:
            with explained("Cannot hold the devices' examples"):
                spool.write(msgspec.json.encode((device, box)) + b"\n")

        left_out_mb = await fleet.examples.gather(tenant, orders, status.route_to, keep)
        spool.seek(0)
        return Download(spool, left_out_mb)

    return typed(
        {
            "fleet/describe": describe,
            "fleet/upload": upload,
            "fleet/submit": submit,
            "fleet/handover": handover,
            "fleet/examples": examples,
        }
    )


async def _catch_up(fleet: FleetServices) -> None:
    """A change that is made from an old manifest would conflict with the fleet's, and might win."""
    swarm, manifests = fleet.swarm, fleet.manifests
    with trio.move_on_after(CATCH_UP_S):
        while swarm.settings.bootstrap or swarm.settings.mdns or manifests.neighbours():
            if any(map(manifests.ledger.agrees_with, manifests.neighbours())):
                return
            await trio.sleep(POLL_S)
    if swarm.settings.bootstrap and not (swarm.roster.members or manifests.ledger.heads):
        raise BadRequest(
            "This node has never reached its swarm, so a change could overwrite the fleet's "
            "manifest. `gnusnode peers` says why."
        )
