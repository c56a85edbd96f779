"""Merging, as properties over seeded random fragments."""

from random import Random

import pytest

from gnusnode.inference.vtg.peers.fragment import Fragment
from gnusnode.inference.vtg.peers.fragment_store import (
    MAX_ORIGINS,
    FetchPreferences,
    FragmentStore,
    room_for,
)
from gnusnode.inference.vtg.peers.peer_edges import PEER_VISITS_CAP, PeerEdges
from tests.support.graphs import MODEL, identity, random_fragment

SEEDS = range(15)
AUTHORS = [identity(number) for number in range(40)]


def some_fragments(random, authors=5, count=60):
    return [
        random_fragment(
            random,
            random.choice(AUTHORS[:authors]),
            family=random.choice([0, 1, 3]),
            bucket=random.randrange(2),
            sequence=random.randrange(3),  # so that some origins sign one number twice
        )
        for _ in range(count)
    ]


def merged(fragments, random, budget=10**7, **preferences):
    """In a random order, in random batches, with repeats."""
    store = FragmentStore(FetchPreferences(MODEL, **preferences), budget)
    queue = random.sample(fragments * 2, 2 * len(fragments))
    while queue:
        store.merge([queue.pop() for _ in range(random.randint(1, min(len(queue), 9)))])
    return store


def lookups(fragments):
    peer_edges = PeerEdges(fragments)
    return [peer_edges.get(state.to_bytes(8, "little")) for state in range(40)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("authors", [5, 40], ids=["few origins", "too many origins"])
def test_merging_ignores_order_path_and_repeats(seed, authors):
    random = Random(seed)
    fragments = some_fragments(random, authors, count=120)
    direct = merged(fragments, random)
    relays = [merged(fragments[:70], random), merged(fragments[50:], random)]
    relayed = merged([each for relay in relays for each in relay], random)
    assert set(direct) == set(relayed) == set(merged(fragments, random))
    assert lookups(direct) == lookups(relayed)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_slot_ends_with_its_highest_sequence_number(seed):
    random = Random(seed)
    fragments = some_fragments(random)
    store = merged(fragments, random)
    for fragment in fragments:
        assert store.get(fragment.label.slot).label.sequence >= fragment.label.sequence
    assert store.wanted(each.label for each in fragments) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_no_flood_exceeds_the_bytes_the_origins_or_the_cap(seed):
    random = Random(seed)
    budget = random.randrange(5_000, 80_000)
    store = merged(some_fragments(random, 40, 150), random, budget)
    assert 0 < store.size == sum(room_for(each.label) for each in store) <= budget
    for family in (0, 1, 3):
        origins = {each.label.origin for each in store if each.label.family == family}
        assert len(origins) <= MAX_ORIGINS
    for visits, followers in lookups(store):
        assert sum(accepts for _, accepts in followers) <= visits * 1.001 <= PEER_VISITS_CAP * 1.001


def test_when_room_is_short_the_families_that_the_node_serves_come_first():
    random = Random(1)
    fragments = [random_fragment(random, AUTHORS[0], family) for family in range(1, 20)]
    store = merged(fragments, random, budget=2 * room_for(fragments[0].label), families={7, 9})
    assert {each.label.family for each in store} == {7, 9}


def test_a_proven_origin_is_not_pushed_out_by_new_origins_that_claim_more():
    random = Random(2)
    store = FragmentStore(FetchPreferences(MODEL), 10**7)
    store.preferences.accuracy.proven[AUTHORS[0].public_key] = None
    proven = random_fragment(random, AUTHORS[0], length=1)
    store.merge([proven, *(random_fragment(random, each, length=99) for each in AUTHORS[1:])])
    assert proven in set(store)


def test_policy_device_roles_and_verifiers_rank_fragments_and_filter_none():
    random = Random(3)
    labels = [random_fragment(random, author).label for author in AUTHORS[:3]]
    labels = [
        one._replace(traits=traits)
        for one, traits in zip(labels, [b"wxyz", b"abcd", b"abyz"], strict=True)
    ]
    wanted = FragmentStore(FetchPreferences(MODEL, traits=b"abcd"), 10**7).wanted(labels)
    assert [label.traits for label in wanted] == [b"abcd", b"abyz", b"wxyz"]


def test_only_a_node_with_no_model_takes_another_models_fragments():
    foreign = random_fragment(Random(4), AUTHORS[0], model=b"stranger")
    assert FragmentStore(FetchPreferences(MODEL), 10**7).merge([foreign]) == []
    assert FragmentStore(FetchPreferences(None), 10**7).merge([foreign]) == [foreign]


def test_a_closed_store_keeps_nothing_from_a_late_delivery():
    random = Random(6)
    store = merged(some_fragments(random), random)
    store.close()
    assert (store.merge(some_fragments(random)), len(store), store.size) == ([], 0, 0)


def test_an_empty_fragment_withdraws_its_slots_edges():
    random = Random(5)
    full, empty = (random_fragment(random, AUTHORS[0], sequence=n, length=2 - n) for n in (1, 2))
    assert len(PeerEdges(merged([full, Fragment.unpack(empty.data)], random))) == 0
