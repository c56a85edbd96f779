"""protocols/vectors/status.json, against the code and against the pages that specify it."""

import json
from dataclasses import fields, replace
from pathlib import Path

import pytest

from gnusnode.base.tenants import Tenant
from gnusnode.fleet.status import messages
from gnusnode.fleet.status.messages import (
    Query,
    Record,
    Records,
    Report,
    RolloutState,
    RosterQuery,
    StatusReply,
)
from gnusnode.fleet.status.service import open_specialists
from gnusnode.swarm.membership.handshake import CLONE_DOMAIN, CloneClaim, Introduction
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.profile import DeviceInfo
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, decode, sign
from tests.support.peer_messages import ALICE, ANNOUNCEMENT, BOB, ENVELOPE

PROTOCOLS = Path(__file__).parents[3] / "protocols"
NONCE = bytes(range(16))
DEVICE = DeviceInfo("0.2.0", "Kassa Zürich", ("north",))
REPORT = Report(DEVICE, "smollm2-360m", 1, (), RolloutState(3, 3, "current"), 60, 9, 1, 250.0, 0.5)
QUERY = Query(NONCE, (ALICE.public_key,), (BOB.public_key,))
REPLY = StatusReply(NONCE, REPORT, (BOB.public_key,), ((bytes(32), 90),))
MESSAGES = {
    type(message).__name__: message
    for message in (
        replace(ANNOUNCEMENT, device=DEVICE),
        Introduction(ENVELOPE, protocols=("clone/1", "status/1"), instance=NONCE),
        CloneClaim(NONCE, sign(ALICE, CLONE_DOMAIN, NONCE)),
        QUERY,
        REPLY,
        messages.Tally(9, 8, 3, 2, 1),
        RosterQuery((BOB.public_key,)),
        Records((Record(ENVELOPE, 90),)),
    )
}


@pytest.fixture(scope="module")
def vectors():
    return json.loads((PROTOCOLS / "vectors/status.json").read_text())


def read(text, kind):
    return decode(bytes.fromhex(text), kind, 10_000)


@pytest.mark.parametrize("kind", MESSAGES)
def test_these_bytes_are_read_as_this_message(vectors, kind):
    assert read(vectors["messages"][kind], type(MESSAGES[kind])) == MESSAGES[kind]


def test_a_reply_is_good_only_for_its_own_query(vectors):
    envelope = read(vectors["signed_reply"], Envelope)
    assert messages.open_reply(envelope, QUERY) == REPLY
    for other in replace(QUERY, nonce=bytes(16)), replace(QUERY, devices=(BOB.public_key,)):
        with pytest.raises(BadPeer):
            messages.open_reply(envelope, other)


def test_a_sealed_specialist_opens_with_its_tenants_key(vectors):
    vector = vectors["sealed_specialist"]
    keys = Keys({"acme": Tenant("acme", "keyed", bytes.fromhex(vector["key"]))})
    report = Report(specialists=(read(vector["bytes"], messages.SealedSpecialist),))
    assert open_specialists(report, keys) == [vector["opened"]]


def test_these_bytes_are_rejected(vectors):
    for vector in vectors["rejected"]:
        with pytest.raises(BadPeer):
            read(vector["bytes"], type(MESSAGES[vector["kind"]]))


def test_the_pages_name_every_field():
    pages = "".join((PROTOCOLS / f"{n}.md").read_text() for n in ("status", "membership"))
    for kind in Introduction, Query, StatusReply, Report, RolloutState, Record, messages.Tally:
        assert [each.name for each in fields(kind) if f"`{each.name}`" not in pages] == []
