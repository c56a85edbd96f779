"""`python -m benchmarks.demo`: `fleet_demo`, and then a fresh node that gains from its peer."""

import argparse
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from benchmarks import fleet_demo
from gnusnode.base.errors import GnusError
from gnusnode.cli.bench.arms import own_arm
from gnusnode.cli.bench.plan import BenchRunner
from gnusnode.cli.bench.results import Series, gain, quotients, tabulate
from gnusnode.cli.bench.temp_nodes import TempNodes
from gnusnode.cli.bench.workload import choose_cases
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.settings import DEFAULT_MODEL
from gnusnode.teaching.examples.example import Example

_NODES = {
    "cold": "a fresh node, alone",
    "warm": "the node that did the work",
    "newcomer": "a fresh node that has joined it",
}


def demonstrate(model: str, settings: Sequence[str], limit: int) -> None:
    questions, work = map(_structured, choose_cases(limit=limit, warm_limit=4 * limit))
    with tempfile.TemporaryDirectory(prefix="gnus-") as folder:
        nodes = TempNodes(model, settings, Path(folder))
        print(f"One node answers {len(work)} fault reports and spoken commands.", flush=True)
        nodes.warm(work, _dots)
        runs = []
        for arm, description in _NODES.items():
            print(f"Asking {len(questions)} new ones of {description}.", flush=True)
            runs.append(BenchRunner(questions, progress=_dots).run(own_arm(nodes, arm), arm))
    for family, arms in tabulate(runs).items():
        print(f"\n{family:38} tokens a pass   decode ms   time saved: priced   wall")
        print(*_lines(arms), sep="\n")


def _structured(cases: Sequence[Example]) -> list[Example]:
    return [case for case in cases if case.family in ("extract", "toolcall")]


def _dots(stage: str, done: int, total: int) -> None:
    print("." if done else "", end="\n" if done == total else "", flush=True)


def _lines(arms: Mapping[str, Series]) -> list[str]:
    cold = arms["cold"]
    lines = []
    for arm, series in arms.items():
        per_pass = median(quotients(series.tokens, series.counted("passes")))
        priced = gain(series.priced_ms, cold.priced_ms) or 0
        wall = gain(series.decode_ms, cold.decode_ms) or 0
        figures = f"{per_pass:13.2f} {median(series.decode_ms):11.0f} {priced:20.0%} {wall:6.0%}"
        lines.append(f"  {_NODES[arm]:36} {figures}")
    same, total = arms["newcomer"].same_as(cold)
    return [*lines, f"  The newcomer gave the lone node's answer to {same} of {total}."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--limit", type=int, default=3, help="new requests of each family")
    options = parser.parse_args()
    try:
        print(f"The model is {options.model}. Its first use fetches it.", flush=True)
        cache.resolve(options.model)
        fleet_demo.demonstrate(options.model, options.set)
        print("\nNow a fresh node joins one that has worked, and starts out faster.", flush=True)
        demonstrate(options.model, options.set, options.limit)
    except GnusError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
