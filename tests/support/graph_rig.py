"""For the graph's benchmarks: daemons with one key and one cost curve, and their gain."""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from gnusnode.base.home import VersionedJsonFile
from gnusnode.base.tenants import Tenant
from gnusnode.cli.bench.workload import SAMPLE_MEASURED, SAMPLE_WARMING, mixed
from gnusnode.inference.model.files import cache
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.settings import VtgSettings
from gnusnode.teaching.examples.example import first_of_each
from gnusnode.teaching.examples.files import read_examples
from tests.support.daemons import LOOPBACK, Daemon
from tests.support.hosts import KEY

TENANTS = {"default": Tenant("default", "keyed", KEY)}


class Rig:
    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        self.warm = self._cases(options.warm, SAMPLE_WARMING, options.warm_count)
        self.asked = self._cases(options.ask, SAMPLE_MEASURED, options.ask_count)
        self._costs = None
        (folder / "swarm.key").write_text(KEY.hex())

    @contextmanager
    def node(self, name, *bootstrap, **settings):
        """The same name gives the same home. `vtg_budget_mb=1` sets `vtg.budget_mb`."""
        home = self.folder / name
        home.mkdir(exist_ok=True)
        if self._costs:
            VersionedJsonFile(home / "costs.json", dict).write(self._costs)
        usual = {
            "model.name": self.options.model,
            "model.threads": self.options.threads,
            "model.context": 4096,
            "swarm.key_file": self.folder / "swarm.key",
        }
        chosen = {key.replace("_", ".", 1): value for key, value in settings.items()}
        flags = [f"--bootstrap={address}" for address in bootstrap]
        with Daemon(home, usual | chosen, "--listen", LOOPBACK, *flags) as daemon:
            self._costs = self._costs or daemon.status()["engine"]["costs"]
            yield daemon

    def graph(self, name, **settings):
        """The graph of a node that is not running."""
        fingerprint = cache.fingerprint(cache.resolve(self.options.model))
        return Graph(self.folder / name / "vtg", VtgSettings(**settings), fingerprint, TENANTS)

    def measure(self, node, learn=False):
        """Decode milliseconds by family, modelled and measured, and the answers."""
        priced, wall, answers = Counter(), Counter(), []
        for case in self.asked:
            reply = ask(node, case, learn)
            priced[case.family] += reply["gnus"]["priced_ms"]
            wall[case.family] += reply["timings"]["predicted_ms"]
            message = reply["choices"][0]["message"]
            calls = [call["function"] for call in message.get("tool_calls") or ()]
            answers.append((message["content"], calls))
        return priced, wall, answers

    @staticmethod
    def _cases(files, own, count):
        if files:
            return mixed(first_of_each(read_examples(files), count))
        cases = first_of_each(read_examples([own]), count)
        return mixed([case for case in cases if case.family in ("extract", "toolcall")])


@contextmanager
def rig_for(description, **counts):
    """From the command line. `counts` are the program's own options, with their defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--warm", type=Path, nargs="+", help="JSONL; default: the sample")
    parser.add_argument("--ask", type=Path, nargs="+", help="JSONL of other requests")
    parser.add_argument("--model", default="smollm2-360m")
    for name, default in ({"warm_count": 200, "ask_count": 20, "threads": 2} | counts).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gnus-") as folder:
        yield Rig(Path(folder), options)


def ask(node, case, learn=True):
    body = case.request | {"temperature": 0, "gnus": {"learn": learn}}
    return node.http.post("/v1/chat/completions", json=body).raise_for_status().json()


def serve(node, cases):
    for case in cases:
        ask(node, case)


def settle(nodes, quiet_s=10):
    """Wait until no node's graph has changed for a while."""
    before, since = None, time.monotonic()
    while time.monotonic() < since + quiet_s:
        time.sleep(0.5)
        if (edges := [node.status()["vtg"]["edges"] for node in nodes]) != before:
            before, since = edges, time.monotonic()


def share_of_gain(cold, full, partial):
    """By family: the time that `partial` saves over `cold`, as a share of what `full` saves."""
    return {name: (cold[name] - partial[name]) / (cold[name] - full[name] or 1) for name in cold}


def show(label, figures, style=".0%"):
    print(f"{label}: " + ", ".join(f"{name} {value:{style}}" for name, value in figures.items()))
