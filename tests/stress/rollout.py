"""Rollouts on real daemons, where things go wrong: `python -m tests.stress.rollout [DRILL...]`.

partition   two changes are made apart, the devices meet, and the operator is told
transfer    a device behind a hub has a full disk, is killed in mid-transfer, and later finds its
            model damaged. Its disk is a tmpfs in a mount namespace, which needs no privilege
invite      a device that names no model ends up on its neighbours', with no manifest
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2

from tests.support.daemons import eventually
from tests.support.operators import Fleet, all_reach, rollouts, run, setting

MODEL = "smollm2-135m"


def partition(fleet):
    east, west = fleet.start("east"), fleet.start("west")
    fleet.order(east, "set", "engine.slots=3")
    fleet.order(west, "set", "engine.slots=5")
    between = fleet.start("between", east, west)
    eventually(lambda: [each["lost"] != "" for each in rollouts(between).values()] == [True] * 3)
    all_reach(between, 1, 3)
    (won,) = {setting(each, "engine.slots")["value"] for each in (east, west, between)}
    assert f"engine.slots={8 - won}" in run("fleet", "status", "--home", east.home).stdout
    assert f"engine.slots={8 - won}) lost" in fleet.order(west, "set", "log.level=debug")
    all_reach(between, 2, 3)
    history = json.loads(fleet.order(east, "history", "--json"))["history"]
    assert [each["lost"] for each in history] == [True, False, False]
    assert not any(each["lost"] for each in rollouts(between).values())
    between.stop()
    assert setting(between, "engine.slots") == {"value": won, "source": "manifest"}


def transfer(fleet):
    """Neither the laptop nor the till has a port, and the hub wants no model: it must carry it."""
    hub = fleet.start("hub", new=True, settings={"model.name": "none"})
    laptop = fleet.start("laptop", hub, listen=None)
    (disk := fleet.folder / "till").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=50m", "tmpfs", disk], check=True)
    fleet.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    till = fleet.start("till", hub, listen=None, new=True, wait=False)
    fleet.order(laptop, "model", MODEL)

    def state():
        try:
            return rollouts(till)["till"]
        except (httpx2.TransportError, KeyError):
            return {"cause": "", "fetched": 0}

    eventually(lambda: "the disk is full" in state()["cause"])
    assert till.http.get("/health").status_code == 503
    subprocess.run(["mount", "-o", "remount,size=400m", disk], check=True)
    eventually(lambda: state()["fetched"] > 10_000_000, 180)
    till.kill()
    (data,) = disk.glob("fleet-files/*/data")
    kept = data.stat().st_blocks * 512
    size, received = till.start().status()["model"]["bytes"], traffic(till)
    assert kept < size and received < 1.15 * (size - kept) + 1e6, (kept, size, received)
    answer = till.chat("Hello")["choices"]

    till.stop()
    with data.open("r+b") as file:
        file.seek(size // 2)
        file.write(b"damage")
    assert till.start().chat("Hello")["choices"] == answer
    assert traffic(till) < 2_000_000

    for each in hub, laptop, till:
        each.stop()
    assert till.start().chat("Hello")["choices"] == answer


def traffic(daemon):
    return daemon.status()["swarm"]["bytes_received"]


def invite(fleet):
    first = fleet.start("first", settings={"model.name": MODEL})
    joiner = fleet.start("joiner", first, settings={"model.name": None})
    assert joiner.status()["model"]["name"] == MODEL
    eventually(lambda: MODEL in (joiner.home / "model.json").read_text())
    for each in first, joiner:
        each.stop()
    assert joiner.start().status()["model"]["name"] == MODEL


DRILLS = {"partition": partition, "transfer": transfer, "invite": invite}


def main(*names):
    for name in names or DRILLS:
        folder = Path(tempfile.mkdtemp())
        print(f"{name}: the logs are in {folder} until it has passed", flush=True)
        with Fleet(folder) as fleet:
            DRILLS[name](fleet)
        shutil.rmtree(folder)
    print("ok")


if __name__ == "__main__":
    if "DRILL_NAMESPACE" not in os.environ:
        command = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {"DRILL_NAMESPACE": "1"})
    main(*sys.argv[1:])
