"""What it costs to move a model between real daemons: `python -m benchmarks.files [PART...]`.

pair    the default model goes from one daemon to another, while each answers requests on its own
eight   eight daemons fetch one file at once, and the first holder's upload is counted
"""

import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from gnusnode.base.constants import MB
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.settings import DEFAULT_MODEL
from tests.support.daemons import eventually
from tests.support.fleet import verdict
from tests.support.operators import Fleet, all_reach, rollouts

SMALL = "smollm2-135m"


def memory(daemon):
    """Its own: the pages of mapped files are the kernel's to drop."""
    info = psutil.Process(daemon.process.pid).memory_info()
    return info.rss - info.shared


def pair(fleet):
    """Both serve the small model. The holder names it, so it keeps it after the change."""
    holder = fleet.start("holder", settings={"model.name": SMALL})
    fleet.order(holder, "model", SMALL)
    taker = fleet.start("taker", holder, new=True)
    daemons, done = (holder, taker), threading.Event()

    def serve(daemon):
        answers = 0
        while not done.is_set():
            answers += bool(daemon.chat("Describe the sea.", max_tokens=16, gnus={"learn": False}))
        return answers

    def whole():
        return len(list(taker.home.glob("fleet-files/*/*.gguf"))) == 2

    for daemon in daemons:
        daemon.chat("Describe the sea.", max_tokens=16)
    before = peak = list(map(memory, daemons))
    with ThreadPoolExecutor(3) as pool:
        serving = [pool.submit(serve, daemon) for daemon in daemons]
        try:
            ordered = pool.submit(fleet.order, holder, "model", DEFAULT_MODEL)
            eventually(lambda: "number=2" in taker.log)
            began = time.monotonic()
            while not whole() and time.monotonic() < began + 300:
                peak = list(map(max, peak, map(memory, daemons)))
                time.sleep(0.05)
            seconds = time.monotonic() - began
        finally:
            done.set()
    ordered.result()
    all_reach(holder, 2, 2, 300)
    size_mb = taker.status()["model"]["bytes"] / MB
    print(f"{size_mb:.0f} MB, served {time.monotonic() - began:.1f} s after the manifest came")
    print(f"answers meanwhile, none failed: {[each.result() for each in serving]}")
    met = [verdict("the transfer", seconds, 60, "s")]
    for daemon, was, most in zip(daemons, before, peak, strict=True):
        met += [verdict(f"the {daemon.home.name}'s memory grew by", (most - was) / MB, 100, "MB")]
    return all(met)


def eight(fleet):
    """The devices refuse the model once they have it, which spares the machine eight loads."""
    holder = fleet.start("holder")
    unloadable = {"model.template_file": fleet.folder / "missing"}
    devices = [
        fleet.start(f"device-{number}", holder, settings=unloadable, new=True, wait=False)
        for number in range(8)
    ]
    eventually(lambda: len(rollouts(holder)) == 9, 180)
    time.sleep(5)  # the last to start are still finding neighbours
    sent = holder.status()["swarm"]["bytes_sent"]
    fleet.order(holder, "model", SMALL)
    eventually(lambda: all(any(each.home.glob("fleet-files/*/*.gguf")) for each in devices), 600)
    copies = (holder.status()["swarm"]["bytes_sent"] - sent) / cache.resolve(SMALL).stat().st_size
    return verdict("the first holder uploaded, packet headers included,", copies, 3, "copies")


PARTS = {"pair": pair, "eight": eight}


def main(*names):
    met = []
    for name in names or PARTS:
        with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
            met.append(PARTS[name](fleet))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
