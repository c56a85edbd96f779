import json
from unittest.mock import Mock

from typer.testing import CliRunner

from gnusnode.cli.commands import train
from tests.support.daemons import LOOPBACK, TEST_SETTINGS, eventually, gnusnode
from tests.support.trained_heads import TRAINING_REQUESTS, code

SETS = [f"--set={key}={value}" for key, value in TEST_SETTINGS.items()]


def test_a_node_serves_past_a_damaged_head_and_gives_its_fleet_one_from_its_traffic(
    start_daemon, new_home, tmp_path
):
    home = new_home()
    damaged = home / "heads" / "default" / "micro_diffusion.general.safetensors"
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(b"not a head")
    (tmp_path / "key").write_text("ab" * 32)
    keyed = {"swarm.key_file": tmp_path / "key"}
    node = start_daemon(keyed, "--listen", LOOPBACK, home=home)
    idle = start_daemon(keyed, "--bootstrap", node.address)
    assert str(damaged) in node.log
    assert "frozen_micro_mtp" not in node.status()["profile"]["drafter_backends"]
    for given in TRAINING_REQUESTS[:8]:
        node.chat(given["messages"], gnus={"verify": []})

    flags = "--traffic", "--publish", "--drafter=frozen_micro_mtp"
    trained = gnusnode("train", *flags, "--home", home, *SETS)
    assert "Installed." in trained.stdout, trained.stdout + trained.stderr

    backends = node.status()["profile"]["drafter_backends"]
    assert "frozen_micro_mtp" in backends
    assert "micro_diffusion" not in backends
    answer = node.chat(code("joins")["messages"], gnus={"drafters": ["frozen_micro_mtp"]})
    assert answer["gnus"]["by_drafter"]["frozen_micro_mtp"]["accepted"] > 0
    listed = json.loads(gnusnode("train", "list", "--json", "--home", home).stdout)
    assert [head["name"] for head in listed["heads"]] == ["frozen_micro_mtp.general"]
    assert damaged.with_name(damaged.name + ".damaged").exists()
    assert not (damaged.parent / "training").exists()
    eventually(lambda: "frozen_micro_mtp" in idle.status()["profile"]["drafter_backends"])


def test_a_node_in_no_swarm_refuses_to_publish_before_anything_is_trained(daemon):
    for words in ["--publish"], ["publish", "frozen_micro_mtp.general"]:
        alone = gnusnode("train", *words, "--home", daemon.home)
        assert alone.returncode == 1
        assert "no swarm" in alone.stderr


def test_a_head_that_the_node_did_not_load_is_not_published_by_its_name(monkeypatch, tmp_path):
    node = Mock(return_value={"hash": "ab", "audience": "all"})
    monkeypatch.setattr(train, "call", node)
    monkeypatch.setattr(train, "_run", lambda *_: [("refused", False), ("loaded", True)])
    result = CliRunner().invoke(train.app, ["--publish", "--home", str(tmp_path)])
    sent = [each.args[2]["name"] for each in node.mock_calls if each.args[1] == "heads/publish"]
    assert sent == ["loaded"]
    assert "did not load it: refused" in str(result.exception)


def test_a_mistake_is_named_without_a_traceback(tmp_path):
    failed = gnusnode("train", "--role", "poet", "--home", tmp_path)
    assert failed.returncode == 1
    assert failed.stderr.startswith("gnusnode: --role must be one of formatter")


def test_a_tenant_named_too_early_does_not_publish_the_default_tenants_head():
    failed = gnusnode("train", "--tenant", "other", "publish", "frozen_micro_mtp.general")
    assert "after `publish`" in failed.stderr
