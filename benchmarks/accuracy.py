"""How often a model calls the right tool, or extracts the right name.

    python -m benchmarks.accuracy FILE... --model smollm2-360m:f16

The rules are those of `gnusnode bench`, but each answer ends after the tool's name or the first
field, which must be `name`. That makes whole data sets affordable at f16.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from gnusnode.bench.aggregate import tabulate
from gnusnode.bench.arms import Arm, ArmServer, own_arm
from gnusnode.bench.client import TimedReply
from gnusnode.bench.runner import BenchRunner
from gnusnode.bench.temp_nodes import TempNodes
from gnusnode.bench.workload import read_cases
from gnusnode.constants import Json
from gnusnode.model.settings import ModelSettings

CLIENTS = 8
TOOL_NAME_TOKENS = 12


@contextmanager
def names_only(nodes: TempNodes) -> Iterator[ArmServer]:
    def ask(body: Json) -> TimedReply:
        if body.get("tools"):
            cap = min(body.get("max_tokens", TOOL_NAME_TOKENS), TOOL_NAME_TOKENS)
            reply = session.ask(body | {"max_tokens": cap})
            cut = re.match(r'{"name": "([^"]+)"', reply.text)  # a call cut short comes as content
            return replace(reply, tool=reply.tool or (cut[1] if cut else "no name"))
        reply = session.ask(body | {"stop": ['",']})
        return replace(reply, text=reply.text + '"}')

    with own_arm(nodes, "rules").open() as session:
        yield ArmServer(ask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", default=ModelSettings().name)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--snapshot", type=Path, help="keeps the cost curve between calls")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        nodes = TempNodes(options.model, options.set, options.snapshot or Path(folder))
        arm = Arm("names", partial(names_only, nodes), CLIENTS)
        run = BenchRunner(read_cases(options.files)).run(arm, arm.name)
    for family, arms in tabulate([run]).items():
        print(family, "{} right of {}".format(*arms[arm.name].right))
    print("Wrong or refused:", *(sample.id for sample in run.samples if not sample.right))


if __name__ == "__main__":
    main()
