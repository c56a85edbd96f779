"""Real hosts fetch files from each other."""

import random
from collections import namedtuple
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import trio

from gnusnode.base.errors import StorageError
from gnusnode.base.tenants import Tenant
from gnusnode.inference.model.lora import LoraWeights
from gnusnode.swarm.files import chunked_file, exchange, schedule
from gnusnode.swarm.files.chunked_file import CHUNK_BYTES, INDEX, ChunkedFile
from gnusnode.swarm.files.exchange import FILES, ChunkReply, ChunkRequest, FileExchange, Open
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.teaching.specialists.card import Card, write_specialist
from tests.support.hosts import hosts_in, neighbours, peer_id, throttled, until

DATA = random.Random(1).randbytes(11 * CHUNK_BYTES + 1000)
Peer = namedtuple("Peer", "swarm files")


@pytest.fixture
def whole(tmp_path):
    (tmp_path / "whole").write_bytes(DATA)
    return ChunkedFile.of(tmp_path / "whole")


async def start(hosts, name, *others, holding=None, for_tenant=None, **options):
    async def find(opened, tenant, peer):
        return holding if holding and tenant == for_tenant else None

    swarm = hosts.build(name, *(each.swarm for each in others), **options)
    files = FileExchange(swarm.network)
    files.finders.append(find)
    await hosts.run(swarm)
    await until(lambda: len(neighbours(swarm)) >= len(others))
    return Peer(swarm, files)


async def test_a_liar_and_a_peer_that_stalls_cost_only_time(tmp_path, whole, monkeypatch):
    monkeypatch.setattr(schedule, "PATIENCE_S", 0.2)
    lying, asked = ChunkedFile.of(whole.path), trio.Event()
    lying.read = lambda chunk: whole.index if chunk < 0 else bytes(CHUNK_BYTES)

    async def stall(stream):
        await stream.receive(Open)
        await stream.send(ChunkReply(b"\xff\x0f", b"\xff\x0f"))
        asked.set()
        await trio.sleep_forever()

    async with hosts_in(tmp_path) as hosts:
        liar, staller = await start(hosts, "liar", holding=lying), await start(hosts, "staller")
        staller.swarm.network.serve(FILES, stall)
        fetcher = await start(hosts, "fetcher", liar, staller)
        copy, network = ChunkedFile(tmp_path / "copy", whole.id), fetcher.swarm.network
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fetcher.files.fetch, copy, None)
            await asked.wait()
            liars = lambda: network.standing(peer_id(liar.swarm))  # noqa: E731
            await until(lambda: liars() < network.standing(peer_id(staller.swarm)))
            assert not copy.held
            await start(hosts, "honest", fetcher, holding=whole)
    assert copy.path.read_bytes() == DATA


async def test_a_file_crosses_a_link_on_which_a_chunk_outlasts_every_timeout(tmp_path, monkeypatch):
    """48 kbit/s at 30 times the speed, so a chunk takes 1.5 s. tests/stress/rollout.py waits."""
    monkeypatch.setattr(exchange, "FILES", replace(FILES, timeout_s=1))
    monkeypatch.setattr(schedule, "PIECE_S", 1 / 30)
    (tmp_path / "whole").write_bytes(DATA[: CHUNK_BYTES + 1000])
    whole = ChunkedFile.of(tmp_path / "whole")
    async with hosts_in(tmp_path) as hosts:
        holder = await start(hosts, "holder", holding=whole, for_tenant="default")
        slowly = await hosts.nursery.start(throttled, holder.swarm.addresses[0], 30 * 48)
        fetcher = await start(hosts, "fetcher", settings={"bootstrap": (slowly,), "listen": ()})
        await until(lambda: neighbours(fetcher.swarm))
        await fetcher.files.fetch(ChunkedFile(tmp_path / "copy", whole.id), "default", give_up_s=1)
    assert (tmp_path / "copy").read_bytes() == whole.path.read_bytes()


@pytest.mark.parametrize("size", [None, 1], ids=["slowly", "a byte at a time"])
async def test_a_peer_that_trickles_cannot_hold_a_fetch(tmp_path, whole, monkeypatch, size):
    monkeypatch.setattr(exchange, "CHUNK_S", 0.5)

    async def trickle(stream):
        await stream.receive(Open)
        await stream.send(ChunkReply(b"\xff\x0f", b"\xff\x0f"))
        while True:
            ask = await stream.receive(ChunkRequest)
            await trio.sleep(0.2)
            await stream.send(ChunkReply(b"", b"", bytes(size or ask.piece), more=True))

    async with hosts_in(tmp_path) as hosts:
        trickler = await start(hosts, "trickler")
        trickler.swarm.network.serve(FILES, trickle)
        fetcher = await start(hosts, "fetcher", trickler)
        with trio.fail_after(20), pytest.raises(Unreachable):
            await fetcher.files.fetch(ChunkedFile(tmp_path / "copy", whole.id), None, give_up_s=0.4)


async def test_a_fetch_resumes_with_the_chunks_that_are_sound(tmp_path, whole):
    async with hosts_in(tmp_path) as hosts:
        holder = await start(hosts, "holder", holding=whole)
        fetcher = await start(hosts, "fetcher", holder)
        await fetcher.files.fetch(ChunkedFile(tmp_path / "copy", whole.id), None)
        damaged = bytearray(DATA[: 10 * CHUNK_BYTES + 5])
        damaged[CHUNK_BYTES] ^= 1
        (tmp_path / "copy").write_bytes(damaged)
        copy, before = ChunkedFile(tmp_path / "copy", whole.id), holder.swarm.meter.sent
        copy.scan()
        assert copy.lacking == 0b110000000010
        await fetcher.files.fetch(copy, None)
        assert holder.swarm.meter.sent - before < 3 * CHUNK_BYTES
    assert copy.path.read_bytes() == DATA


async def test_a_corrected_specialist_costs_its_card_and_head_and_is_then_served_whole(tmp_path):
    def specialist(version, **fields):
        card = Card("orders", version, "00", head=random.Random(version).randbytes(10**6), **fields)
        write_specialist(tmp_path / f"{version}.gguf", card, adapter)
        return ChunkedFile.of(tmp_path / f"{version}.gguf")

    matrix = np.random.default_rng(0).standard_normal((64, 55_000), np.float32)
    adapter = LoraWeights("llama", 0.0, {"output.weight": (matrix, matrix.T)})  # of 14 MB
    old, new = specialist(1), specialist(2, report={"longer": "x" * 999})
    copy, third = (ChunkedFile(tmp_path / name, new.id) for name in ("copy", "third"))
    async with hosts_in(tmp_path) as hosts:
        holder = await start(hosts, "holder", holding=new)
        fetcher = await start(hosts, "fetcher", holder, holding=copy)
        await fetcher.files.fetch(copy, None, similar=[tmp_path / "gone", old.path])
        assert fetcher.swarm.meter.received < new.id.size / 10
        newcomer = await start(hosts, "newcomer", fetcher)
        await newcomer.files.fetch(third, None, among=[peer_id(fetcher.swarm)])
    assert copy.path.read_bytes() == third.path.read_bytes() == new.path.read_bytes()


def test_a_chunk_is_reused_from_any_place_unless_it_is_damaged(tmp_path, whole):
    moved = bytearray(bytes(CHUNK_BYTES) + DATA)
    moved[3 * CHUNK_BYTES] ^= 1
    (tmp_path / "moved").write_bytes(moved)
    copy = ChunkedFile(tmp_path / "copy", whole.id)
    copy.write(INDEX, whole.index)
    copy.reuse([tmp_path / "moved"])
    assert copy.lacking == 0b100


async def test_a_tenants_file_is_sealed_and_only_for_holders_of_its_key(tmp_path, whole):
    def keyed(key):
        return {"tenants": {"acme": Tenant("acme", "keyed", key * 32)}}

    async with hosts_in(tmp_path) as hosts:
        holder = await start(hosts, "holder", holding=whole, for_tenant="acme", **keyed(b"a"))
        outsider = await start(hosts, "outsider", holder, **keyed(b"b"))
        for tag in None, holder.swarm.network.keys.tag("acme"):
            with pytest.raises(Unreachable):
                async with outsider.swarm.network.open(peer_id(holder.swarm), FILES) as stream:
                    await stream.send(Open(whole.id.hash, tag))
                    await stream.receive(ChunkReply)
        insider = await start(hosts, "insider", holder, **keyed(b"a"))
        await insider.files.fetch(ChunkedFile(tmp_path / "copy", whole.id), "acme")
    assert (tmp_path / "copy").read_bytes() == DATA


async def test_a_fetch_waits_when_traffic_nears_the_cap(tmp_path, whole):
    async with hosts_in(tmp_path) as hosts:
        holder = await start(hosts, "holder", holding=whole)
        capped = await start(hosts, "capped", holder, settings={"monthly_cap_mb": 20})
        copy = ChunkedFile(tmp_path / "copy", whole.id)
        with suppress(Unreachable):
            await capped.files.fetch(copy, None, give_up_s=0.5)
        assert 0 < copy.held_bytes < 1_500_000  # a tenth of the cap is the most at once
        assert neighbours(capped.swarm)


def test_a_file_that_would_fill_the_disk_is_not_begun(tmp_path, whole, monkeypatch):
    usage = chunked_file.shutil.disk_usage(tmp_path)._replace(free=len(DATA))
    monkeypatch.setattr(chunked_file.shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StorageError, match="the disk is full"):
        ChunkedFile(tmp_path / "copy", whole.id).check_room()


def test_a_holder_never_sends_a_chunk_that_its_disk_has_damaged(whole):
    whole.path.write_bytes(b"?" + DATA[1:])
    assert whole.read(0) is None
    assert whole.lacking == 1
