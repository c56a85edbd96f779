"""Live decoding under the fixed profile, the shipped default, and what is learned from each.

    python -m tests.drills.policy_live --train *.warm.jsonl --test *.test.jsonl [--home WARM]

It learns from the traces of the training requests, or from `--traces`. Then it answers each test
request under every policy in turn, with its prompt cached and `learn: false`. A plain answer in
shadow mode gives the base time, and the speed that replay predicts. Run it on a quiet machine.
Each `priced` column is the one before it again, on the cost curve, and so free of noise.
"""

import argparse
import pickle
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import trio

from gnusnode.policy.matrices import Policy
from tests.drills.policy_fleet import learn
from tests.drills.policy_traces import add_serving_options, collect, drill_desk, jobs_of
from tests.engine.desks import answer_of

COLUMNS = (
    "Learned over fixed",
    "priced",
    "Tuned over default",
    "priced",
    "Learned over plain",
    "Predicted over live",
    "priced",
)


async def measure(desk, jobs, policies, runs):
    """Total milliseconds of each kind, for each run."""
    totals = [defaultdict(float) for _ in range(runs)]

    async def ask(job, policy, speculation="on"):
        desk.engine.governor.tenure.active = policies[policy]
        options = replace(job.options, learn=False, speculation=speculation, verify=())
        return await answer_of(desk, replace(job, options=options))

    def wall_ms(answer):
        return answer.timings.prompt_ms + answer.timings.decode_ms  # drafts ride on both

    for job in jobs:
        # Plainly, since a first token that the grammar forces would leave the prompt unread.
        await ask(replace(job, max_tokens=1), "default", "off")
        plain = await ask(job, "learned", "shadow")
        step_ms = desk.engine.costs(1)
        predicted = (plain.shadow.plain_ms + step_ms) / (plain.shadow.priced_ms + step_ms)
        for total in totals:
            total["plain"] += wall_ms(plain)
            total["predicted"] += wall_ms(plain) / predicted
            total["predicted priced"] += plain.shadow.priced_ms + step_ms
            for name in policies:
                answer = await ask(job, name)
                assert [t.id for t in answer.tokens] == [t.id for t in plain.tokens], job.id
                total[name] += wall_ms(answer)
                total[f"{name} priced"] += answer.account.priced_ms + step_ms
    return totals


def ratios(total):
    pairs = [
        ("fixed", "learned"),
        ("fixed priced", "learned priced"),
        ("default", "tuned"),
        ("default priced", "tuned priced"),
        ("plain", "learned"),
        ("learned", "predicted"),
        ("learned priced", "predicted priced"),
    ]
    return [total[slow] / total[fast] for slow, fast in pairs]


def show(name, runs):
    cells = (" / ".join(f"{one:.3f}" for one in column) for column in zip(*runs, strict=True))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


async def run(given):
    async with drill_desk(given) as desk:
        if given.traces:
            traces = pickle.loads(given.traces.read_bytes())["train"]
        else:
            traces = await collect(
                desk, given.train, given.train_count, given.max_tokens, given.skip
            )
        policies = {start: Policy.of(start) for start in ("fixed", "default")}
        for name, start in ("learned", "fixed"), ("tuned", "default"):
            policies[name] = learn(traces, desk.engine.costs, start, 4, given.generations)
            print(f"{name}: generation {policies[name].generation} from {start}")
        print(f"| Requests | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
        families = []
        for file in given.test:
            jobs = jobs_of(file, given.test_count, given.max_tokens)
            families.append(
                [ratios(one) for one in await measure(desk, jobs, policies, given.runs)]
            )
            show(file.name, families[-1])
    runs = zip(*families, strict=True)
    show("geometric mean", [list(map(geometric_mean, zip(*one, strict=True))) for one in runs])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_serving_options(parser)
    parser.add_argument("--traces", type=Path, help="a file that `policy_traces` made")
    parser.add_argument("--generations", type=int, default=24)
    parser.add_argument("--runs", type=int, default=3)
    trio.run(run, parser.parse_args())
