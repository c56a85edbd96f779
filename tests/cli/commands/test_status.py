import json
import os
import subprocess

from gnusnode.base.home import Home
from gnusnode.cli import client, status_text
from tests.support.daemons import gnusnode

HEAVY = ("numpy", "libp2p", "llama_cpp", "httpx2", "openai", "starlette", "typer")


def test_status_is_readable_and_imports_nothing_heavy(daemon):
    family = daemon.chat("Hello", max_tokens=2)["gnus"]["family"]
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = gnusnode("status", "--home", daemon.home, env=env)
    for fact in "smollm2-135m", daemon.status()["peer_id"], family, "plain decoding", "alone":
        assert fact in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "http.client" in imported
    assert imported.isdisjoint(HEAVY)


def test_json_is_the_daemons_own_status(daemon):
    status = json.loads(gnusnode("status", "--home", daemon.home, "--json").stdout)
    assert status["profile"] == daemon.status()["profile"]


def test_with_no_daemon_it_says_how_to_start_one(tmp_path):
    result = gnusnode("status", "--home", tmp_path)
    assert result.returncode == 1
    assert f"No node at {tmp_path}" in result.stderr and "gnusnode run" in result.stderr


def test_a_mistaken_option_is_named():
    for mistake in "--hom", "--home":
        result = gnusnode("status", mistake)
        assert result.returncode == 2 and mistake in result.stderr


def test_the_system_services_socket_is_found_unless_a_home_was_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "SYSTEM_SOCKET", tmp_path / "system.sock")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("GNUSNODE_HOME", raising=False)
    assert client.find_socket(Home.find()) == tmp_path / "system.sock"
    assert client.find_socket(Home(tmp_path)) == Home(tmp_path).socket


def test_a_reader_that_stops_early_gets_no_traceback(daemon):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*daemon.program, "status", "--home", daemon.home]
    with open(writer, "wb") as closed:
        run = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE)
    assert (run.returncode, run.stderr) == (1, b"")


def test_each_label_heads_one_run_of_rows(daemon, monkeypatch, capsys):
    daemon.chat("Hello", max_tokens=2)
    report = daemon.status()
    report["traffic"]["clock"] |= {"decode_ms": 900, "saved_ms": 500, "speed": 1.5}
    monkeypatch.setattr(status_text, "get", lambda *_: report)
    status_text.print_status(daemon.home, as_json=False)
    labels = [line[:10].strip() for line in capsys.readouterr().out.splitlines()]
    assert labels.count("Decoding") == labels.count("Gain") == 1
