"""What a hub keeps for its devices, on real hosts."""

from random import Random

import trio

from gnusnode.fleet.manifest.document import MODEL, Change, Entry, Manifest, ModelFile, Stage
from gnusnode.swarm.files.chunked_file import CHUNK_BYTES, INDEX, identify
from gnusnode.swarm.membership.operators import lasting_half
from tests.support.fleet import BareDevice
from tests.support.hosts import hosts_in, neighbours, peer_id, until
from tests.support.manifests import OPERATOR, signed

KEY = lasting_half(OPERATOR.public_key) + bytes(16)


async def start(hosts, name, hub=None, **settings):
    behind_nat = {"listen": (), "bootstrap": (hub.swarm.addresses[0],)} if hub else {}
    device = await BareDevice().start(hosts, name, KEY, **behind_nat | settings)
    await until(lambda: not hub or neighbours(device.swarm))
    return device


async def publish(laptop, number, chunks):
    """A file for a canary alone. The earlier one becomes the rollback."""
    data = [Random(number).randbytes(CHUNK_BYTES) for _ in range(chunks)]
    id, index = identify(data)
    for chunk, each in (INDEX, index), *enumerate(data):
        await laptop.fleet.files.receive(id, chunk, each)
    before = laptop.fleet.manifests.ledger.current
    entry = Entry(MODEL, Stage("canary"), model=ModelFile("model", id))
    history = (*(before.history if before else ()), Change(f"{number:016}", number, 0, "model"))
    laptop.fleet.manifests.submit(
        signed(Manifest((entry,), before.entries if before else (), history))
    )
    return id


def kept(device):
    return {each.name for each in device.fleet.files.folder.glob("*")}


async def test_a_hub_keeps_a_file_that_nobody_has_asked_for_yet(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        hub = await start(hosts, "hub")
        laptop = await start(hosts, "laptop", hub)
        id = await publish(laptop, 1, chunks=3)
        assert await laptop.fleet.files.handed_over(peer_id(hub.swarm), wait_s=20) == 1
        await hosts.stop(laptop.swarm)
        late = await start(hosts, "late", hub)
        await until(lambda: late.fleet.manifests.ledger.current)
        assert not kept(late)
        await late.fleet.files.fetch(id, None, give_up_s=10)
        assert not (await late.fleet.files.open(id)).lacking


async def test_a_hub_keeps_what_its_budget_allows_and_the_latest_first(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        hub = await start(hosts, "hub", keep_mb=1)
        laptop = await start(hosts, "laptop", hub)
        for number in 1, 2:
            id = await publish(laptop, number, chunks=3)
            assert await laptop.fleet.files.handed_over(peer_id(hub.swarm), wait_s=20) == 1
            await until(lambda id=id: kept(hub) == {id.hash})
        await publish(laptop, 3, chunks=5)
        await until(lambda: hub.fleet.manifests.ledger.current.number == 3)
        await trio.sleep(0.3)
        assert await laptop.fleet.files.handed_over(peer_id(hub.swarm), wait_s=0) == 0
        assert kept(hub) == {id.hash}
