"""The daemon's life: start, reload and stop."""

import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import psutil
import pytest

from tests.support.daemons import LOOPBACK, eventually, gnusnode

COPY = "Repeat exactly: the quick brown fox jumps over the lazy dog near the river bank."


def reload(daemon, config, expected):
    before = daemon.log.count(expected)
    (daemon.home / "config.toml").write_text(config)
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.log.count(expected) > before)


def text(body):
    return body["choices"][0]["message"]["content"]


def test_a_lone_node_opens_no_port(daemon):
    daemon.chat("Hello", max_tokens=2)
    assert psutil.Process(daemon.process.pid).net_connections("inet") == []
    assert daemon.status()["addresses"] == []


def test_a_second_daemon_is_refused_and_the_first_is_unharmed(daemon):
    second = gnusnode("run", "--home", daemon.home)
    assert second.returncode == 1
    assert "Another gnusnode is using" in second.stderr
    assert text(daemon.chat("Hello", max_tokens=2))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--set=vtg.budget=1", "Did you mean vtg.budget_mb?"),
        ("--model=missing.gguf", "missing.gguf"),
        ("--listen=port 80", "port 80"),
    ],
)
def test_a_mistake_ends_the_start_with_its_cause_and_no_traceback(tmp_path, flag, cause):
    run = gnusnode("run", "--home", tmp_path, "--model=none", flag)
    assert run.returncode == 1
    assert cause in run.stderr
    assert "Traceback" not in run.stderr


def test_identity_and_learning_survive_a_restart_and_a_kill(start_daemon):
    graph_only = {"drafters": ["vtg_lookup"]}
    first = start_daemon({"vtg.flush_s": 0.2})
    eventually(lambda: first.status()["vtg"]["bytes"])

    def teach(question):
        written = first.status()["vtg"]["written_bytes"]
        answer = first.chat(question, gnus=graph_only)
        eventually(lambda: first.status()["vtg"]["written_bytes"] > written)
        return answer

    cold = teach("Describe the sea.")
    teach("Hello")  # A flush has several writes. Once another has come, the first has its edges.
    peer_id = first.status()["peer_id"]
    first.kill()
    second = start_daemon(home=first.home)
    warm = second.chat("Describe the sea.", gnus=graph_only)
    assert second.status()["peer_id"] == peer_id
    assert text(warm) == text(cold)
    assert warm["gnus"]["passes"] < cold["gnus"]["passes"] / 2


def test_reloads_change_the_model_and_safe_mode_and_lose_no_request(
    start_daemon, new_home, model, tmp_path
):
    (tmp_path / "other.gguf").symlink_to(model.path)
    (tmp_path / "broken.gguf").write_bytes(model.path.read_bytes()[:5_000_000])
    home = new_home()
    (home / "config.toml").write_text("model.name = 'smollm2-135m'")
    daemon = start_daemon({"model.name": None}, "--listen", LOOPBACK, home=home)
    expected = text(daemon.chat(COPY, max_tokens=12))
    with ThreadPoolExecutor(1) as pool:
        answers = [pool.submit(daemon.chat, COPY, max_tokens=12) for _ in range(12)]
        reload(daemon, f"model.name = '{tmp_path}/other.gguf'", "] ready")
        assert daemon.status()["model"]["name"] == "other"
        reload(daemon, f"model.name = '{tmp_path}/broken.gguf'", "reload refused")
        reload(daemon, f"model.name = '{tmp_path}/other.gguf'\nswarm.name = '?'", "] ready")
        assert {text(answer.result()) for answer in answers} == {expected}
    assert daemon.status()["swarm"]["name"] == "gnus"
    reload(daemon, f"safe_mode = true\nmodel.name = '{tmp_path}/other.gguf'", "] ready")
    edges = daemon.status()["vtg"]["edges"]
    assert daemon.chat("Count to nine.", max_tokens=12)["gnus"]["drafted"] == 0
    assert (daemon.status()["vtg"]["edges"], daemon.status()["addresses"]) == (edges, [])


def test_reloads_serve_new_requests_at_once_and_finish_the_answers_under_way(
    start_daemon, tmp_path
):
    """A dry run holds each long answer until the reloads are over, and then has it repaired."""
    started, gate = tmp_path / "started", tmp_path / "gate"
    waits = f"echo >> {started}; until [ -e {gate} ]; do sleep 0.05; done; exit 1"
    dry_run = json.dumps(["sh", "-c", f"[ -e {gate} ] || {{ {waits}; }}"])
    (key := tmp_path / "swarm.key").write_text("ab" * 32)
    slow = {"verify.dry_runs.ping": dry_run, "verify.command_timeout_s": 200}
    worker = start_daemon(
        slow | {"swarm.key_file": key, "swarm.serve_others": True}, "--listen", LOOPBACK
    )
    front = start_daemon(
        {"model.name": "none", "swarm.key_file": key, "swarm.route": "swarm"},
        "--bootstrap",
        worker.address,
    )
    eventually(lambda: front.status()["peers"])
    ping = {"name": "ping", "parameters": {"type": "object", "properties": {}}}
    long = {"tools": [{"type": "function", "function": ping}], "tool_choice": "required"}
    with ThreadPoolExecutor(2) as pool:
        try:
            answers = []
            for node in worker, front:
                answers.append(
                    pool.submit(node.chat, "Ping.", gnus={"on_failure": "repair"}, **long)
                )
                eventually(lambda: started.exists() and started.stat().st_size == len(answers))
            reload(front, "vtg.half_life = 9", "] ready")
            reload(worker, "engine.speculation = 'off'", "] ready")
            assert worker.chat(COPY, max_tokens=12)["gnus"]["drafted"] == 0
            reload(worker, "engine.slots = 3", "] ready")
            assert worker.status()["profile"]["slots"] == 3
            assert text(front.chat("Hello", max_tokens=2))
            assert not any(answer.done() for answer in answers)
        finally:
            gate.touch()
        for answer in answers:
            assert answer.result()["choices"][0]["finish_reason"] == "tool_calls"
    assert answers[0].result()["gnus"]["repairs"] == 1
    reload(worker, "model.top_k = 5", "] ready")  # which waits until the old model has been closed
    assert text(worker.chat("Hello", max_tokens=2))


def test_a_refused_reload_changes_nothing_and_a_lost_key_file_does_not_end_the_node(
    start_daemon, new_home
):
    def knows(name):
        return daemon.http.get(f"/v1/models/{name}").status_code == 200

    home, keyed = new_home(), "tenants.acme.key_file = 'acme.key'\n"
    (home / "acme.key").write_text("ab" * 32)
    (home / "config.toml").write_text(keyed)
    daemon = start_daemon({"model.name": "none"}, home=home)
    reload(daemon, keyed + "api.aliases = ['kept']", "reloaded")
    reload(daemon, keyed + "api.aliases = ['lost']\nswarm.listen = ['port 80']", "] ready")
    assert knows("kept") and not knows("lost")
    (home / "acme.key").unlink()
    reload(daemon, keyed + "api.aliases = ['lost']\nsafe_mode = true", "reload refused")
    assert knows("kept") and not knows("lost")
    assert daemon.stop() == 0


def test_a_tenant_that_is_forgotten_during_a_reload_stays_forgotten(start_daemon):
    daemon = start_daemon()
    daemon.chat("Describe the sea.")
    eventually(lambda: daemon.status()["vtg"]["edges"])
    (daemon.home / "config.toml").write_text("vtg.half_life = 9")
    (costs := daemon.home / "costs.json").unlink(missing_ok=True)
    os.mkfifo(costs)  # The new services read it after the shard, and wait there.
    daemon.process.send_signal(signal.SIGHUP)
    with ThreadPoolExecutor(1) as pool:
        with costs.open("w"):
            forget = pool.submit(
                daemon.http.post, "/gnus/v1/vtg/forget", json={"tenant": "default"}
            )
            wait([forget], timeout=0.5)
        assert forget.result().status_code == 200
    eventually(lambda: daemon.log.count("] ready") == 2)
    assert daemon.status()["vtg"]["edges"] == 0


def test_config_shows_the_port_in_effect_after_a_reload(start_daemon, new_home):
    def shown(*flags):
        return gnusnode("config", "--home", home, *flags, check=True).stdout

    home = new_home()
    (home / "config.toml").write_text("api.port = 0")
    daemon = start_daemon({"model.name": "none"}, home=home)
    reload(daemon, "api = {port = 1, socket = 'elsewhere', max_tokens = 7}", "reloaded")
    reload(daemon, "api.max_tokens = 8\nswarm.key_file = 'missing.key'", "reload refused")
    settings = json.loads(shown("--json"))
    source = str(home / "config.toml")
    assert settings["api.port"] == {"value": 0, "source": source, "after_restart": 1}
    assert settings["api.socket"]["value"] is settings["swarm.key_file"]["value"] is None
    assert settings["api.max_tokens"] == {"value": 7, "source": source}
    assert re.search(r"api.port +\S+, until a restart +0", shown())
    assert httpx.get(f"{daemon.url}/v1/models", trust_env=False).status_code == 200


def test_a_refused_reload_leaves_the_log_as_it_was(start_daemon):
    daemon = start_daemon({"model.name": "none"})
    reload(daemon, "log.format = 'json'\nswarm.key_file = 'missing.key'", "reload refused")
    assert daemon.stop() == 0
    assert not [line for line in daemon.log.splitlines() if line.startswith("{")]


def test_a_reload_takes_up_a_key_file_that_was_replaced(start_daemon, tmp_path):
    (key := tmp_path / "swarm.key").write_text("ab" * 32)
    daemon = start_daemon({"model.name": "none", "swarm.key_file": key}, "--listen", LOOPBACK)
    key.write_text("cd" * 32)
    reload(daemon, "", "] ready")
    assert daemon.http.post("/gnus/v1/swarm/invite", json={}).json()["key"] == "cd" * 32


def test_systemd_hears_of_readiness_health_and_a_stop_that_finishes_requests(
    start_daemon, tmp_path
):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, ThreadPoolExecutor(1) as pool:
        manager.bind(f"\0gnusnode-{tmp_path.name}")
        manager.settimeout(60)
        env = {"NOTIFY_SOCKET": f"@gnusnode-{tmp_path.name}", "WATCHDOG_USEC": "9000000"}
        daemon = start_daemon(env=env, wait=False)
        heard = iter(lambda: manager.recv(256).split()[0], None)
        assert next(heard) == b"WATCHDOG=1"
        assert b"READY=1" in heard
        answer = pool.submit(daemon.chat, "Write a long story.", max_tokens=60)
        eventually(lambda: daemon.status()["engine"]["running"])
        assert daemon.stop() == 0
        assert b"STOPPING=1" in heard
    assert text(answer.result())
    assert not daemon.socket.exists()
