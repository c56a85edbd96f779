"""Rollouts on real daemons, where things go wrong: `python -m tests.stress.rollout [DRILL...]`.

partition   two changes are made apart, the devices meet, and the operator is told
transfer    a device behind a hub has a full disk, is killed in mid-transfer, and later finds its
            model damaged. Its disk is a tmpfs in a mount namespace, which needs no privilege
invite      a device that names no model ends up on its neighbours', with no manifest
slow        a specialist crosses a link of 48 kbit/s after the laptop has gone off, and a setting
            and `fleet status` get through meanwhile
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from queue import Queue
from types import SimpleNamespace

import httpx2
import trio

from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import ModelSettings
from tests.support.daemons import eventually
from tests.support.hosts import throttled
from tests.support.operators import Fleet, all_reach, rollouts, run, setting
from tests.support.specialists import random_specialist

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


def slow(fleet):
    hub, link = fleet.start("hub"), Queue()
    proxy = throttled, hub.address, 48, SimpleNamespace(started=link.put)
    threading.Thread(target=trio.run, args=proxy, daemon=True).start()
    slowly = SimpleNamespace(address=link.get())
    van = fleet.start("van", slowly, listen=None, settings={"model.name": MODEL})
    laptop = fleet.start("laptop", hub, listen=None)
    path = random_specialist(fleet.folder, load_model(ModelSettings(name=MODEL, threads=1)))
    began = time.monotonic()
    assert "may be turned off" in fleet.order(laptop, "publish", path)
    laptop.stop()

    time.sleep(30)
    assert rollouts(hub)["van"]["state"] == "fetching" and not van.status()["faults"]
    eventually(lambda: rollouts(hub)["van"]["fetched"], 120)
    fleet.order(hub, "set", "api.max_tokens=9")
    eventually(lambda: setting(van, "api.max_tokens")["value"] == 9, 15)
    while not van.status()["specialists"]:
        assert time.monotonic() < began + 600
        time.sleep(1)
    seconds, size = time.monotonic() - began, path.stat().st_size
    print(f"{size:,} bytes in {seconds:.0f} s: {8 * size / seconds / 1000:.0f} kbit/s")
    assert "peer left" not in van.log


DRILLS = {"partition": partition, "transfer": transfer, "invite": invite, "slow": slow}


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
