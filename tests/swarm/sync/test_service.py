"""Sync between real libp2p hosts."""

from dataclasses import dataclass, replace
from random import Random

import pytest
import trio

from gnusnode.base.tenants import Tenant
from gnusnode.inference.vtg.graph import Graph
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.swarm.swarm import Swarm
from gnusnode.swarm.sync.messages import (
    SYNC,
    Delivery,
    Listing,
    ListingRequest,
    Sealed,
    SealedChannel,
    Want,
)
from gnusnode.swarm.sync.service import SyncService
from tests.support.graphs import (
    ANSWER,
    FINGERPRINT,
    TENANTS,
    TOPIC,
    draft,
    graph_in,
    identity,
    random_fragment,
    teach,
    teach_lies,
    verified,
)
from tests.support.hosts import Hosts, hosts_in, neighbours, peer_id, until

ACME = replace(TOPIC, tenant="acme")


@dataclass
class Peer:
    swarm: Swarm
    graph: Graph
    sync: SyncService


async def start(
    hosts: Hosts, name: str, *known: Peer, fingerprint=FINGERPRINT, tenants=TENANTS, **options
) -> Peer:
    swarm = hosts.build(name, *(each.swarm for each in known), tenants=tenants, **options)
    graph = graph_in(hosts.folder / name / "vtg", fingerprint, tenants)
    sync = SyncService(swarm.network, graph)
    await hosts.nursery.start(sync.run)
    return Peer(await hosts.run(swarm), graph, sync)


async def test_a_newcomer_drafts_what_a_member_learned_before_and_after_it_joined(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        member = await start(hosts, "member")
        teach(member.graph)
        newcomer = await start(hosts, "newcomer", member)
        await until(lambda: draft(newcomer.graph) == ANSWER)
        teach(member.graph, range(200, 230), times=5)
        await until(lambda: draft(newcomer.graph) == tuple(range(200, 230)))


async def test_a_host_with_no_model_passes_fragments_on_after_their_author_left(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        relay = await start(hosts, "relay", fingerprint=None)
        author = await start(hosts, "author", relay)
        teach(author.graph)
        await until(lambda: relay.graph.stats().edges)
        await hosts.stop(author.swarm)
        same = await start(hosts, "same", relay)
        other = await start(hosts, "other", relay, fingerprint=b"another model")
        await until(lambda: draft(same.graph) == ANSWER and other.sync.last_pull)
        assert other.graph.stats().fragments == 0


async def test_a_member_without_a_tenants_key_gets_nothing_of_that_tenant(tmp_path):
    impostor = TENANTS | {"acme": Tenant("acme", "keyed", bytes(32))}
    async with hosts_in(tmp_path) as hosts:
        holder = await start(hosts, "holder")
        teach(holder.graph, range(300, 330), topic=ACME)
        teach(holder.graph)
        outsider = await start(hosts, "outsider", holder, tenants=impostor)
        await until(lambda: draft(outsider.graph) == ANSWER)
        assert len(holder.graph.fragments("acme")) > 0
        assert len(outsider.graph.fragments("acme")) == 0
        # Even an ask that the right key sealed is refused from a peer that has not proved it.
        here, there = peer_id(outsider.swarm), peer_id(holder.swarm)
        stolen = SealedChannel(holder.swarm.network.keys, "acme", here, there)
        with pytest.raises(Unreachable):
            async with outsider.swarm.network.open(there, SYNC) as stream:
                await stream.send(stolen.seal(ListingRequest(b"", bytes(8), b"", 0)))
                await stream.receive(Sealed)


async def test_a_node_that_lost_its_shard_gets_its_own_edges_back(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        peer = await start(hosts, "peer")
        before = await start(hosts, "author", peer)
        teach(before.graph)
        await until(lambda: peer.graph.stats().edges)
        await hosts.stop(before.swarm)
        after = await start(hosts, "author", peer)
        await until(lambda: draft(after.graph, prompt=[ANSWER[0]]) == ANSWER[1:])
        assert after.graph.stats().heard_edges == 0


async def test_an_origin_whose_edges_keep_failing_loses_its_reputation_and_its_data(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        liar = await start(hosts, "liar")
        teach_lies(liar.graph)
        honest = await start(hosts, "honest", liar)
        await until(lambda: draft(honest.graph, 1) == (7,))
        teach(honest.graph, times=3)
        await until(lambda: honest.graph.stats().heard_edges == 0)
        await until(lambda: honest.swarm.network.standing(peer_id(liar.swarm)) == 0)


async def test_a_forged_fragment_is_refused_and_its_sender_penalized(tmp_path):
    real = random_fragment(Random(1), identity(1))
    forged = real.data[:80] + bytes(8) + real.data[88:]
    async with hosts_in(tmp_path) as hosts:
        forger = hosts.build("forger", tenants=TENANTS)

        async def serve(stream):
            channel = SealedChannel(
                forger.network.keys, "default", peer_id(forger), stream.member.peer_id
            )
            channel.open(await stream.receive(Sealed), ListingRequest)
            await stream.send(channel.seal(Listing(bytes(8), 1, real.label.pack())))
            channel.open(await stream.receive(Sealed), Want)
            await stream.send(channel.seal(Delivery((forged,))))

        forger.network.serve(SYNC, serve)
        await hosts.run(forger)
        victim = await start(hosts, "victim", Peer(forger, None, None))
        fresh = victim.swarm.network.standing(identity(2).peer_id)
        await until(lambda: victim.swarm.network.standing(peer_id(forger)) < fresh)
        assert victim.graph.stats().fragments == 0


async def test_a_forgotten_tenant_is_not_refilled(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        member = await start(hosts, "member")
        node = await start(hosts, "node", member)
        await until(lambda: neighbours(node.swarm))
        await trio.to_thread.run_sync(node.graph.forget, "acme")
        for conversation in "ab":
            member.graph.learn(verified(conversation=conversation, topic=ACME))
            member.graph.learn(verified(conversation=conversation))
        await until(lambda: draft(node.graph) == ANSWER)
        assert node.graph.stats().by_tenant["acme"] == 0
