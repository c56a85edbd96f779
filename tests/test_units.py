"""The systemd units and the installer, as far as they can be judged without running them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from gnusnode.base.home import Home
from gnusnode.cli.client import SYSTEM_SOCKET
from gnusnode.node.config import load_config

ROOT = Path(__file__).parents[1]
SYSTEM, USER = ROOT / "systemd/gnusnode.service", ROOT / "systemd/user/gnusnode.service"
KEY_DROP_IN = ROOT / "systemd/swarm-key.conf"

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="no systemd here")


def analyze(folder, text, *arguments):
    """`verify` wants the programs to exist, so they are replaced."""
    unit = folder / "gnusnode.service"
    unit.write_text(re.sub(r"(?m)^(Exec\w+=)\S+", r"\1/bin/true", text))
    env = os.environ | {"XDG_RUNTIME_DIR": str(folder)}
    command = ["systemd-analyze", *arguments, unit]
    return subprocess.run(command, capture_output=True, text=True, env=env, check=False)


@needs_systemd
@pytest.mark.parametrize(
    ("scope", "files"), [("--system", [SYSTEM, KEY_DROP_IN]), ("--user", [USER])]
)
def test_systemd_understands_every_line(tmp_path, scope, files):
    run = analyze(tmp_path, "".join(file.read_text() for file in files), scope, "verify")
    assert run.returncode == 0, run.stderr
    assert "gnusnode" not in run.stderr  # A misspelt key is only a warning.


@needs_systemd
def test_the_system_unit_has_an_exposure_of_at_most_2_5(tmp_path):
    run = analyze(tmp_path, SYSTEM.read_text(), "security", "--offline=yes", "--threshold=25")
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_unit_puts_the_socket_where_the_commands_look(tmp_path, monkeypatch):
    text = (SYSTEM.read_text() + KEY_DROP_IN.read_text()).replace("%t", "/run")
    for name, value in re.findall(r"(GNUSNODE_\w+)=(\S+)", text):
        monkeypatch.setenv(name, value)
    config = load_config(Home(tmp_path))
    assert (config.api.socket, config.api.group) == (SYSTEM_SOCKET, "gnusnode")
    assert config.swarm.key_file == Path("/run/credentials/gnusnode.service/swarm.key")


@pytest.mark.parametrize("unit", [SYSTEM, USER, KEY_DROP_IN], ids=["system", "user", "key"])
def test_every_specifier_is_one_that_systemd_249_has(unit):
    assert set(re.findall(r"%(\w)", unit.read_text())) <= set("CSht")


@pytest.mark.parametrize("script", sorted(ROOT.glob("deploy/*.sh")), ids=lambda path: path.name)
def test_each_script_can_be_run_by_a_plain_shell(script):
    assert os.access(script, os.X_OK)
    subprocess.run(["sh", "-n", script], check=True)
