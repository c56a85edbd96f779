"""Every store of the graph, with none, one and two items. numpy treats those sizes specially."""

from contextlib import closing
from itertools import product
from random import Random

import numpy as np
import pytest

from gnusnode.inference.vtg.edges import EDGES
from gnusnode.inference.vtg.export import open_archive, pack_archive
from gnusnode.inference.vtg.peers.fragment import Fragment
from gnusnode.inference.vtg.peers.fragment_store import FetchPreferences, FragmentStore, room_for
from gnusnode.inference.vtg.peers.peer_edges import PEER_VISITS_CAP, PeerEdges
from gnusnode.inference.vtg.shard import PAGE, Shard, read_shard
from gnusnode.inference.vtg.table import EdgeTable
from gnusnode.inference.vtg.types import Anchor, EdgeKind
from tests.support.graphs import (
    ANSWER,
    MODEL,
    TENANTS,
    draft,
    graph_in,
    identity,
    published_by,
    random_fragment,
    receive,
    teach,
    verified,
)

SIZES = (0, 1, 2)
PAIRS = list(product(SIZES, SIZES))
SEEDS = range(12)
AUTHORS = [identity(number) for number in (1, 2)]


def some_fragments(random, count, length):
    wild = random.random() < 0.5
    return [
        random_fragment(random, random.choice(AUTHORS), bucket=bucket, length=length, wild=wild)
        for bucket in range(count)
    ]


def some_edges(random, count):
    """Of few states and tokens, so that they collide."""
    edges = np.zeros(count, EDGES)
    for edge in edges:
        edge["state"], edge["token"] = random.choice([1, 2**64 - 1]), random.randrange(2)
        edge["accepts"], edge["conversations"] = random.randint(1, 9), 2**32 - 1
    return edges


def pairs_in(*arrays):
    return {(int(edge["state"]), int(edge["token"])) for edges in arrays for edge in edges}


def state_bytes(state):
    return state.to_bytes(8, "little")


@pytest.mark.parametrize(("count", "length"), PAIRS)
def test_peer_edges_give_back_what_drafted_origins_claimed(count, length):
    for random in map(Random, SEEDS):
        fragments = some_fragments(random, count, length)
        weights = {author.public_key: random.choice([0, 0.5, 1]) for author in AUTHORS}
        peer_edges = PeerEdges(fragments, weights.get)
        claimed = pairs_in(*(each.edges for each in fragments))
        drafted = pairs_in(*(each.edges for each in fragments if weights[each.label.origin]))
        found = set()
        for state in {state for state, _ in claimed} | {12345}:
            visits, followers = peer_edges.get(state_bytes(state))
            assert sum(accepts for _, accepts in followers) <= visits * 1.001 <= PEER_VISITS_CAP + 1
            assert peer_edges.audit_only().get(state_bytes(state)) == (0, [])
            found |= {(state, token) for token, _ in followers}
        assert (found, len(peer_edges)) == (drafted, len(drafted))
        for asked in SIZES:
            some = sorted(claimed)[:asked]
            scores = peer_edges.audit([[state_bytes(s)] for s, _ in some], [t for _, t in some])
            assert bool(scores) == bool(some)


@pytest.mark.parametrize(("held", "added"), PAIRS)
def test_a_table_holds_the_union_of_what_was_merged(held, added):
    for random in map(Random, SEEDS):
        table, parts = EdgeTable(), [some_edges(random, count) for count in (held, added)]
        for edges in parts * 2:
            table.merge(edges)
        assert pairs_in(table.edges()) == pairs_in(*parts)
        assert len(table) == len(pairs_in(*parts))
        for state, token in pairs_in(*parts):
            assert token in [row[1] for row in table.get(state_bytes(state))]


@pytest.mark.parametrize(("count", "length"), PAIRS)
@pytest.mark.parametrize("room", SIZES)
def test_a_fragment_store_keeps_as_many_as_it_has_room_for(count, length, room):
    fragments = some_fragments(Random(room), count, length)
    assert [Fragment.unpack(each.data) for each in fragments] == fragments
    budget = room * max((room_for(each.label) for each in fragments), default=0)
    store = FragmentStore(FetchPreferences(MODEL), budget)
    wanted = store.wanted(each.label for each in fragments)
    assert {each.label for each in store.merge(fragments)} == set(wanted)
    assert len(store) == len(store.list_since(0)[1]) == min(count, room)
    assert store.size <= budget and not store.merge(fragments)


@pytest.mark.parametrize("count", SIZES)
def test_a_shard_gives_back_blobs_of_any_small_length(tmp_path, count):
    lengths = [*SIZES, *range(PAGE - 21, PAGE - 18)]  # the last three are about one chunk
    blobs = {b"%d %d" % (n, length): bytes(length) for n in range(count) for length in lengths}
    with closing(Shard(tmp_path / "shard", 10**6)) as shard:
        shard.write(blobs)
    assert read_shard(tmp_path / "shard") == blobs


@pytest.mark.parametrize(("local", "length"), PAIRS)
def test_a_graph_survives_a_restart_an_export_and_the_loss_of_its_shard(tmp_path, local, length):
    fragments = some_fragments(Random(3 * local + length), 1, length)

    def contents(graph):
        by_model, held = graph.export("default")
        return pairs_in(*by_model.values()), held, graph.stats().heard_edges

    with closing(graph_in(tmp_path / "a")) as graph:
        graph.preferences.origin = identity(9).public_key
        for token, conversation in product(range(local), "ab"):
            graph.note(
                verified(conversation=conversation), Anchor(EdgeKind.FILL_PATTERN, ""), token
            )
        receive(graph, fragments)
        own, before = published_by(9, graph), contents(graph)
    assert before[1:] == (fragments, len(pairs_in(fragments[0].edges)))
    assert len(before[0]) == sum(each.label.length for each in own) == local
    with closing(graph_in(tmp_path / "a")) as graph, closing(graph_in(tmp_path / "b")) as other:
        assert contents(graph) == before
        archive = pack_archive(TENANTS["default"], *graph.export("default"))
        other.import_("default", *open_archive(archive, TENANTS["default"]))
        assert contents(other) == before
        assert other.forget("default") == len(before[0]) + before[2]
    with closing(graph_in(tmp_path / "c")) as emptied:
        emptied.preferences.origin = identity(9).public_key
        emptied.restore("default", own)
        assert contents(emptied)[0] == pairs_in(*(each.edges for each in own))


@pytest.mark.parametrize(("prompt", "tokens"), PAIRS)
def test_a_peer_drafts_and_audits_the_shortest_answers(tmp_path, prompt, tokens):
    asked, answer = (1, 2)[:prompt], ANSWER[:tokens]
    with closing(graph_in(tmp_path / "a")) as author, closing(graph_in(tmp_path / "b")) as peer:
        teach(author, answer, prompt=asked)
        receive(peer, published_by(1, author))
        assert draft(author, tokens, asked) == draft(peer, tokens, asked) == answer
        for length in SIZES:
            peer.audit(verified(ANSWER[:length], prompt=asked))
            peer.learn(verified(ANSWER[:length], prompt=asked))
        assert draft(peer, 2, asked) == ANSWER[:2]
