"""protocols/vectors/fleet.json and its pages' limits, against the code and their own recipes."""

import hashlib
import json
from pathlib import Path

import msgspec
import pytest

from gnusnode.base.tenants import Tenant
from gnusnode.fleet import examples
from gnusnode.fleet.manifest.document import position
from gnusnode.fleet.manifest.exchange import MANIFEST, Ledger, Update
from gnusnode.swarm.files import exchange as files
from gnusnode.swarm.files.chunked_file import identify
from gnusnode.swarm.protocol.identity import public_key_of
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, decode, encode, verify
from tests.support.manifests import AUTHORITY, OPERATOR

PROTOCOLS = Path(__file__).parents[2] / "protocols"
VECTORS = json.loads((PROTOCOLS / "vectors" / "fleet.json").read_text())
KEYS = Keys({"default": Tenant("default", "keyed", bytes.fromhex(VECTORS["swarm_key"]))})


def read(text, kind=Envelope):
    return decode(bytes.fromhex(text), kind, 10_000)


def test_a_file_is_named_asked_for_and_sealed_as_published():
    vector = VECTORS["files"]
    chunks = [b"a" * files.CHUNK_BYTES, b"bc"]
    id, index = identify(chunks)
    assert msgspec.to_builtins(id) == vector["id"]
    assert index.hex() == vector["index"] == "".join(hashlib.sha256(c).hexdigest() for c in chunks)
    assert encode(files.Open(id.hash, KEYS.tag("default"))).hex() == vector["open"]
    assert read(vector["ask"], files.ChunkRequest) == files.ChunkRequest(1)
    reply = read(vector["reply"], files.ChunkReply)
    assert (files.from_bitmap(reply.held), files.from_bitmap(reply.spare)) == (0b11, 0b10)
    assert KEYS.unseal("default", reply.data, f"files/1 {id.hash} 1".encode()) == b"bc"
    for rejected in vector["rejected_asks"].values():
        with pytest.raises(BadPeer):
            read(rejected, files.ChunkRequest)


def test_the_published_manifest_asks_each_device_what_the_vectors_say():
    vector, ledger = VECTORS["manifest"], Ledger(AUTHORITY, float)
    assert OPERATOR.seed.hex() == VECTORS["operator_seed"]
    assert encode(ledger.update()).hex() == vector["empty_update"]
    assert ledger.hear("peer", read(vector["update"], Update))
    assert encode(ledger.heads[0].envelope).hex() == vector["envelope"]
    for device in vector["devices"]:
        digest = hashlib.sha256(public_key_of(device["peer_id"])).digest()
        assert position(device["peer_id"]) == device["position"] == int.from_bytes(digest[:4])
        plan = ledger.current.plan(device["peer_id"], device["labels"])
        assert (plan.settings, plan.model.name) == (device["settings"], device["model"])
        assert [each.name for each in plan.specialists] == device["specialists"]


@pytest.mark.parametrize("why", VECTORS["manifest"]["rejected"])
def test_the_published_bad_manifests_are_rejected(why):
    envelope = read(VECTORS["manifest"]["rejected"][why])
    with pytest.raises(BadPeer):
        AUTHORITY.open(envelope)


def test_the_published_page_opens_with_the_tenants_key_and_the_operators():
    vector, domain = VECTORS["examples"], "/gnus/gnus/examples/1"
    order = verify(read(vector["ask"], examples.RoutedOrder).order, domain, examples.Order, 256)
    envelope = read(vector["page"])
    page = verify(envelope, f"{domain} {order.nonce.hex()}", examples.Page, 10_000)
    box = KEYS.unseal("default", page.data, order.nonce)
    assert (envelope.signer, OPERATOR.decrypt(box).decode()) == (order.device, vector["lines"])


@pytest.mark.parametrize(
    ("page", "protocol"),
    [("files", files.FILES), ("manifest", MANIFEST), ("manifest", examples.EXAMPLES)],
)
def test_each_page_has_the_limits_as_the_code_has_them(page, protocol):
    text = (PROTOCOLS / f"{page}.md").read_text()
    assert f"| {protocol.max_bytes:,} bytes; {protocol.timeout_s:g} s |" in text
    assert f"| {protocol.max_streams} at once; {protocol.per_minute:,} a minute |" in text
