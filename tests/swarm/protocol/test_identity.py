import json
import subprocess
import sys

import pytest

from gnusnode.base.errors import StorageError
from gnusnode.base.home import Home
from gnusnode.swarm.protocol.identity import Identity, encrypt_for, load_identity, public_key_of


def test_a_home_keeps_its_identity_in_a_private_file(tmp_path):
    assert load_identity(Home(tmp_path)) == load_identity(Home(tmp_path))
    assert (tmp_path / "identity.json").stat().st_mode & 0o777 == 0o600


def test_the_peer_id_is_the_one_that_libp2p_derives():
    from libp2p.crypto.ed25519 import create_new_key_pair
    from libp2p.peer.id import ID

    identity = Identity(bytes(range(32)))
    assert identity.peer_id == str(ID.from_pubkey(create_new_key_pair(identity.seed).public_key))
    assert public_key_of(identity.peer_id) == identity.public_key


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda stored: "", "damaged"),
        (lambda stored: "[]", "damaged"),
        (lambda stored: json.dumps(stored | {"seed": "00" * 32}), "damaged"),
        (lambda stored: json.dumps(stored | {"seed": "00"}), "damaged"),
        (lambda stored: json.dumps(stored | {"format": 2}), "newer"),
    ],
)
def test_an_unreadable_identity_is_reported_and_left_alone(tmp_path, change, cause):
    load_identity(Home(tmp_path))
    path = tmp_path / "identity.json"
    path.write_text(changed := change(json.loads(path.read_text())))
    with pytest.raises(StorageError, match=cause):
        load_identity(Home(tmp_path))
    assert path.read_text() == changed


def test_only_the_addressee_can_decrypt():
    addressee = Identity()
    box = encrypt_for(addressee.public_key, b"secret")
    assert addressee.decrypt(box) == b"secret"
    assert Identity().decrypt(box) is None


def test_a_lone_node_never_imports_libp2p(tmp_path):
    program = """
import pathlib, sys, trio
from gnusnode.base.home import Home
from gnusnode.swarm.swarm import Identity, Profile, Swarm, SwarmSettings
swarm = Swarm(Home(pathlib.Path(sys.argv[1])), SwarmSettings(), Identity(), {}, Profile)
trio.run(swarm.run)
assert swarm.status()["addresses"] == [] and "libp2p" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
