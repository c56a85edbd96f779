import os
import shutil
import socket
import subprocess
from pathlib import Path

import llama_cpp
import pytest

from gnusnode.base.home import Home
from gnusnode.cli.doctor_checks import run_checks
from gnusnode.swarm.protocol.identity import load_identity
from tests.support.daemons import gnusnode


def findings(home, *settings):
    found = run_checks(Home(home), ["model.name=smollm2-135m", *settings])
    return "\n".join(f"{finding.level} {subject}: {finding.text}" for subject, finding in found)


def test_a_healthy_daemon_passes_every_check(daemon):
    run = gnusnode("doctor", "--home", daemon.home)
    assert run.returncode == 0
    assert "smollm2-135m is loaded" in run.stdout


def test_a_failed_check_fails_the_command(tmp_path):
    assert gnusnode("doctor", "--home", tmp_path, "--set=model.thread=1").returncode == 1


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("model.thread=1", "Did you mean model.threads?"),
        ("model.threads=256", "warn CPU: 256 threads"),
        ("model.budget_mb=50", "over model.budget_mb"),
        ("model.name=smollm2-135m:q5_0_l", "Run `gnusnode model pull smollm2-135m:q5_0_l`"),
        ("swarm.key_file=missing.key", "fail Permissions: Cannot read the key file"),
    ],
)
def test_each_fault_comes_with_its_fix(tmp_path, model, setting, expected):
    assert expected not in findings(tmp_path)
    assert expected in findings(tmp_path, setting)


def test_a_key_that_others_can_read_is_named(tmp_path):
    key = tmp_path / "swarm.key"
    key.write_text("ab" * 32)
    key.chmod(0o644)
    assert f"chmod o= {key}" in findings(tmp_path, f"swarm.key_file={key}")


def test_each_bootstrap_peer_is_tried(tmp_path):
    peer_id = load_identity(Home(tmp_path)).peer_id
    with socket.create_server(("127.0.0.1", 0)) as up, socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        live, dead = (f"/ip4/127.0.0.1/tcp/{s.getsockname()[1]}/p2p/{peer_id}" for s in (up, down))
        report = findings(tmp_path, f"swarm.bootstrap={live},{dead}")
    assert f"ok Bootstrap: {live}" in report
    assert f"fail Bootstrap: {dead}: Connection refused" in report


@pytest.mark.parametrize(
    ("dies", "code", "expected"),
    [(False, 0, "built for one CPU"), (True, 1, "built for a newer CPU")],
)
def test_a_llama_cpp_that_was_built_for_one_cpu_does_not_pass(
    tmp_path, model, dies, code, expected
):
    assert "ok llama.cpp" in findings(tmp_path)
    installed, folder = Path(llama_cpp.__file__).parent / "lib", tmp_path / "lib"
    shutil.copytree(installed, folder, ignore=shutil.ignore_patterns("libggml-cpu-*"))
    backend = folder / "libggml-cpu.so"
    if dies:
        illegal = 'void ggml_backend_init(void) { __asm__(".long 0x0b0f"); }'  # on x86 and on Arm
        subprocess.run(["cc", "-shared", "-xc", "-o", backend, "-"], input=illegal.encode())
    else:
        (oldest,) = [*installed.glob("*-sse42.so"), *installed.glob("*-armv8.0_1.so")]
        shutil.copy(oldest, backend)
    options = "--home", tmp_path, "--set=model.name=smollm2-135m"
    run = gnusnode("doctor", *options, env=os.environ | {"LLAMA_CPP_LIB_PATH": str(folder)})
    assert run.returncode == code
    assert expected in run.stdout


def test_a_typo_in_the_settings_is_the_only_failure_and_gets_no_far_fetched_hint(tmp_path):
    (tmp_path / "config.toml").write_text("bogus = 1")
    [failure] = [line for line in findings(tmp_path).splitlines() if line.startswith("fail")]
    assert "no setting bogus" in failure and "Did you mean" not in failure
