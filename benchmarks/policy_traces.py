"""Serve real requests and keep their traces, for `policy_replay`.

    python -m benchmarks.policy_traces traces.pickle --train *.warm.jsonl --test *.test.jsonl

A line of a file is {"request": a chat-completions body}. The files take turns, as in real traffic.
"""

import argparse
import pickle
import shutil
import tempfile
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import trio

from gnusnode.base.home import Home
from gnusnode.node.config import load_config
from gnusnode.node.node import open_answerer
from tests.support.chat import answer_of, jobs_in


def add_serving_options(parser):
    parser.add_argument("--train", type=Path, nargs="*", default=[])
    parser.add_argument("--test", type=Path, nargs="+", required=True)
    parser.add_argument("--train-count", type=int, default=16, help="requests from each file")
    parser.add_argument("--test-count", type=int, default=8, help="requests from each file")
    parser.add_argument(
        "--skip", type=int, default=0, help="training requests that --home has seen"
    )
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--home", type=Path, help="a warm home to start from; it is only copied")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")


@asynccontextmanager
async def drill_chat(given):
    """A lone node whose policy stays as the benchmark sets it."""
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        if given.home:
            ignore = shutil.ignore_patterns("*.sock", "policy.json")
            shutil.copytree(given.home, folder, ignore=ignore, dirs_exist_ok=True)
        config = load_config(home, [*given.set, "policy.learn=false", "policy.promote=false"])
        async with open_answerer(home, config) as chat:
            yield chat


def jobs_of(file, count, max_tokens, skip=0):
    jobs = jobs_in(file, skip + count)[skip:]
    return [replace(job, max_tokens=min(job.max_tokens or max_tokens, max_tokens)) for job in jobs]


async def collect(chat, files, count, max_tokens, skip=0):
    policy_service, traces = chat.engine.policy_service, []
    policy_service.wants_trace, policy_service.record = lambda: True, traces.append
    for turn in zip(*(jobs_of(file, count, max_tokens, skip) for file in files), strict=False):
        for job in turn:
            await answer_of(chat, job)
    await chat.engine.forget("nobody")  # returns once the last answer has been learned
    return traces


async def run(given):
    async with drill_chat(given) as chat:
        train = await collect(chat, given.train, given.train_count, given.max_tokens, given.skip)
        test = await collect(chat, given.test, given.test_count, given.max_tokens)
        corpus = {"train": train, "test": test, "costs": chat.engine.costs}
    given.output.write_bytes(pickle.dumps(corpus))
    print(f"{len(train)} traces to train on and {len(test)} to test on, in {given.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    add_serving_options(parser)
    trio.run(run, parser.parse_args())
