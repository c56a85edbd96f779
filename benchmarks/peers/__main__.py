"""gnusnode beside llama-server, ONNX Runtime GenAI and OpenVINO GenAI, in turns.

    python -m benchmarks.peers FILE... --json RESULTS [--arms cold,warm --warm FILE...]

The first run builds or installs each peer and makes its file of the model, in the model cache.
That needs cmake and a network, and `--runs 0` does no more. The libraries need `unshare`.
docs/bench.md has the method.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from subprocess import CalledProcessError

from benchmarks.peers import families
from benchmarks.peers.libraries import onnx_runtime, openvino
from benchmarks.peers.llama_server import llama_server
from benchmarks.peers.peer import Peer
from benchmarks.peers.report import print_report
from gnusnode.base.errors import GnusError
from gnusnode.cli.bench.arms import arm_names
from gnusnode.cli.bench.plan import BenchPlan
from gnusnode.cli.bench.process import interrupt_on_sigterm
from gnusnode.cli.bench.results import read_runs
from gnusnode.cli.bench.workload import choose_cases
from gnusnode.cli.progress import progress_bars
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.model.settings import DEFAULT_MODEL
from gnusnode.teaching.examples.example import by_family

PEERS = "llama-server", "onnx", "openvino"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", type=Path, nargs="*", help="requests. Default: the built-in sample")
    add("--families", nargs="+", help="of the files, `sampled` or `long`. Default: all")
    add("--limit", type=int, default=5, help="requests of a family")
    add("--runs", type=int, default=3)
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--arms", default="cold", help="ours, as for `gnusnode bench`. `cold` is a fresh node")
    add("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    add("--model", default=DEFAULT_MODEL)
    add("--their-model", help="llama-server's. Default: MODEL:q4_0")
    add("--server", type=Path, help="a llama-server that is already built")
    add("--warm", type=Path, nargs="+", action="extend", default=[])
    add("--warm-limit", type=int, help="warming requests of a family, for both sides")
    add("--snapshot", type=Path, help="the warm home, as for `gnusnode bench`")
    add("--search", type=Path, help="search for the peers' flags that this JSON file lacks")
    add("--json", type=Path, help="keeps the results")
    add("--report", type=Path, nargs="+", help="only print the table of kept results")
    options = parser.parse_args()
    if min(options.limit, options.threads) < 1:
        parser.error("--limit and --threads must be at least 1")
    return options


def prepare(name: str, options: argparse.Namespace, progress: Progress) -> Peer:
    if name == "llama-server":
        model = cache.resolve(options.their_model or f"{options.model}:q4_0", progress)
        return llama_server(model, options.threads, options.server)
    library = onnx_runtime if name == "onnx" else openvino
    return library(options.model, options.threads)


def flags_by_family(
    peer: Peer, plan: BenchPlan, searches: Path | None, progress: Progress
) -> dict[str, str]:
    best = peer.best
    if searches:
        kept = json.loads(searches.read_text()) if searches.exists() else {}
        best = kept.setdefault(peer.name, {})
        if unknown := [case for case in plan.measured if case.family not in best]:
            best |= peer.search(unknown, plan.warm, progress)
            searches.write_text(json.dumps(kept, indent=2))
    return {family: best.get(family, peer.candidates[0]) for family in by_family(plan.measured)}


def main() -> None:
    options = parse_options()
    if options.report:
        print_report(read_runs(options.report))
        return
    interrupt_on_sigterm()
    given, warm = choose_cases(options.files, options.warm, warm_limit=options.warm_limit)
    plan = BenchPlan(
        families.choose(given, options.families, options.limit),
        warm,
        arm_names(options.arms),
        options.model,
        [f"model.threads={options.threads}"],
        runs=options.runs,
        temperature=None,
        snapshot=options.snapshot,
        json_file=options.json,
    )
    with progress_bars() as progress:
        rivals = []
        for name in options.peers:
            peer = prepare(name, options, progress)
            flags = flags_by_family(peer, plan, options.search, progress)
            print(f"{name}'s flags:", json.dumps(flags))
            rivals += peer.arms(flags, warm)
        runs = list(plan.execute(rivals, progress))
    if runs:
        print_report(runs)


if __name__ == "__main__":
    try:
        main()
    except (GnusError, CalledProcessError) as error:
        sys.exit(str(error))
