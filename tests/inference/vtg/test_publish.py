"""What leaves a node, and what it is worth where it arrives."""

from dataclasses import replace
from random import Random

import pytest

from gnusnode.base.tenants import Tenant
from gnusnode.inference.vtg.peers.fragment import FIRST_SEQUENCE, MAX_EDGES
from gnusnode.inference.vtg.peers.peer_edges import PEER_VISITS_CAP, PeerEdges
from tests.support.graphs import (
    ANSWER,
    PROMPT,
    TOPIC,
    draft,
    graph_in,
    identity,
    noise,
    published_by,
    random_fragment,
    receive,
    teach,
    teach_lies,
    verified,
)


def edges_in(fragments):
    return sum(fragment.label.length for fragment in fragments)


def fragments_of(folder, number, answer=ANSWER, times=2, **options):
    author = graph_in(folder / str(number))
    teach(author, answer, times, **options)
    return published_by(number, author)


@pytest.mark.parametrize("needed", [1, 2, 3])
def test_an_edge_leaves_only_after_enough_different_conversations(tmp_path, needed):
    graph = graph_in(tmp_path, share_after=needed)
    for _ in range(10):
        teach(graph, times=needed - 1)
    assert published_by(1, graph) == []
    graph.learn(verified(conversation="one more"))
    assert edges_in(published_by(1, graph)) == graph.stats().edges


def test_a_failed_answer_is_drafted_here_but_never_leaves(tmp_path):
    graph = graph_in(tmp_path)
    teach(graph, times=5, shareable=False)
    graph.learn(verified())
    assert draft(graph) == ANSWER
    assert published_by(1, graph) == []


def test_a_secret_inside_a_common_answer_is_not_published(tmp_path):
    author, peer = graph_in(tmp_path), graph_in(tmp_path / "peer")
    secrets = [noise(Random(seed), 6) for seed in range(4)]
    for conversation, secret in enumerate(secrets):
        for _retry in range(3):
            author.learn(verified([*ANSWER[:10], *secret, *ANSWER[10:]], conversation))
    fragments = published_by(1, author)
    sent = {token for fragment in fragments for token in fragment.edges["token"].tolist()}
    assert sent and sent <= set(ANSWER)
    receive(peer, fragments)
    assert draft(peer) == ANSWER[:10]


def test_a_private_tenant_has_no_fragments(tmp_path):
    graph = graph_in(tmp_path, tenants={"default": Tenant("default", "private", bytes(32))})
    teach(graph)
    assert not graph.shares("default")
    assert graph.publish("default", lambda label: bytes(64), floor=1) == []


def test_peer_edges_are_not_published_as_the_nodes_own(tmp_path):
    graph = graph_in(tmp_path)
    receive(graph, fragments_of(tmp_path, 1))
    assert published_by(2, graph) == []


def test_new_edges_are_published_without_what_was_already_sent(tmp_path):
    graph = graph_in(tmp_path)
    teach(graph, noise(Random(1), 1000))
    first = published_by(1, graph)
    assert len(first) > 8
    assert published_by(1, graph) == []
    teach(graph, prompt=[6])
    later = published_by(1, graph)
    assert 0 < edges_in(later) <= 2 * MAX_EDGES
    assert edges_in(graph.fragments("default")) == graph.stats().edges


def test_counts_that_have_doubled_are_republished_under_a_higher_number(tmp_path):
    graph = graph_in(tmp_path)
    teach(graph)
    (first,) = published_by(1, graph)
    teach(graph, times=1)
    assert published_by(1, graph) == []
    teach(graph, times=3)
    (second,) = published_by(1, graph)
    assert second.label.slot == first.label.slot
    assert second.label.sequence > first.label.sequence
    assert set(second.edges["accepts"].tolist()) == {6}


def test_one_local_visit_outweighs_all_peer_edges(tmp_path):
    graph = graph_in(tmp_path)
    for number in range(16):
        receive(graph, fragments_of(tmp_path, number, [7], times=50))
    assert draft(graph, 1) == (7,)
    graph.learn(verified([8]))
    assert draft(graph, 1) == (8,)


def test_all_peer_edges_share_one_cap(tmp_path):
    fragments = [each for n in range(12) for each in fragments_of(tmp_path, n, [7], times=30)]
    state = fragments[0].edges["state"][0].tobytes()
    assert PeerEdges(fragments).get(state) == (PEER_VISITS_CAP, [(7, PEER_VISITS_CAP)])


def test_a_peers_rejects_lower_its_chance(tmp_path):
    author, graph = graph_in(tmp_path / "author"), graph_in(tmp_path)
    teach(author, [7])
    for token in range(1000, 1004):
        author.learn(verified([token]))
    receive(graph, published_by(1, author))
    (only,) = graph.reader(TOPIC, len(PROMPT)).follow(PROMPT, 9)
    assert only.from_peer
    assert 0.2 < only.chance < 0.8


def test_a_liar_is_ignored_at_once_and_soon_suspended_and_an_honest_origin_proven(tmp_path):
    graph, liar = graph_in(tmp_path), graph_in(tmp_path / "liar")
    teach_lies(liar)
    lies = published_by(1, liar)
    receive(graph, lies + fragments_of(tmp_path, 2))
    changes = []
    graph.on_accuracy_change.append(lambda *change: changes.append(change))
    graph.audit(verified())
    assert changes == [(identity(1).public_key, "suspected")]
    assert draft(graph) == ()
    graph.rebuild_peer_edges()
    assert draft(graph) == ANSWER
    teach(graph, times=2)
    honest = identity(2).public_key
    assert dict(changes) == {identity(1).public_key: "suspended", honest: "proven"}
    receive(graph, lies)
    assert {each.label.origin for each in graph.fragments("default")} == {honest}


def test_an_origin_suspected_for_one_odd_answer_is_drafted_again(tmp_path):
    graph = graph_in(tmp_path)
    receive(graph, fragments_of(tmp_path, 1, times=9))
    for _ in range(3):
        graph.audit(verified([*ANSWER[:4], 7]))
    graph.rebuild_peer_edges()
    assert draft(graph) == ()
    graph.audit(verified())
    graph.rebuild_peer_edges()
    assert draft(graph) == ANSWER
    assert graph.stats().edges == graph.stats().heard_edges


def test_a_peer_with_another_workload_is_not_suspended(tmp_path):
    graph, elsewhere = graph_in(tmp_path), replace(TOPIC, shared_family="another")
    theirs = [token for each in ANSWER for token in (each, 7)]
    receive(graph, fragments_of(tmp_path, 1, theirs, times=9, topic=elsewhere, prompt=[6]))
    teach(graph, times=30)
    assert graph.stats().quarantined == 0


def test_a_peer_whose_job_differs_only_in_its_system_prompt_is_not_suspended(tmp_path):
    graph = graph_in(tmp_path)
    receive(graph, fragments_of(tmp_path, 1, [7, 8, 9], times=20))
    teach(graph, [1, 2], times=60)
    assert graph.stats().quarantined == 0


def test_what_an_earlier_release_published_is_never_offered_again_and_is_withdrawn(tmp_path):
    graph, peer = graph_in(tmp_path), graph_in(tmp_path / "peer")
    released = [random_fragment(Random(at), identity(1), 5, at, 1_800_000_000) for at in (0, 3)]
    graph.preferences.origin = identity(1).public_key
    for node in graph, peer:
        receive(node, released)
    graph.restore("default", released)  # as if a peer had handed them back
    assert graph.stats().edges and peer.stats().heard_edges
    assert graph.fragments("default").list_since(0)[1] == {}
    withdrawals = published_by(1, graph)
    assert len(withdrawals) == 2 and edges_in(withdrawals) == 0
    assert min(each.label.sequence for each in withdrawals) >= FIRST_SEQUENCE
    receive(peer, withdrawals)
    assert peer.stats().heard_edges == 0
    assert published_by(1, graph) == []
