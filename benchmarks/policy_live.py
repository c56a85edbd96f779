"""Live decoding under the fixed profile, the shipped default, and what is learned from each.

    python -m benchmarks.policy_live --train *.warm.jsonl --test *.test.jsonl [--home WARM]

It learns from the traces of the training requests, or from `--traces`. Then it answers each test
request plainly and under every policy, back to back and in a rotating order, so that a host whose
speed drifts slows all alike. Prompts are cached, and `learn` is false. Run it on a quiet machine.

A cell is the ratio over all runs, with the least and the most of single runs.

    priced      the column before it again, on the cost curve, and so free of noise
    Replay      the speed-up that replay predicts for the learned policy, over the one on the clock
    absolute    the same for tokens a second, which the host's drift does move
    Host        plain decoding's speed on the cost curve, over that on the clock: that drift
    Passes      those that replay predicts, over the real ones
"""

import argparse
import pickle
from collections import Counter, deque
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import trio

from benchmarks.policy_fleet import learn
from benchmarks.policy_traces import add_serving_options, collect, drill_chat, jobs_of
from gnusnode.inference.policy.weights import Policy
from tests.support.chat import answer_of

COLUMNS = {
    "Learned over fixed": lambda ms: ms["fixed"] / ms["learned"],
    "priced": lambda ms: ms["fixed priced"] / ms["learned priced"],
    "Tuned over default": lambda ms: ms["default"] / ms["tuned"],
    "priced ": lambda ms: ms["default priced"] / ms["tuned priced"],
    "Learned over plain": lambda ms: ms["plain"] / ms["learned"],
    "Replay": lambda ms: (ms["plain priced"] / ms["predicted"]) / (ms["plain"] / ms["learned"]),
    "absolute": lambda ms: ms["learned"] / ms["predicted"],
    "Host": lambda ms: ms["plain"] / ms["plain priced"],
    "Passes": lambda ms: ms["predicted passes"] / ms["learned passes"],
}


async def measure(chat, jobs, policies, runs):
    """Total milliseconds of each kind, for each run."""
    totals = [Counter() for _ in range(runs)]
    # A plain answer in shadow mode gives the base time, and what replay predicts.
    arms = deque([("plain", "learned", "shadow"), *((name, name, "on") for name in policies)])

    async def ask(job, policy, speculation):
        chat.engine.policy_service.rollout.active = policies[policy]
        options = replace(job.options, learn=False, speculation=speculation, verify=())
        return await answer_of(chat, replace(job, options=options))

    for job in jobs:
        # Plainly, since a first token that the grammar forces would leave the prompt unread.
        await ask(replace(job, max_tokens=1), "learned", "off")
        for total in totals:
            arms.rotate()
            answers = {name: await ask(job, *how) for name, *how in arms}
            assert len({tuple(t.id for t in one.tokens) for one in answers.values()}) == 1, job.id
            total.update(amounts(answers, chat.engine.costs))
    return totals


def amounts(answers, costs):
    """A draft rides on the prompt's last pass, so that pass counts on the clock and the curve."""
    live, shadow = answers["learned"], answers["plain"].shadow
    first_ms = costs.price(1, live.tokens[0].drafter != "schema_rule")
    found = {
        "predicted": first_ms + shadow.priced_ms,
        "predicted passes": shadow.passes,
        "learned passes": live.account.passes,
    }
    for name, answer in answers.items():
        found[name] = answer.timings.prompt_ms + answer.timings.decode_ms
        found[f"{name} priced"] = first_ms + answer.account.priced_ms
    return found


def show(name, families):
    """One line for these families' runs, as geometric means."""

    def cell(ratio):
        try:
            whole = geometric_mean(ratio(sum(runs, Counter())) for runs in families)
        except ZeroDivisionError:
            return "-"  # those policies did not run
        each = [geometric_mean(map(ratio, run)) for run in zip(*families, strict=True)]
        spread = f" ({min(each):.2f}-{max(each):.2f})" * (max(each) - min(each) > 0.005)
        return f"{whole:.3f}{spread}"

    print(f"| {name} | {' | '.join(map(cell, COLUMNS.values()))} |", flush=True)


async def run(given):
    async with drill_chat(given) as chat:
        if given.traces:
            traces = pickle.loads(given.traces.read_bytes())["train"]
        else:
            traces = await collect(
                chat, given.train, given.train_count, given.max_tokens, given.skip
            )
        policies = {start: Policy.of(start) for start in ("fixed", "default")}
        for name, start in ("learned", "fixed"), ("tuned", "default"):
            policies[name] = learn(traces, chat.engine.costs, start, 4, given.generations)
            print(f"{name}: generation {policies[name].generation} from {start}")
        if policies["tuned"] == policies["default"]:
            del policies["tuned"], policies["default"]
        print(chat.engine.costs)
        print(f"| Requests | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
        families = []
        for file in given.test:
            jobs = jobs_of(file, given.test_count, given.max_tokens)
            families.append(await measure(chat, jobs, policies, given.runs))
            show(file.name, families[-1:])
    show("geometric mean", families)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_serving_options(parser)
    parser.add_argument("--traces", type=Path, help="a file that `policy_traces` made")
    parser.add_argument("--generations", type=int, default=24)
    parser.add_argument("--runs", type=int, default=3)
    trio.run(run, parser.parse_args())
