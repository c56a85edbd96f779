"""protocols/vectors/sync.json against the code, and against protocols/sync.md read literally."""

import hashlib
import json
import struct
from dataclasses import asdict
from pathlib import Path

import pytest
from nacl.signing import SigningKey

from gnusnode.base.tenants import Tenant
from gnusnode.inference.vtg.states import HomeStates, SharedStates, family_tag
from gnusnode.inference.vtg.types import Anchor, EdgeKind, GraphScope
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.wire import BadPeer, decode, encode
from gnusnode.swarm.sync import messages
from gnusnode.swarm.sync.messages import MAX_FRAME, Notice, Sealed, SealedChannel, open_fragment

VECTORS = json.loads((Path(__file__).parents[3] / "protocols/vectors/sync.json").read_text())
TENANT = Tenant(VECTORS["tenant"], "keyed", bytes.fromhex(VECTORS["tenant_key"]))
KEYS = Keys({TENANT.name: TENANT})
SALT, TAG, MODEL = (bytes.fromhex(VECTORS[name]) for name in ("salt", "tag", "model"))


def h(size, data, **options):
    return hashlib.blake2b(data, digest_size=size, **options).digest()


def test_salt_tag_model_and_family_match_the_vectors():
    assert SALT == TENANT.salt == h(32, TENANT.name.encode(), key=TENANT.key[:16])
    assert TAG == KEYS.tag(TENANT.name) == h(8, b"tag\0", key=SALT)
    assert h(8, bytes.fromhex(VECTORS["fingerprint"])) == MODEL
    assert family_tag(VECTORS["family_name"]) == VECTORS["family"]


def test_states_match_the_vectors():
    given = VECTORS["position"]
    anchor = Anchor(EdgeKind(given["anchor_kind"]), given["anchor_label"])
    topic = GraphScope(TENANT.name, VECTORS["family_name"], "code", (anchor,))
    tokens = given["prompt"] + given["answer"]
    states = HomeStates(SALT, MODEL, topic, len(given["prompt"])).before(tokens, len(tokens))
    assert {state.hex() for state in states} == {each["state"] for each in given["states"]}
    for each in given["states"]:
        recent = (given["answer"] if each["kind"] else tokens)[-each["depth"] :]
        prefix = MODEL + bytes([each["kind"], each["depth"]]) + h(8, each["label"].encode())
        data = prefix + struct.pack(f"<{len(recent)}I", *recent)
        assert h(8, data, key=SALT, person=b"gnus.state.1").hex() == each["state"]


def test_shared_states_match_the_vectors():
    given = VECTORS["shared_position"]
    topic = GraphScope(TENANT.name, "", "code", shared_family=VECTORS["family_name"])
    tokens, start = given["prompt"] + given["answer"], len(given["prompt"])
    copied = {start + at for at in given["copied"]}
    states = SharedStates(SALT, MODEL, topic, start).before(tokens, len(tokens), copied)
    assert [state.hex() for state in states] == [each["state"] for each in given["states"]]
    for each in given["states"]:
        recent = given["tokens"][-each["depth"] :]
        prefix = MODEL + bytes([0, each["depth"]]) + h(8, each["label"].encode())
        data = prefix + struct.pack(f"<{len(recent)}I", *recent)
        assert h(8, data, key=SALT, person=b"gnus.state.1").hex() == each["state"]


def test_a_fragment_matches_the_vectors():
    given, key = VECTORS["fragment"], SigningKey(bytes.fromhex(VECTORS["origin_seed"]))
    edges = b"".join(
        bytes.fromhex(state) + struct.pack("<IHHB", *rest) for state, *rest in given["edges"]
    )
    counts = (given["bucket"], given["sequence"], len(given["edges"]), given["extent"])
    label = bytes(key.verify_key) + MODEL + struct.pack("<IBQHH", VECTORS["family"], *counts)
    label += bytes.fromhex(given["traits"]) + h(16, edges)
    data = label + key.sign(b"gnus fragment 1\0" + TAG + label).signature + edges
    assert data.hex() == given["bytes"]
    assert open_fragment(data, TAG).label.sequence == given["sequence"]
    assert h(8, label).hex() == VECTORS["messages"]["Notice"]["fields"]["summary"]


@pytest.mark.parametrize("defect", VECTORS["rejected_fragments"])
def test_a_malformed_fragment_is_rejected(defect):
    with pytest.raises(BadPeer):
        open_fragment(bytes.fromhex(VECTORS["rejected_fragments"][defect]), TAG)


@pytest.mark.parametrize("name", VECTORS["messages"])
def test_a_message_round_trips(name):
    given = VECTORS["messages"][name]
    message = decode(bytes.fromhex(given["bytes"]), getattr(messages, name), MAX_FRAME)
    assert json.loads(json.dumps(asdict(message), default=bytes.hex)) == given["fields"]
    assert encode(message).hex() == given["bytes"]


def test_a_sealed_notice_opens():
    given = VECTORS["sealed_notice"]
    sealed = decode(bytes.fromhex(given["bytes"]), Sealed, MAX_FRAME)
    notice = SealedChannel(KEYS, TENANT.name, given["receiver"], given["sender"]).open(
        sealed, Notice
    )
    assert encode(notice).hex() == VECTORS["messages"]["Notice"]["bytes"]
