"""Every request with speculation on against off, greedy and seeded, several clients at once.

python -m tests.stress.same_answer FILE... [--home WARM]

It times nothing, so it can share passes, and covers whole data sets that `gnusnode bench` would
take hours over. `--home` is copied, for a node that has a graph and heads to draft from.
"""

import argparse
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gnusnode.teaching.examples.files import read_examples
from tests.support.daemons import Daemon

CLIENTS = 8


def answers(daemon, cases, temperature, speculation):
    """The tokens of each answer, and how many tokens came from drafts."""

    def ask(seed):
        gnus = {"speculation": speculation, "learn": False, "explain": True}
        body = cases[seed].request | {"temperature": temperature, "seed": seed, "gnus": gnus}
        return daemon.http.post("/v1/chat/completions", json=body).raise_for_status().json()

    with ThreadPoolExecutor(CLIENTS) as pool:
        reports = list(pool.map(ask, range(len(cases))))
    tokens = [[token["id"] for token in report["choices"][0]["tokens"]] for report in reports]
    return tokens, sum(report["gnus"]["accepted"] for report in reports)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--home", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    cases = read_examples(options.files)
    defaults = {"model.name": None, "model.threads": None, "model.context": None}
    different = []
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder) / "home"
        if options.home:
            shutil.copytree(options.home, home)
        with Daemon(home, defaults, *(f"--set={each}" for each in options.set)) as daemon:
            for temperature in 0, 1:
                off, _ = answers(daemon, cases, temperature, "off")
                on, drafted = answers(daemon, cases, temperature, "on")
                ids = [case.id for case, a, b in zip(cases, on, off, strict=True) if a != b]
                print(
                    f"Temperature {temperature}: {len(cases) - len(ids)} of {len(cases)} the same; "
                    f"{drafted} of {sum(map(len, on))} tokens came from drafts.",
                    *ids,
                    flush=True,
                )
                different += ids
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
