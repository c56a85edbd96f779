"""The installer and both units, under a real systemd in a throwaway container. It needs root.

    python -m tests.system.service BUNDLE [--root FOLDER] [--only STEP]...

BUNDLE is from `deploy/bundle.sh BUNDLE smollm2-135m`, built for /usr/bin/python3. Every run
installs first and uninstalls last. The container is a copy of this machine, or of FOLDER. This
makes a device with no compiler, on which the `checkout` step is left out:

    mmdebstrap --variant=apt --include=python3,libgmp10,systemd,libpam-systemd bookworm FOLDER
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import httpx2

from tests.support.daemons import eventually
from tests.support.http_clients import CHAT, json_schema, user
from tests.support.traffic import new_key
from tests.system.container import container

ROOT = Path(__file__).parents[2]
INSTALL = "/srv/shared/good/deploy/install.sh"
CONFIG = "/var/lib/gnusnode/config.toml"
DROP_IN = "etc/systemd/system/gnusnode.service.d/drill.conf"
HURRY = """
[Service]
WatchdogSec=6
RestartSec=1
Environment=GNUSNODE_MODEL_THREADS=2 GNUSNODE_SWARM_LISTEN=/ip4/0.0.0.0/tcp/0
"""
DOCTOR = "env GNUSNODE_CACHE=/var/cache/gnusnode gnusnode doctor --home /var/lib/gnusnode"
AS_OWNER = "runuser -u owner -- env XDG_RUNTIME_DIR=/run/user/2000"
USER_SETUP = """
cd && mkdir -p .local/bin .cache/gnusnode .local/state/gnusnode
ln -s /opt/gnusnode/current/bin/gnusnode .local/bin
cp -r /var/cache/gnusnode/models .cache/gnusnode
printf "model.name = 'smollm2-135m'\\nmodel.threads = 1\\n" > .local/state/gnusnode/config.toml
install -D -m 644 -t .config/systemd/user /srv/shared/good/systemd/user/gnusnode.service
systemctl --user enable --now gnusnode
"""
BAD_RELEASE = """
import os, pathlib
pathlib.Path(os.environ["GNUSNODE_HOME"], "identity.json").write_text('{"format": 99}')
raise SystemExit("this release migrates the home, and then fails")
"""


def request(box, method, path, **options):
    transport = httpx2.HTTPTransport(uds=str(box.root / "run/gnusnode/gnusnode.sock"))
    with httpx2.Client(transport=transport, base_url="http://node", timeout=120) as http:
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
    assert now["model"]["fallback"] is None and now["exact"] and now["addresses"], now
    key = request(box, "POST", "/gnus/v1/swarm/invite", json={})["key"]
    assert key == box("cat /etc/gnusnode/swarm.key")
    body = {"messages": user("Name a colour."), "response_format": json_schema({"enum": ["red"]})}
    assert request(box, "POST", CHAT, json=body)["gnus"]["verdicts"]["schema"]["ok"]
    return f"it answers and verifies on {now['model']['kernels']} kernels, confined, with its key"


def service(box):
    box("useradd --groups gnusnode member; useradd stranger")
    assert box("runuser -u member -- gnusnode ask --max-tokens 4 Hello")
    assert "Join the socket's group" in box.attempt("runuser -u stranger -- gnusnode status").stdout
    box(f"runuser -u gnusnode -- {DOCTOR}")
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
    assert "smollm2-135m, 1" in box(f"runuser -u gnusnode -- {DOCTOR}")  # and its size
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


def checkout(box):
    """With no network here, the bundle's wheels stand in for the index."""
    before, peer_id = release(box), status(box)["peer_id"]
    index = "PIP_NO_INDEX=1 PIP_FIND_LINKS='/srv/shared/good/wheels /srv/shared/build-needs'"
    box(f"{index} /srv/shared/checkout/deploy/install.sh")  # read-only, so left as it was
    now = status(box)
    assert release(box) != before and now["peer_id"] == peer_id
    assert now["model"]["fallback"] is None, now
    return f"an upgrade from a checkout runs on {now['model']['kernels']} kernels"


def user_unit(box):
    def owner(script):
        return box(f"{AS_OWNER} sh -e <<'END'\n{script}\nEND")

    def own_status():
        return json.loads(owner("gnusnode status --json"))

    box("useradd --create-home --uid 2000 owner; systemctl start dbus systemd-logind")
    box("loginctl enable-linger owner; systemctl start user@2000")
    owner(USER_SETUP)
    assert owner("gnusnode ask --max-tokens 4 Hello")
    now = own_status()
    assert now["peer_id"] != status(box)["peer_id"] and now["model"]["fallback"] is None, now
    owner("echo 'safe_mode = true' >> ~/.local/state/gnusnode/config.toml")
    owner("systemctl --user reload gnusnode")
    eventually(lambda: own_status()["safe_mode"])
    owner("systemctl --user stop gnusnode")
    assert owner("systemctl --user show --value --property Result gnusnode") == "success"
    return "under a user's own manager it starts, answers, reloads and stops"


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
        for name, data in (files | {"gnusnode/node/node.py": BAD_RELEASE}).items():
            bad.writestr(name, data)


def clone(shared):
    download = ["-m", "pip", "download", "--quiet", "--dest", shared / "build-needs", "setuptools"]
    subprocess.run([sys.executable, *download], check=True)
    subprocess.run(["git", "clone", "--quiet", ROOT, shared / "checkout"], check=True)


def main():
    steps = {step.__name__: step for step in (service, upgrade, rollback, user_unit, checkout)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--root", type=Path, default=Path("/"))
    parser.add_argument("--only", choices=list(steps), action="append")
    arguments = parser.parse_args()
    bundle, root = arguments.bundle, arguments.root.absolute()
    if not (root / "usr/bin/gcc").exists():
        del steps["checkout"]
    chosen = [step for name, step in steps.items() if name in (arguments.only or steps)]
    with tempfile.TemporaryDirectory() as name:
        (shared := Path(name)).chmod(0o755)
        new_key(shared)
        shutil.copytree(bundle, shared / "good")
        spoil(shutil.copytree(bundle, shared / "bad"))
        if checkout in chosen:
            clone(shared)
        with container(shared, root) as box:
            for step in install, *chosen, uninstall:
                print(f"ok   {step.__name__}: {step(box)}", flush=True)


if __name__ == "__main__":
    main()
