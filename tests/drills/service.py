"""The installer and the system unit, under a real systemd in a throwaway container. It needs root.

    python -m tests.drills.service BUNDLE [service] [upgrade] [rollback]

BUNDLE is from `deploy/bundle.sh BUNDLE smollm2-135m`, built for /usr/bin/python3. Every run
installs first and uninstalls last.
"""

import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import httpx

from tests.api.wire import CHAT, json_schema, user
from tests.daemons import eventually
from tests.drills.container import container
from tests.drills.traffic import new_key

INSTALL = "/srv/shared/good/deploy/install.sh"
CONFIG = "/var/lib/gnusnode/config.toml"
DROP_IN = "etc/systemd/system/gnusnode.service.d/drill.conf"
HURRY = """
[Service]
WatchdogSec=6
RestartSec=1
Environment=GNUSNODE_MODEL_NAME=smollm2-135m GNUSNODE_MODEL_THREADS=1
Environment=GNUSNODE_SWARM_LISTEN=/ip4/0.0.0.0/tcp/0
"""
BAD_RELEASE = """
import os, pathlib
pathlib.Path(os.environ["GNUSNODE_HOME"], "identity.json").write_text('{"format": 99}')
raise SystemExit("this release migrates the home, and then fails")
"""


def request(box, method, path, **options):
    transport = httpx.HTTPTransport(uds=str(box.root / "run/gnusnode/gnusnode.sock"))
    with httpx.Client(transport=transport, base_url="http://node", timeout=120) as http:
        return http.request(method, path, **options).raise_for_status().json()


def status(box):
    return request(box, "GET", "/gnus/v1/status")


def unit(box, name):
    return box(f"systemctl show --value --property {name} gnusnode")


def release(box):
    return box("readlink /opt/gnusnode/current")


def install(box):
    (box.root / DROP_IN).parent.mkdir()
    (box.root / DROP_IN).write_text(HURRY)
    box(f"{INSTALL} --key /srv/shared/swarm.key; systemctl is-enabled gnusnode")
    confinement = box(f"cat /proc/{unit(box, 'MainPID')}/status")
    assert "Seccomp:\t2" in confinement and "CapBnd:\t0000000000000000" in confinement
    now = status(box)
    assert now["model"]["fallback"] is None and now["addresses"], now
    key = request(box, "POST", "/gnus/v1/swarm/invite", json={})["key"]
    assert key == box("cat /etc/gnusnode/swarm.key")
    body = {"messages": user("Name a colour."), "response_format": json_schema({"enum": ["red"]})}
    assert request(box, "POST", CHAT, json=body)["gnus"]["verdicts"]["schema"]["ok"]
    return f"it answers and verifies on {now['model']['kernels']} kernels, confined, with its key"


def service(box):
    box("useradd --groups gnusnode member; useradd stranger")
    assert box("runuser -u member -- gnusnode ask --max-tokens 4 Hello")
    assert "Join the socket's group" in box.attempt("runuser -u stranger -- gnusnode status").stdout
    box("gnusnode doctor --home /var/lib/gnusnode")
    box(f"sed -i '1i safe_mode = true' {CONFIG}; systemctl reload gnusnode")
    eventually(lambda: status(box)["safe_mode"])
    assert unit(box, "NRestarts") == "0"
    box(f"sed -i 1d {CONFIG}; kill -STOP {unit(box, 'MainPID')}")
    eventually(lambda: (unit(box, "NRestarts"), unit(box, "SubState")) == ("1", "running"), 120)
    assert "Watchdog timeout" in box("journalctl -u gnusnode")
    began = time.monotonic()
    box("systemctl stop gnusnode")
    stop_s = time.monotonic() - began
    assert unit(box, "Result") == "success"
    box("systemctl start gnusnode")
    return f"the group, doctor, reload and the watchdog work; a stop took {stop_s:.1f} s"


def upgrade(box):
    before, peer_id = release(box), status(box)["peer_id"]
    box(INSTALL)
    assert release(box) != before and status(box)["peer_id"] == peer_id
    return "a second run keeps the settings and the identity"


def rollback(box):
    before, peer_id = release(box), status(box)["peer_id"]
    failed = box.attempt("/srv/shared/bad/deploy/install.sh")
    assert failed.returncode and "the one before is back" in failed.stdout, failed.stdout
    assert release(box) == before and status(box)["peer_id"] == peer_id
    return "a release that fails gives way to the one before, with its home"


def uninstall(box):
    box(f"{INSTALL} --uninstall; {INSTALL} --uninstall")
    box("test ! -e /opt/gnusnode; test ! -L /usr/local/bin/gnusnode; test ! -e /run/gnusnode")
    box("ls /var/lib/gnusnode/identity.json /var/cache/gnusnode/models/*.gguf /etc/gnusnode/*.key")
    return "the program is gone, and the data stays"


def spoil(bundle):
    (wheel,) = bundle.glob("wheels/gnusnode-*.whl")
    with zipfile.ZipFile(wheel) as good:
        files = {name: good.read(name) for name in good.namelist()}
    with zipfile.ZipFile(wheel, "w") as bad:
        for name, data in (files | {"gnusnode/node.py": BAD_RELEASE}).items():
            bad.writestr(name, data)


def main(bundle, *names):
    steps = {step.__name__: step for step in (service, upgrade, rollback)}
    with tempfile.TemporaryDirectory() as name:
        shared = Path(name)
        new_key(shared)
        shutil.copytree(bundle, shared / "good")
        spoil(shutil.copytree(bundle, shared / "bad"))
        with container(shared) as box:
            for step in install, *(steps[name] for name in names or steps), uninstall:
                print(f"ok   {step.__name__}: {step(box)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
