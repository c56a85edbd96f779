"""The daemon's half of `gnusnode fleet`. The command signs, so the key never reaches the daemon."""

import tempfile
from dataclasses import dataclass

import msgspec
import trio

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest, explained
from gnusnode.fleet.manifest.document import SpecialistFile
from gnusnode.fleet.service import FleetServices
from gnusnode.fleet.status.service import FleetStatus
from gnusnode.inference.api.backend import Control, Download, Upload
from gnusnode.node.admin.arguments import typed
from gnusnode.swarm.files.chunked_file import CHUNK_BYTES, FileId
from gnusnode.swarm.protocol.wire import BadPeer, Envelope

POLL_S = 0.05
CATCH_UP_S = 5.0
SPREAD_S = 3.0  # the longest that a change waits to reach all neighbours and to take effect here
CONFIRM_S = 20.0  # and to reach one
GIVE_UP_S = 30.0  # without a chunk of a file that a command waits for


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
class KeyChange:
    after: list[Envelope]  # the heads and the revocations that it was made from
    revocation: Envelope | None = None
    appointments: tuple[Envelope, ...] = ()  # the whole chain


@dataclass(frozen=True)
class Gathering:
    tenant: str
    orders: list[Envelope]


def fleet_controls(fleet: FleetServices, status: FleetStatus) -> Control:
    network, ledger = fleet.network, fleet.manifests.ledger

    async def describe(arguments: Purpose) -> Json:
        if arguments.to_change:
            await _catch_up(fleet)
        return {
            "peer_id": network.identity.peer_id,
            "authority": msgspec.to_builtins(fleet.authority),
            "heads": msgspec.to_builtins([each.envelope for each in ledger.heads]),
            "tenants": {name: network.keys.tag(name).hex() for name in network.keys.tenants},
            "seeks_others": fleet.swarm.seeks_others,
        }

    async def upload(arguments: FileChunks) -> Json:
        file, number = await fleet.files.open(arguments.file), arguments.first
        while data := await arguments.upload.read(CHUNK_BYTES):
            await fleet.files.receive(arguments.file, number, data)
            number += 1
        return {"whole": not file.lacking}

    async def download(arguments: SpecialistFile) -> Download:
        tenant = network.keys.tenant_tagged(arguments.tenant)
        await fleet.files.fetch(arguments.file, tenant, GIVE_UP_S)
        path = (await fleet.files.open(arguments.file)).path
        with explained(f"Cannot read {path}"):
            return Download(path.open("rb"), {})

    async def submit(arguments: Submission) -> Json:
        if arguments.after != [each.envelope for each in ledger.heads]:
            raise BadRequest("Another change came first. Run the command again.")
        alone = not (fleet.manifests.neighbours() or _needs_company(fleet))
        try:
            fleet.manifests.submit(arguments.manifest)
        except BadPeer as error:
            raise BadRequest(f"Not a manifest for this swarm: {error}.") from None

        def told() -> list[bool]:
            return [ledger.agrees_with(peer) for peer in fleet.manifests.neighbours()]

        with trio.move_on_after(SPREAD_S):
            while not all(told()) or fleet.rollout.state().state == "trying":  # noqa: ASYNC110
                await trio.sleep(POLL_S)
        with trio.move_on_after(0 if alone else CONFIRM_S):
            while not any(told()):  # noqa: ASYNC110
                await trio.sleep(POLL_S)
        state = fleet.rollout.state()
        saved_by_peer = any(map(ledger.is_saved_by, fleet.manifests.neighbours()))
        return {
            "confirmed": saved_by_peer or (alone and ledger.saved),
            "neighbours": sum(told()),
            "lost": [each.id for each in ledger.lost],
            "refused": state.cause if state.state == "refused" else "",
        }

    async def change_keys(arguments: KeyChange) -> Json:
        swarm, revocations = fleet.swarm, fleet.swarm.revocations
        if arguments.after != [*(each.envelope for each in ledger.heads), *revocations.held]:
            raise BadRequest("Another change came first. Run the command again.")
        before = dict(swarm.roster.neighbours)
        try:
            swarm.adopt(*filter(None, [arguments.revocation]), appointments=arguments.appointments)
        except BadPeer as error:
            raise BadRequest(f"This node refuses {error}.") from None

        def rejoined() -> bool:
            """A neighbour gets the change in its next handshake, and says if it has saved it."""
            new = (n for peer, n in swarm.roster.neighbours.items() if n is not before.get(peer))
            return any(not each.introduction.unsaved for each in new)

        staying = revocations.kept if arguments.revocation else before
        if not before.keys() & staying:
            return {"confirmed": revocations.saved}
        with trio.move_on_after(CONFIRM_S):
            while not rejoined():  # noqa: ASYNC110
                await trio.sleep(POLL_S)
        return {"confirmed": rejoined()}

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

        answered = await fleet.examples.gather(tenant, orders, status.route_to, keep)
        spool.seek(0)
        return Download(spool, {"answered": answered})

    return typed(
        {
            "fleet/describe": describe,
            "fleet/upload": upload,
            "fleet/download": download,
            "fleet/submit": submit,
            "fleet/keys": change_keys,
            "fleet/handover": handover,
            "fleet/examples": examples,
        }
    )


def _needs_company(fleet: FleetServices) -> bool:
    """The node that devices dial may change the fleet while they are off. No other may."""
    swarm = fleet.swarm
    is_first_on_its_lan = not swarm.settings.bootstrap and len(swarm.known_members()) == 1
    return swarm.seeks_others and not is_first_on_its_lan


async def _catch_up(fleet: FleetServices) -> None:
    """So that a change is made from what the fleet has now, and will reach it."""
    swarm, manifests = fleet.swarm, fleet.manifests
    with trio.move_on_after(CATCH_UP_S):
        while swarm.seeks_others or len(swarm.known_members()) > 1:
            if any(map(manifests.ledger.agrees_with, manifests.neighbours())):
                return
            await trio.sleep(POLL_S)
    if _needs_company(fleet):
        raise BadRequest(
            "This node is not connected to its fleet, so nothing was changed. "
            "`gnusnode peers` says why."
        )
