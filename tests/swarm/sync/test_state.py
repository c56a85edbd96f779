"""Sync's logic and decoders, with no network."""

import itertools
import sys
import threading
from contextlib import suppress
from random import Random

import pytest

from gnusnode.base.limits import HOUR_S, TokenBucket
from gnusnode.inference.vtg.peers.fragment import LABEL, FragmentLabel
from gnusnode.inference.vtg.peers.fragment_store import FetchPreferences, FragmentStore
from gnusnode.inference.vtg.peers.peer_edges import PeerEdges
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, decode, encode
from gnusnode.swarm.sync.messages import (
    MAX_FRAME,
    Delivery,
    Listing,
    ListingRequest,
    Notice,
    Sealed,
    SealedChannel,
    Want,
    open_fragment,
)
from gnusnode.swarm.sync.state import Pull, SyncState
from tests.support.graphs import MODEL, TAG, TENANTS, identity, random_fragment
from tests.support.simulation import busy_swarm, converge

FRAGMENTS = [random_fragment(Random(n), identity(1), family=n, length=200) for n in range(30)]


def sync_state(fragments=(), intake=10**9, clock=lambda: 0.0):
    store = FragmentStore(FetchPreferences(MODEL), 10**7)
    store.merge(fragments)
    return SyncState(store, TAG, TokenBucket(intake, HOUR_S, clock), clock, Random(0))


def pull(asker, server, listing=None):
    """Returns how many labels were listed, and how many fragments were sent."""
    listing = listing or server.listing("asker", asker.ask("server"))
    unsent = dict(enumerate(FragmentLabel.unpack_all(listing.labels)))
    conversation = Pull(asker, listing)
    listed = len(unsent)
    while (want := conversation.want()).places:
        conversation.take(server.delivery(unsent, want))
    asker.finish("server", conversation)
    return listed, listed - len(unsent)


def mutations(data, random, count=300):
    for _ in range(count):
        at, changed = random.randrange(len(data)), bytearray(data)
        changed[at : at + random.choice([0, 1, 1, 1, 4, 99])] = random.randbytes(
            random.randrange(3)
        )
        if changed != data:
            yield bytes(changed)


def test_only_what_is_new_is_listed_and_only_what_is_lacking_is_sent():
    server, asker = sync_state(FRAGMENTS[:28]), sync_state(FRAGMENTS[:2] + FRAGMENTS[29:])
    assert pull(asker, server) == (28, 26)
    assert pull(asker, server) == (0, 0)
    server.store.merge(FRAGMENTS[28:29])
    assert pull(asker, server) == (1, 1)


def pull_during_merge(asker, server, fragments, line):
    """Another thread merges as the listing reaches its `line`-th line. False if it has fewer."""
    merger, lines = threading.Thread(target=server.store.merge, args=[fragments]), itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            merger.start()
            merger.join(0.02)  # it may be waiting for the lock
        return trace

    ask, previous = asker.ask("server"), sys.gettrace()
    sys.settrace(trace)
    try:
        listing = server.listing("asker", ask)
    finally:
        sys.settrace(previous)
    if merger.ident is None:
        return False
    merger.join()
    pull(asker, server, listing)
    return True


def test_a_fragment_merged_at_any_point_of_a_listing_arrives_with_the_next_pull():
    for line in itertools.count():
        server, asker = sync_state(FRAGMENTS[:1]), sync_state()
        if not pull_during_merge(asker, server, FRAGMENTS[1:2], line):
            break
        pull(asker, server)
        assert set(asker.store) == set(FRAGMENTS[:2]), f"merged at line {line}"
    assert line > 10


def test_nodes_that_already_agree_list_nothing():
    assert pull(sync_state(FRAGMENTS), sync_state(FRAGMENTS[::-1])) == (0, 0)


def test_a_server_that_restarted_is_asked_for_everything():
    asker = sync_state()
    pull(asker, sync_state(FRAGMENTS[:20]))
    assert pull(asker, sync_state(FRAGMENTS[15:])) == (15, 10)


def test_a_follower_is_notified_once_and_only_of_new_fragments():
    server, asker = sync_state(FRAGMENTS[:1]), sync_state()
    pull(asker, server)
    notified = []
    for fragments in ([], FRAGMENTS[1:2], []):
        server.store.merge(fragments)
        server.queue_notices({"asker", "someone who never asked"})
        notified.append(list(iter(server.notices.take, None)))
    assert notified == [[], ["asker"], []]


def test_what_the_intake_limit_puts_off_is_fetched_later():
    now = [0.0]
    server, asker = sync_state(FRAGMENTS), sync_state(intake=100_000, clock=lambda: now[0])
    assert 0 < pull(asker, server)[1] < 10
    while len(asker.store) < len(FRAGMENTS):
        assert asker.pulls.take() is None
        now[0] = asker.pulls.next_at
        assert asker.pulls.take() == "server"
        pull(asker, server)
    assert now[0] > HOUR_S


def test_a_peer_may_not_ask_twice_or_send_what_was_not_asked():
    server, asker = sync_state(FRAGMENTS[:1]), sync_state()
    with pytest.raises(BadPeer, match="already sent"):
        server.delivery({0: FRAGMENTS[0].label}, Want((0, 0)))
    conversation = Pull(asker, server.listing("asker", asker.ask("server")))
    conversation.want()
    with pytest.raises(BadPeer, match="not asked for"):
        conversation.take(Delivery((FRAGMENTS[1].data,)))


def test_a_fragment_does_not_open_for_another_tenant():
    with pytest.raises(BadPeer, match="signature"):
        open_fragment(FRAGMENTS[0].data, Keys(TENANTS).tag("acme"))


def test_a_sealed_message_shows_nothing_and_opens_only_for_its_receiver():
    keys, delivery = Keys(TENANTS), Delivery((FRAGMENTS[0].data,))
    sealed = SealedChannel(keys, "default", "a", "b").seal(delivery)
    assert FRAGMENTS[0].label.origin not in encode(sealed)
    assert SealedChannel(keys, "default", "b", "a").open(sealed, Delivery) == delivery
    for tenant, here, there in (("acme", "b", "a"), ("default", "c", "a"), ("default", "a", "b")):
        with pytest.raises(Unreachable):
            SealedChannel(keys, tenant, here, there).open(sealed, Delivery)


@pytest.mark.parametrize("seed", range(3))
def test_no_altered_fragment_opens(seed):
    random = Random(seed)
    for data in mutations(random_fragment(random, identity(seed), length=3).data, random):
        with pytest.raises(BadPeer):
            open_fragment(data, TAG)


@pytest.mark.parametrize("seed", range(3))
def test_any_edges_that_an_origin_signs_can_be_merged_and_read(seed):
    random = Random(seed)
    fragments = [random_fragment(random, identity(n), length=50, wild=True) for n in range(5)]
    peer_edges = PeerEdges(open_fragment(each.data, TAG) for each in fragments)
    states = [[state.tobytes()] for each in fragments for state in each.edges["state"]]
    assert all(0 < peer_edges.get(state)[0] <= 24.01 for (state,) in states)
    assert len(peer_edges.audit(states, [0] * len(states))) == len(fragments)


@pytest.mark.parametrize(
    "message",
    [
        Sealed(TAG, bytes(60)),
        Notice(MODEL, bytes(8)),
        ListingRequest(MODEL, bytes(8), bytes(8), 7),
        Listing(bytes(8), 2, FRAGMENTS[0].label.pack() + FRAGMENTS[1].label.pack()),
        Want((0, 1)),
        Delivery((random_fragment(Random(1), identity(1), length=1).data,)),
    ],
    ids=lambda message: type(message).__name__,
)
def test_an_altered_message_is_handled_or_raises_bad_peer(message):
    node = sync_state(FRAGMENTS[:1])
    handle = {
        Sealed: lambda sealed: SealedChannel(Keys(TENANTS), "default", "a", "b").open(
            sealed, ListingRequest
        ),
        Notice: lambda notice: node.on_announcement("peer", notice, (), 2),
        ListingRequest: lambda ask: node.listing("peer", ask),
        Listing: lambda listing: Pull(node, listing).want(),
        Want: lambda want: node.delivery({0: FRAGMENTS[0].label, 1: FRAGMENTS[1].label}, want),
        Delivery: Pull(node, Listing(bytes(8), 0, bytes(LABEL.size))).take,
    }[type(message)]
    assert decode(encode(message), type(message), MAX_FRAME) == message
    for data in mutations(encode(message), Random(1)):
        with suppress(BadPeer, Unreachable):
            handle(decode(data, type(message), MAX_FRAME))
    assert list(node.store) == FRAGMENTS[:1]


@pytest.mark.parametrize("seed", range(2))
def test_a_swarm_converges_despite_loss_replays_and_churn_and_then_falls_silent(seed):
    simulation = busy_swarm(25, seed, families=1, dials=3)
    assert converge(simulation) is not None, f"seed {seed}"
    simulation.run(10 * HOUR_S)
    traffic = simulation.traffic.total()
    simulation.run(100 * HOUR_S)
    assert simulation.traffic.total() == traffic
