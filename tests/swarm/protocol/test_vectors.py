"""protocols/vectors/core.json, against the code and against protocols/README.md's own recipes."""

import hashlib
import importlib
import json
import pkgutil
from pathlib import Path

import msgspec
import pytest
from nacl.signing import VerifyKey

from gnusnode import swarm
from gnusnode.base.home import Home
from gnusnode.base.tenants import Tenant
from gnusnode.swarm.membership.handshake import HELLO
from gnusnode.swarm.membership.operators import Operators, lasting_half
from gnusnode.swarm.membership.revocation import RevocationStore
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.keys import Keys, prove
from gnusnode.swarm.protocol.network import GossipTopic, StreamProtocol
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, decode, encode, sign
from tests.support.peer_messages import ALICE, BOB, BODY, MESSAGES

PROTOCOLS = Path(__file__).parents[3] / "protocols"
VECTORS = json.loads((PROTOCOLS / "vectors" / "core.json").read_text())
KINDS = {type(message).__name__: message for message in MESSAGES}
KINDS["Decree"] = KINDS.pop("Revocation")  # its name in the vectors
unhex = bytes.fromhex


def derive(key, purpose, data, size):
    return hashlib.blake2b(purpose + b"\0" + data, key=key, digest_size=size).digest()


def test_identities():
    for vector in VECTORS["identities"]:
        identity = Identity(unhex(vector["seed"]))
        assert identity.public_key.hex() == vector["public_key"]
        assert identity.peer_id == vector["peer_id"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_message_has_these_bytes(kind):
    data, message = unhex(VECTORS["messages"][kind]), KINDS[kind]
    assert encode(message) == data and decode(data, type(message), len(data)) == message


@pytest.mark.parametrize("vector", VECTORS["rejected"], ids=lambda vector: vector["why"])
def test_these_bytes_are_rejected(vector):
    with pytest.raises(BadPeer):
        decode(unhex(vector["bytes"]), type(KINDS[vector["kind"]]), 10_000)


def test_an_envelope_is_signed_as_the_text_says():
    vector = VECTORS["envelope"]
    envelope = msgspec.msgpack.decode(unhex(vector["bytes"]))
    signed = b"gnus signed\0%s\0%s%s" % (
        vector["domain"].encode(),
        envelope["sequence"].to_bytes(8, "big"),
        envelope["body"],
    )
    assert signed.hex() == vector["signed_bytes"]
    VerifyKey(envelope["key"]).verify(signed, envelope["signature"])
    assert encode(sign(ALICE, vector["domain"], BODY, 7)).hex() == vector["bytes"]


def test_keys_are_derived_as_the_text_says():
    vector = VECTORS["keys"]
    key, name, pair = unhex(vector["key"]), vector["tenant"], (ALICE.peer_id, BOB.peer_id)
    keys = Keys({name: Tenant(name, "keyed", key)}, key)
    salt = hashlib.blake2b(name.encode(), key=key[:16], digest_size=32).digest()
    assert keys.tag(name) == derive(salt, b"tag", b"", 8) == unhex(vector["tag"])
    proof = derive(key, b"proof", "\0".join([*pair, f"tenant {name}"]).encode(), 16)
    assert keys.proofs(*pair) == (proof,) == (unhex(vector["tenant_proof"]),)
    assert prove(key[:16], "kin gnus", *pair).hex() == vector["kinship"]
    assert prove(key, "member gnus", *pair).hex() == vector["membership"]
    assert keys.unseal(name, unhex(vector["sealed"]), b"context") == b"plain"


def test_a_revocation_gives_a_kept_device_these_keys(tmp_path):
    vector = VECTORS["decree"]
    key, operator = unhex(vector["key_before"]), Identity(unhex(vector["operator_seed"]))
    assert key[:16] == lasting_half(operator.public_key)
    assert key[:16] == derive(operator.public_key, b"operator", b"", 16)
    keys = Keys({}, key)
    RevocationStore(Home(tmp_path), ALICE, keys).adopt(
        decode(unhex(vector["bytes"]), Envelope, 10_000)
    )
    after = key[:16] + derive(unhex(vector["secret"]), b"rotate", key[:16], 16)
    assert keys.swarm_key == after == unhex(vector["key_after"])


def test_an_appointment_names_the_next_key_and_upholds_the_revocation():
    vector, decree = VECTORS["appointment"], VECTORS["decree"]
    first = Operators(unhex(decree["key_before"])[:16])
    link, revocation = (decode(unhex(each["bytes"]), Envelope, 10_000) for each in (vector, decree))
    body = {"keys": [unhex(vector["key"])], "upheld": [hashlib.sha256(encode(revocation)).digest()]}
    assert msgspec.msgpack.decode(link.body) == body
    after = first.extended([link])
    assert after.accepts(revocation) and not after.may_sign(revocation.key)
    assert after.may_sign(unhex(vector["key"]))


def channels():
    for module in pkgutil.walk_packages(swarm.__path__, "gnusnode.swarm."):
        found = vars(importlib.import_module(module.name)).values()
        yield from (each for each in found if isinstance(each, GossipTopic | StreamProtocol))


def test_the_table_of_limits_has_every_topic_and_stream_as_the_code_has_it():
    page = (PROTOCOLS / "README.md").read_text()
    for each in set(channels()):
        rate = "" if each is HELLO else f" {each.per_minute:,}"
        if isinstance(each, GossipTopic):
            assert f"| `{each.name}` | topic | {each.max_bytes:,} |{rate} | | |" in page
        else:
            rest = f"{rate} | {each.max_streams} | {each.timeout_s:g} |"
            assert f"| `{each.name}` | stream | {each.max_bytes:,} |{rest}" in page
