"""What a real daemon with a model and 8 peers costs while nobody asks it anything. Linux only.

Bytes are the kernel's count on the cable, Ethernet headers included. The default wait spans two
keep-alives. Profiles repeat too seldom to wait for, so one is provoked and added at its rate.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gnusnode.swarm.membership.roster import REPEAT_S
from gnusnode.swarm.p2p.libp2p_patches import KEEPALIVE_S
from gnusnode.swarm.traffic_meter import BURST, MONTH_S
from tests.support.daemons import Daemon, eventually
from tests.support.fleet import SUBNET, Worker, enter_namespace, verdict
from tests.support.hosts import KEY

CAP_MB = 50
SETTLE_S = 30


def cable_bytes(worker):
    command = ["ip", "-json", "-stats", "link", "show", f"port{worker.host}"]
    counts = json.loads(subprocess.check_output(command))[0]["stats64"]
    return counts["rx"]["bytes"] + counts["tx"]["bytes"]


def cpu_seconds(daemon):
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def metered_bytes(daemon):
    swarm = daemon.status()["swarm"]
    return swarm["bytes_sent"] + swarm["bytes_received"]


def main(wait_s=2 * KEEPALIVE_S):
    enter_namespace()
    with tempfile.TemporaryDirectory() as folder, Worker(f"{folder}/peers", 2) as peers:
        (key_file := Path(folder, "swarm.key")).write_text(KEY.hex())
        settings = {"swarm.key_file": key_file, "swarm.monthly_cap_mb": CAP_MB}
        listen = f"/ip4/{SUBNET}.1/tcp/0"
        with Daemon(Path(folder, "node"), settings, "--listen", listen) as node:
            peers.start(8, bootstrap=[node.address])
            eventually(lambda: peers("neighbours") == [8] * 8, 300)
            time.sleep(SETTLE_S)

            metered, cable, cpu = metered_bytes(node), cable_bytes(peers), cpu_seconds(node)
            time.sleep(wait_s)
            cpu = (cpu_seconds(node) - cpu) / wait_s
            quiet, metered = cable_bytes(peers) - cable, metered_bytes(node) - metered
            peers("rename", "another")
            time.sleep(10)
            profile = cable_bytes(peers) - cable - quiet

    rate = quiet / wait_s + profile / REPEAT_S
    print(f"in {wait_s:.0f} s: {quiet} bytes on the cable, {metered} by the node's own meter")
    print(f"one profile, as heard hourly: {profile} bytes")
    met = [
        verdict("CPU", 100 * cpu, 1, "% of a core"),
        verdict("traffic", rate, 200, "bytes a second"),
        verdict("30 days of it", rate * MONTH_S / 1e6, CAP_MB * (1 - BURST), "MB"),
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*map(float, sys.argv[1:])))
