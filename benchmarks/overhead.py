"""Time spent outside the model's pass, and whether drafting slows down as shard and prompt grow.

    python -m benchmarks.overhead [FILE...] [--home HOME]

HOME is a warm one, such as a snapshot of `gnusnode bench`; this works on copies. The full
shards hold its edges among made-up ones. "The pass" is `LlamaContext.run`. Learning and tracing
come after an answer, and are not counted.
"""

import argparse
import gc
import shutil
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import trio

from benchmarks.heads import complete
from gnusnode.base.constants import DEFAULT_TENANT, MB
from gnusnode.base.home import Home
from gnusnode.cli.bench.workload import SAMPLE_MEASURED, SAMPLE_WARMING
from gnusnode.inference.chat.prompt.builder import prepare
from gnusnode.inference.chat.roles import role_of
from gnusnode.inference.vtg.edges import EDGES
from gnusnode.node.config import load_config
from gnusnode.node.node import _without_daemon
from gnusnode.teaching.examples.example import by_family, first_of_each
from gnusnode.teaching.examples.files import read_examples
from gnusnode.teaching.heads.requests import jobs_of
from gnusnode.teaching.workspace import greedy_defaults

RUNS = 3
SHARDS_MB = 10, 100
PROMPTS = 700, 7000


class StepTimer:
    """Times the parts of each step that decodes, on the model's own thread."""

    def __init__(self, engine):
        self._engine, batch, self._seconds = engine, engine._batch, Counter()
        self._decoding = False
        self.remembered = 0  # tokens that came from the graph, in the latest measurement
        step = self._timed("step", batch.step)

        def judged_step():
            self._decoding = any(sequence.stats.passes for sequence in batch.running)
            step()

        batch.step, batch._schedule = judged_step, self._timed("draft", batch._schedule)
        engine.model.runtime.run = self._timed("pass", engine.model.runtime.run)

    def _timed(self, name, function):
        def timed(*arguments):
            began = time.perf_counter()
            result = function(*arguments)
            if self._decoding:
                self._seconds.update({name: time.perf_counter() - began, f"{name}s": 1})
            return result

        return timed

    async def measure(self, requests):
        """The share of the time outside the pass, and the drafting of a step in ms: medians."""
        shares, drafting, self.remembered = [], [], 0
        for _ in range(RUNS):
            spent = self._seconds = Counter()
            for request in requests:
                tokens = (await complete(self._engine, request)).tokens
                self.remembered += sum(token.drafter == "vtg_lookup" for token in tokens)
            shares.append(1 - spent["pass"] / spent["step"])
            drafting.append(1000 * spent["draft"] / spent["drafts"])
        return median(shares), median(drafting)


@asynccontextmanager
async def node(options, *settings):
    with tempfile.TemporaryDirectory() as folder:
        if options.home:
            ignore = shutil.ignore_patterns("*.sock")
            shutil.copytree(options.home, folder, ignore=ignore, dirs_exist_ok=True)
        home = Home(Path(folder))
        key = [f"swarm.key_file={file}" for file in home.path.glob("bench.key")]
        config = load_config(home, ["policy.learn=false", *key, *options.set, *settings])
        async with _without_daemon(home, config, nullcontext) as (services, local):
            graph = services.graph

            def requests(cases):
                lines = [(case.id, case.request) for case in cases]
                jobs = jobs_of(lines, greedy_defaults(config.model))
                tenant, model = graph.tenants[DEFAULT_TENANT], local.engine.model
                made = [prepare(job, model, tenant, role=role_of(job)).request for job in jobs]
                return [replace(request, learn=False) for request in made]

            gc.freeze()  # as the daemon does
            yield StepTimer(local.engine), graph, requests


def fill(graph, budget_mb):
    random = np.random.default_rng(0)
    edges = np.zeros(budget_mb * MB // EDGES.itemsize - graph.stats().edges, EDGES)
    edges["state"] = random.integers(2**63, size=len(edges))
    edges["accepts"], edges["depth"] = 1, 8
    graph.add_edges(DEFAULT_TENANT, edges)
    graph.flush()
    stats = graph.stats()
    return f"{stats.edges:,} edges, {stats.bytes / MB:.0f} of {budget_mb} MB"


async def benchmark(options):
    cases = read_examples(options.files or [SAMPLE_MEASURED])
    cases = first_of_each(cases, options.limit)
    if "outside" in options.rows:
        async with node(options) as (timer, _, requests):
            for family, own in by_family(cases).items():
                share, ms = await timer.measure(requests(own))
                print(f"{family}: {share:.1%} outside the pass; drafting {ms:.2f} ms a step")
    for budget_mb in SHARDS_MB if "shard" in options.rows else ():
        async with node(options, f"vtg.budget_mb={budget_mb}") as (timer, graph, requests):
            held = fill(graph, budget_mb)
            _, ms = await timer.measure(requests(first_of_each(cases, 1)))
            print(f"{held}: drafting {ms:.2f} ms a step; {timer.remembered} tokens from the graph")
    if "prompt" in options.rows:
        async with node(options, "model.context=8192") as (timer, _, requests):
            every = requests(read_examples(options.files or [SAMPLE_WARMING]))
            earlier = [token for request in every[:-1] for token in request.prompt]
            for length in PROMPTS:
                prompt = (*earlier * (length // len(earlier) + 1), *every[-1].prompt)[-length:]
                _, ms = await timer.measure([replace(every[-1], prompt=prompt)])
                print(f"A prompt of {len(prompt):,} tokens: drafting {ms:.2f} ms a step")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--home", type=Path)
    parser.add_argument("--limit", type=int, default=2, help="requests of each family")
    parser.add_argument("--rows", nargs="+", default=["outside", "shard", "prompt"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    trio.run(benchmark, parser.parse_args())


if __name__ == "__main__":
    main()
