import pytest

from gnusnode.base.tenants import Tenant
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.wire import BadPeer

ACME = Tenant("acme", "keyed", bytes(range(32)))
OTHER_ACME = Tenant("acme", "keyed", bytes(range(1, 33)))
OPEN = Tenant("open", "public", bytes(32))
HOME = Tenant("home", "private", bytes(range(2, 34)))


def keys(*tenants, secret=None):
    made = Keys({each.name: each for each in tenants})
    made.secret = secret
    return made


def test_sealed_data_opens_only_with_the_same_key_and_context():
    sealed = keys(ACME).seal("acme", b"tokens", b"header")
    assert b"tokens" not in sealed
    assert keys(ACME).unseal("acme", sealed, b"header") == b"tokens"
    for holder, data, context in [
        (keys(OTHER_ACME), sealed, b"header"),
        (keys(ACME, secret=bytes(32)), sealed, b"header"),
        (keys(ACME), sealed, b"another"),
        (keys(ACME), sealed[:5], b"header"),
    ]:
        with pytest.raises(BadPeer):
            holder.unseal("acme", data, context)


def test_a_proof_is_good_only_for_its_tenant_and_its_two_peers():
    proofs = keys(ACME, OPEN, HOME).proofs("a", "b")
    assert keys(ACME, OPEN, HOME).proved(proofs, "a", "b") == {"acme", "open"}
    assert keys(OTHER_ACME, OPEN).proved(proofs, "a", "b") == {"open"}
    assert not keys(ACME).proved(proofs, "b", "a")
    assert not keys(ACME).proved(proofs, "c", "b")


def test_a_revocation_changes_proofs_but_not_tags_or_public_tenants():
    before, after = keys(ACME, OPEN), keys(ACME, OPEN, secret=bytes(32))
    assert after.proved(before.proofs("a", "b"), "a", "b") == {"open"}
    assert after.tenant_tagged(before.tag("acme")) == "acme"
    assert keys(OTHER_ACME).tenant_tagged(before.tag("acme")) is None
