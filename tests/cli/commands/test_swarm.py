"""`gnusnode swarm` and `gnusnode peers`, against real daemons with no model."""

import json
import re
import shutil

import pytest
from typer.testing import CliRunner

from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.cli.app import app
from gnusnode.swarm.protocol.identity import load_identity
from tests.support.daemons import LOOPBACK, eventually
from tests.support.homes import FIXTURES, unpack
from tests.support.peer_messages import ALICE

NO_MODEL = {"model.name": "none"}


def gnusnode(*arguments):
    """In this process, since each new one would spend longer importing than working."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_init_makes_private_keys_and_never_overwrites_them(tmp_path):
    gnusnode("swarm", "init", "--home", tmp_path)
    keys = {path: path.read_text() for path in tmp_path.glob("*.key")}
    assert len(keys) == 2
    for path, text in keys.items():
        assert re.fullmatch(r"[0-9a-f]{64}\n", text) and path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(GnusError, match="never overwritten"):
        gnusnode("swarm", "init", "--home", tmp_path)
    assert keys == {path: path.read_text() for path in tmp_path.glob("*.key")}


def test_a_device_is_invited_listed_cloned_and_revoked(tmp_path, start_daemon):
    gnusnode("swarm", "init", "--home", tmp_path)
    key_file, operator_key = tmp_path / "swarm.key", tmp_path / "swarm.operator.key"
    hub = start_daemon(NO_MODEL | {"swarm.key_file": key_file}, "--listen", LOOPBACK)

    def on_hub(*arguments):
        return gnusnode(*arguments, "--home", hub.home)

    def invite(name, home=None):
        invitation = json.loads(on_hub("swarm", "invite", "--json"))
        (tmp_path / name).write_text(invitation["key"])
        settings = NO_MODEL | {"swarm.key_file": tmp_path / name, "node.name": "Till 7"}
        device = start_daemon(settings, "--bootstrap", invitation["bootstrap"][0], home=home)
        eventually(lambda: device.status()["peers"])
        return device

    def fleet():
        devices = json.loads(on_hub("fleet", "status", "--json"))["devices"]
        return {each["peer_id"]: each for each in devices}

    stolen = invite("first.key")
    stolen_id = stolen.status()["peer_id"]
    assert re.search(rf"{stolen_id} +Till 7 .* 0\.20 +default", on_hub("peers"))
    assert stolen.http.post("/v1/chat/completions", json={}).is_error
    assert re.search(rf"Till 7 +online .* 1 +1 +- +- +{stolen_id}", on_hub("fleet", "status"))

    assert f"--bootstrap {hub.address}" in on_hub("swarm", "invite")

    with pytest.raises(GnusError, match="not this swarm's operator key"):
        on_hub("swarm", "revoke", stolen_id, "--operator-key", key_file)
    with pytest.raises(GnusError, match="No device is named 'till 8'"):
        on_hub("swarm", "revoke", "till 8", "--operator-key", operator_key)
    (inventory := tmp_path / "inventory").write_text(f"kiosk {ALICE.peer_id}\nvan {stolen_id}\n")
    flags = "--operator-key", operator_key, "--only", inventory
    listing = on_hub("swarm", "revoke", "till 7", *flags)
    assert set(re.findall(r"keep +(\w+)", listing)) == {ALICE.peer_id, hub.status()["peer_id"]}
    eventually(lambda: "revoked this node" in str(stolen.status()["swarm"]))
    assert "revoked this node" in gnusnode("peers", "--home", stolen.home)
    assert (fleet()[stolen_id]["name"], fleet()[stolen_id]["state"]) == ("Till 7", "revoked")

    later = invite("second.key")
    assert (tmp_path / "second.key").read_text() != (tmp_path / "first.key").read_text()
    assert [peer["peer_id"] for peer in hub.status()["peers"]] == [later.status()["peer_id"]]

    shutil.copytree(later.home, tmp_path / "clone", ignore=shutil.ignore_patterns("*.sock"))
    invite("second.key", tmp_path / "clone")
    eventually(lambda: sum(each["online"] for each in fleet().values()) == 3)
    with pytest.raises(GnusError, match="2 devices are named 'Till 7'"):
        on_hub("swarm", "revoke", "Till 7", "--operator-key", operator_key)


def test_reset_leaves_a_home_that_each_copy_makes_its_own(tmp_path):
    home, _ = unpack(FIXTURES / "home-0.1.0.tar.gz", tmp_path)
    before, files = load_identity(Home(home)), set(home.rglob("*"))
    with Home(home).lock(), pytest.raises(GnusError, match="Stop it"):
        gnusnode("reset", "--home", home)
    gnusnode("reset", "--home", home)
    removed = {path.name for path in files - set(home.rglob("*"))}
    assert removed == {"identity.json", "sequence.json", "traffic.json"}
    assert load_identity(Home(home)) != before


@pytest.mark.parametrize("key_file", ["home/swarm.key", "etc/shop.key"])
def test_reset_refuses_while_the_operators_key_would_be_in_every_copy(tmp_path, key_file):
    (home := tmp_path / "home").mkdir()
    (home / "config.toml").write_text(f'[swarm]\nkey_file = "../{key_file}"\n')
    gnusnode("swarm", "init", "--key-file", tmp_path / key_file)
    identity = load_identity(Home(home))
    with pytest.raises(GnusError, match=r"operator\.key off this device"):
        gnusnode("reset", "--home", home)
    assert load_identity(Home(home)) == identity
    (tmp_path / key_file).with_suffix(".operator.key").unlink()
    gnusnode("reset", "--home", home)
    assert load_identity(Home(home)) != identity


def test_a_mistyped_peer_id_is_named(tmp_path):
    with pytest.raises(GnusError, match="'12D3oops' is not a peer id"):
        gnusnode("swarm", "revoke", "12D3oops", "--operator-key", tmp_path / "key")


def test_a_lone_node_says_that_it_is_in_no_swarm(daemon):
    assert "in no swarm" in gnusnode("peers", "--home", daemon.home)
    assert "1 device: 1 online" in gnusnode("fleet", "status", "--home", daemon.home)
    with pytest.raises(GnusError, match="in no swarm"):
        gnusnode("swarm", "invite", "--home", daemon.home)
