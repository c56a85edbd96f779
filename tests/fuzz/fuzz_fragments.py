"""Coverage-guided fuzzing of fragments, from their bytes to a lookup. `pip install atheris` first.

Arguments are libFuzzer's, such as -max_total_time=600. Any error but BadPeer is a change. No
fuzzer guesses a hash or a signature, so each input is tried as it is, and then repaired and signed,
as a hostile member would send it.
"""

import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["gnusnode"]):
    from gnusnode.inference.vtg.peers.fragment import (
        LABEL,
        SHARED_EDGES,
        SIGNATURE_BYTES,
        Fragment,
        FragmentLabel,
        digest_of,
    )
    from gnusnode.inference.vtg.peers.fragment_store import FetchPreferences, FragmentStore
    from gnusnode.inference.vtg.peers.peer_edges import PEER_VISITS_CAP, PeerEdges
    from gnusnode.swarm.protocol.wire import BadPeer
    from gnusnode.swarm.sync.messages import open_fragment, sign_label

import numpy as np

from tests.support.graphs import MODEL, TAG, identity, random_fragment

BUDGET = 20_000
EDGES_AT = LABEL.size + SIGNATURE_BYTES
AUTHORS = [identity(number) for number in range(3)]
HELD = [random_fragment(Random(number), author) for number, author in enumerate(AUTHORS)]


def repaired(data):
    count = (len(data) - EDGES_AT) // SHARED_EDGES.itemsize
    edges = np.frombuffer(data, SHARED_EDGES, count, EDGES_AT)
    author = AUTHORS[data[0] % len(AUTHORS)]
    label = FragmentLabel._make(LABEL.unpack_from(data))
    label = label._replace(origin=author.public_key, length=count, digest=digest_of(edges))
    return Fragment.of(label, sign_label(author, TAG, label), edges).data


def use(fragment):
    store = FragmentStore(FetchPreferences(MODEL), BUDGET)
    store.merge(HELD)
    store.merge([fragment])
    assert store.size <= BUDGET
    peer_edges = PeerEdges(store)
    edges = fragment.edges[:8]
    states = [int(state).to_bytes(8, "little") for state in edges["state"]]
    for state in states:
        visits, followers = peer_edges.get(state)
        assert 0 <= sum(accepts for _, accepts in followers) <= 1.001 * min(visits, PEER_VISITS_CAP)
    peer_edges.audit([[state] for state in states], edges["token"].tolist())


def feed(data):
    for sent in [data, repaired(data)] if len(data) >= EDGES_AT else [data]:
        with suppress(BadPeer):
            use(open_fragment(sent, TAG))


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)  # how numpy reports an overflow or a NaN
    with tempfile.TemporaryDirectory() as corpus:
        for number, length in enumerate((0, 1, 8, 9, 64, 512)):
            seed = random_fragment(Random(number), AUTHORS[0], length=length, wild=number % 2)
            Path(corpus, str(number)).write_bytes(seed.data)
        atheris.Setup([sys.argv[0], "-timeout=5", *sys.argv[1:], corpus], feed)
        atheris.Fuzz()
