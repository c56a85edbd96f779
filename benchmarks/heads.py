"""What a home's heads are worth, on requests that they were never trained on.

    python -m benchmarks.heads accuracy --home HOME --requests FILE...
    python -m benchmarks.heads mtp --home HOME --requests FILE... --warm FILE...
    python -m benchmarks.heads tree --home HOME --requests FILE...
    python -m benchmarks.heads diffusion --home HOME --requests FILE... --warm FILE...

Each file is one family. The home is only read: the benchmark works on a copy of its heads and its
graph, and `--warm` teaches that copy more. Every arm's answers must equal plain decoding's.
"""

import argparse
import shutil
import statistics
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import trio
from rich.console import Console
from rich.table import Table

from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.home import Home
from gnusnode.base.tenants import load_tenants
from gnusnode.inference.chat.prompt.builder import prepare
from gnusnode.inference.chat.roles import role_of
from gnusnode.inference.drafters.heads.scoring import score
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.policy.costs import CostCurve
from gnusnode.node.config import load_config
from gnusnode.node.node import open_answerer
from gnusnode.teaching.heads.collect import answer
from gnusnode.teaching.heads.requests import jobs_of, read_requests
from gnusnode.teaching.workspace import greedy_defaults

RULE = ("schema_rule",)
LOOKUPS = (*RULE, "context_lookup", "vtg_lookup")
MTP, TREE, DIFFUSION = ("frozen_micro_mtp",), ("tiny_causal_tree",), ("micro_diffusion",)
FREE_ROWS = CostCurve((1, 2, 64), (1.0, 1.0, 1.0))  # so that the scheduler keeps every guess


@dataclass(frozen=True)
class Arm:
    name: str
    drafters: tuple
    decisions: dict = field(default_factory=dict)  # that overrule the policy's
    costs: CostCurve | None = None  # that the scheduler believes, if not the measured ones


def fixed(name, drafters, branches):
    return Arm(name, drafters, {"depth": 3, "threshold": 0.0, "branches": branches}, FREE_ROWS)


# The first arm is what the others are compared with.
ARMS = {
    "mtp": [Arm("lookups", LOOKUPS), Arm("lookups and head", LOOKUPS + MTP)],
    "tree": [
        fixed("chain, depth 3", MTP, 1),
        fixed("tree, depth 3", TREE, 2),
        Arm("chain, scheduled", MTP),
        Arm("tree, scheduled", TREE, {"branches": 2}),
    ],
    "diffusion": [
        Arm("rule", RULE),
        Arm("rule and diffusion", RULE + DIFFUSION),
        Arm("rule and graph", (*RULE, "vtg_lookup")),
        Arm("lookups", LOOKUPS),
        Arm("lookups and diffusion", LOOKUPS + DIFFUSION),
    ],
}


class Overruled:
    """The node's policy, but for what an arm fixes."""

    def __init__(self, policy_service, arm):
        self._policy_service, self._arm, self.hash = policy_service, arm, policy_service.hash
        self.allowed = policy_service.allowed

    def decide(self, situation):
        return replace(self._policy_service.decide(situation), **self._arm.decisions)


async def complete(engine, request):
    async with engine.generate(request) as generation:
        async for _ in generation:
            pass
        generation.conclude({})
    return generation.completion


async def run_arm(engine, arm, request):
    speculator = usual = engine._batch._speculator
    ruled = Overruled(speculator.policy_service, arm)
    engine._speculator = engine._batch._speculator = replace(
        speculator, policy_service=ruled, costs=arm.costs or speculator.costs
    )
    try:
        return await complete(engine, replace(request, drafters=arm.drafters, learn=False))
    finally:
        engine._speculator = engine._batch._speculator = usual


async def compare(engine, arms, families, runs):
    table = Table("Family", "Arm", "Tokens a pass", "Ratio", "Decode speed, each run", "Same")
    for family, requests in families.items():
        plain = [
            await complete(engine, replace(r, speculation="off", learn=False)) for r in requests
        ]
        done = {arm.name: [[] for _ in range(runs)] for arm in arms}
        for run in range(runs):
            for request in requests:
                for arm in arms:
                    done[arm.name][run].append(await run_arm(engine, arm, request))
        base = done[arms[0].name]
        for name, own in done.items():
            ratio = tokens_a_pass(own[0]) / tokens_a_pass(base[0])
            speeds = [decode_ms(b) / decode_ms(o) for b, o in zip(base, own, strict=True)]
            same = all(ids(run) == ids(plain) for run in own)
            figures = f"{tokens_a_pass(own[0]):.2f}", f"{ratio:.2f}x"
            each = " ".join(f"{speed:.2f}x" for speed in speeds)
            rate = statistics.mean(1000 * tokens(run) / decode_ms(run) for run in own)
            table.add_row(family, name, *figures, f"{each} ({rate:.0f}/s)", str(same))
    return table


async def accuracy(engine, heads, families):
    table = Table("Family", "Head", "Positions", "First guess", "One of two")
    for family, jobs in families.items():
        samples = [await answer(engine, job) for job in jobs]
        for head_key, head in heads.held.items():
            found = score(head, samples)
            shares = f"{found.first:.1%}", f"{found.either:.1%}"
            table.add_row(family, head_key.name, str(found.positions), *shares)
    return table


def ids(completions):
    return [[token.id for token in each.tokens] for each in completions]


def tokens(completions):
    return sum(each.account.tokens for each in completions)


def tokens_a_pass(completions):
    return tokens(completions) / sum(each.account.passes for each in completions)


def decode_ms(completions):
    return sum(each.timings.decode_ms for each in completions)


async def benchmark(options, home):
    config = load_config(home, ["policy.learn=false", *options.set])
    tenant = load_tenants(home, config.tenants, config.swarm.key_file)[DEFAULT_TENANT]

    def jobs(path, count):
        return jobs_of(read_requests(path), greedy_defaults(config.model))[:count]

    async with open_answerer(home, config) as chat:
        engine = chat.engine

        def requests(path, count):
            made = jobs(path, count)
            return [prepare(job, engine.model, tenant, role=role_of(job)).request for job in made]

        if options.figure == "accuracy":
            families = {path.name: jobs(path, options.count) for path in options.requests}
            return await accuracy(engine, HeadStore(home, engine.model, config.heads), families)
        for path in options.warm:
            for request in requests(path, options.warm_count):
                await complete(engine, request)
        await engine.forget(DEFAULT_TENANT)  # it returns once every answer is learned
        families = {path.name: requests(path, options.count) for path in options.requests}
        return await compare(engine, ARMS[options.figure], families, options.runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("figure", choices=["accuracy", *ARMS])
    parser.add_argument("--home", type=Path, required=True)
    parser.add_argument("--requests", type=Path, nargs="+", required=True)
    parser.add_argument("--count", type=int, default=30, help="requests of each file")
    parser.add_argument("--warm", type=Path, nargs="+", default=[])
    parser.add_argument("--warm-count", type=int, default=200)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(
            options.home, Path(scratch, "home"), ignore=shutil.ignore_patterns("*.sock")
        )
        Console(width=120).print(trio.run(benchmark, options, Home(copy)))


if __name__ == "__main__":
    main()
