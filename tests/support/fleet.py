"""Hosts with a graph and sync but no model, several to a process, for the network stress tests.

Run as a module it is the worker: it reads one JSON command a line, and answers each.
"""

import json
import logging
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import structlog
import trio

from gnusnode import __version__
from gnusnode.base.home import Home
from gnusnode.fleet.manifest.applied import FleetLayer
from gnusnode.fleet.manifest.rollout import Checked
from gnusnode.fleet.service import FleetServices
from gnusnode.fleet.status.messages import Report
from gnusnode.fleet.status.service import FleetStatus
from gnusnode.swarm.files.exchange import FileExchange
from gnusnode.swarm.protocol.profile import DeviceInfo, Profile
from gnusnode.swarm.sync.service import SyncService
from tests.support.graphs import TENANTS, draft, graph_in, teach
from tests.support.hosts import hosts_in, neighbours

SUBNET = "10.77.0"
DEVICE = DeviceInfo(__version__, "till-104-manchester", ("north", "grocery", "canary"))


class BareDevice:
    """A node without its inference server, as under `--model none`. It is its rollout's target."""

    labels, model = (), None

    async def start(self, hosts, name, key, **settings):
        self.layer = FleetLayer()
        self.swarm = swarm = hosts.build(name, key=key, settings=settings, device=lambda: DEVICE)
        home, network = Home(hosts.folder / name), swarm.network
        self.fleet = FleetServices(home, swarm, key, FileExchange(network), self, None, bool)
        FleetStatus(network.identity.peer_id, swarm, self.report, list)
        sync = SyncService(network, graph_in(home.path / "vtg", tenants=network.keys.tenants))
        for task in sync.run, *self.fleet.tasks:
            await hosts.nursery.start(task)
        await hosts.run(swarm)
        return self

    def report(self):
        return Report(DEVICE, rollout=self.fleet.rollout.state())

    def check(self, layer):
        return Checked(frozenset({"model.name"}), None)

    async def run_with(self, layer):
        self.layer = layer

    def specialists(self):
        return nullcontext()


class WorkerHosts:
    """The hosts of one worker."""

    def __init__(self, hosts):
        self.hosts, self.swarms, self.graphs = hosts, [], []
        self.models, self.known = {}, {}

    def profile_of(self, name):
        return lambda: Profile(model=self.models.get(name, ""))

    async def start(self, count, settings):
        settings = {key: tuple(v) if isinstance(v, list) else v for key, v in settings.items()}
        for _ in range(count):
            name = str(len(self.swarms))
            options = {"tenants": TENANTS, "settings": settings, "profile": self.profile_of(name)}
            swarm = self.hosts.build(name, device=lambda: DEVICE, **options)
            self.graphs.append(graph_in(self.hosts.folder / name / "vtg"))
            await self.hosts.nursery.start(SyncService(swarm.network, self.graphs[-1]).run)
            self.swarms.append(await self.hosts.run(swarm))
        return [address for swarm in self.swarms for address in swarm.addresses]

    async def teach(self, number):
        teach(self.graphs[0], answer(number), prompt=(number,) * 5)

    async def knowing(self, number):
        """A host is not asked again once it knows, so that asking hardly slows the rest."""
        known = self.known.setdefault(number, set())
        for graph in set(self.graphs) - known:
            if draft(graph, prompt=(number,) * 5) == answer(number):
                known.add(graph)
        return len(known)

    async def neighbours(self):
        return [len(neighbours(swarm)) for swarm in self.swarms]

    async def rename(self, model):
        self.models["0"] = model


def answer(number):
    return tuple(range(100 * number, 100 * number + 30))


class Worker:
    """A worker process. Given a `host` number, it has a network namespace on the bridge."""

    def __init__(self, folder, host=None):
        command = [sys.executable, "-m", __spec__.name, folder]
        self.host, self.ip = host, f"{SUBNET}.{host}" if host else "127.0.0.1"
        self.process = subprocess.Popen(
            ["unshare", "--net", *command] if host else command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.process.stdout.readline()
        if host:
            pid = self.process.pid
            ip(f"link add name port{host} type veth peer name eth0 netns {pid}")
            ip(f"link set port{host} master bridge0 addrgenmode none")
            ip(f"link set port{host} up")
            for step in ("link set eth0 addrgenmode none", "link set eth0 up", "link set lo up"):
                ip(step, pid)
            ip(f"addr add {self.ip}/24 dev eth0", pid)

    def __call__(self, command, *arguments):
        print(json.dumps([command, *arguments]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def start(self, count, **settings):
        return self("start", count, {"listen": [f"/ip4/{self.ip}/tcp/0"]} | settings)

    def plug(self, plugged):
        """Unplugged, its packets vanish, and neither side is told."""
        ip(f"link set port{self.host} {'master bridge0' if plugged else 'nomaster'}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def ip(arguments, pid=None):
    inside = ["nsenter", f"--target={pid}", "--net"] if pid else []
    subprocess.run([*inside, "ip", *arguments.split()], check=True)


def enter_namespace():
    """Run this program again with no network but a bridge of its own. It needs no privilege."""
    if "DRILL_NAMESPACE" not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {"DRILL_NAMESPACE": "1"})
    ip("link add name bridge0 type bridge mcast_snooping 0")
    ip("link set bridge0 addrgenmode none")
    ip(f"addr add {SUBNET}.1/24 dev bridge0")
    ip("link set bridge0 up")
    ip("link set lo up")


def seconds_until(condition, limit_s=120):
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > limit_s:
            return float("inf")
        time.sleep(0.25)
    return time.monotonic() - began


def everyone_knows(workers, count, *numbers):
    return lambda: all(sum(each("knowing", n) for each in workers) == count for n in numbers)


def verdict(what, figure, limit, unit):
    met = figure <= limit
    print(f"{what}: {figure:.2f} {unit} (limit {limit}) {'ok' if met else 'FAILED'}", flush=True)
    return met


async def serve(folder):
    async with hosts_in(folder) as hosts:
        worker = WorkerHosts(hosts)
        print("ready", flush=True)
        while line := await trio.to_thread.run_sync(sys.stdin.readline):
            command, *arguments = json.loads(line)
            print(json.dumps(await getattr(worker, command)(*arguments)), flush=True)


if __name__ == "__main__":
    structlog.configure(
        processors=[structlog.processors.format_exc_info, structlog.processors.KeyValueRenderer()],
        wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    trio.run(serve, Path(sys.argv[1]))
