"""Live decoding under a starting policy, and under what a lone node learns from it.

    python -m benchmarks.policy_live --train *.warm.jsonl --test *.test.jsonl [--set KEY=VALUE]

It serves the training requests and learns from their traces, with no wait between generations.
Then it answers each test request under both policies, back to back and in a rotating order, so that
a host whose speed drifts slows both alike. Prompts are cached, and `learn` is false. Run it on a
quiet machine. A slow device is `--set model.threads=1 --set model.kernels=avx2`.

A cell is the ratio over all runs, with the least and the most of single runs.

    Learned     its speed over the starting policy's, by the clock
    priced      the same on the cost curve, which has no noise, and leaves the drafting out
    Over plain  its speed over plain decoding's. This and the rest need `--plain`
    Replay      the speed-up that replay predicts for it, over that one
    Passes      those that replay predicts, over the real ones
"""

import argparse
from collections import Counter, deque
from dataclasses import replace
from statistics import geometric_mean

import trio

from benchmarks.policy_fleet import learn
from benchmarks.policy_traces import add_serving_options, collect, drill_chat, jobs_of
from gnusnode.inference.policy.decide import decide
from tests.support.chat import answer_of

COLUMNS = {
    "Learned": lambda ms: ms["start"] / ms["learned"],
    "priced": lambda ms: ms["start priced"] / ms["learned priced"],
}
PLAIN_COLUMNS = {
    "Over plain": lambda ms: ms["plain"] / ms["learned"],
    "Replay": lambda ms: (ms["plain priced"] / ms["predicted"]) / (ms["plain"] / ms["learned"]),
    "Passes": lambda ms: ms["predicted passes"] / ms["learned passes"],
}


async def measure(chat, jobs, arms, runs):
    """Total milliseconds of each kind, for each run. An arm is a rollout and a speculation mode."""
    totals, turns = [Counter() for _ in range(runs)], deque(arms)

    async def ask(job, rollout, speculation):
        chat.engine.policy_service.rollout = rollout
        options = replace(job.options, learn=False, speculation=speculation, verify=())
        return await answer_of(chat, replace(job, options=options))

    for job in jobs:
        # Plainly, since a first token that the grammar forces would leave the prompt unread.
        await ask(replace(job, max_tokens=1), arms["start"][0], "off")
        for total in totals:
            answers = {name: await ask(job, *arms[name]) for name in turns}
            assert len({tuple(t.id for t in one.tokens) for one in answers.values()}) == 1, job.id
            total.update(amounts(answers, chat.engine.costs))
            turns.rotate()
        if runs % len(turns) == 0:
            turns.rotate()  # or the same arm would always be the first to see a request
    return totals


def amounts(answers, costs):
    """A draft rides on the prompt's last pass, so that pass counts on the clock and the curve."""
    first_ms = costs.price(1, answers["learned"].tokens[0].drafter != "schema_rule")
    found = {}
    for name, answer in answers.items():
        found[name] = answer.timings.prompt_ms + answer.timings.decode_ms
        found[f"{name} priced"] = first_ms + answer.account.priced_ms
        found[f"{name} passes"] = answer.account.passes
        if answer.shadow:
            found["predicted"] = first_ms + answer.shadow.priced_ms
            found["predicted passes"] = answer.shadow.passes
    return found


def show(name, families, columns):
    """One line for these families' runs, as geometric means."""

    def cell(ratio):
        whole = geometric_mean(ratio(sum(runs, Counter())) for runs in families)
        each = [geometric_mean(map(ratio, run)) for run in zip(*families, strict=True)]
        spread = f" ({min(each):.2f}-{max(each):.2f})" * (max(each) - min(each) > 0.005)
        return f"{whole:.3f}{spread}"

    print(f"| {name} | {' | '.join(map(cell, columns.values()))} |", flush=True)


def describe(start, learned, traces, device):
    print(device.costs)
    print(f"From {len(traces)} traces, generation {learned.active.generation} is in use.")
    for situation in {trace.situation.role: trace.situation for trace in traces}.values():
        before, after = (
            decide(one.policy_for(situation), situation, device) for one in (start, learned)
        )
        changes = [f"+{name}" for name in sorted(after.drafters - before.drafters)]
        changes += [f"-{name}" for name in sorted(before.drafters - after.drafters)]
        print(f"  {situation.role}: depth {before.depth} to {after.depth}", *changes)


async def run(given):
    async with drill_chat(given) as chat:
        service = chat.engine.policy_service
        start = service.rollout
        traces = await collect(chat, given.train, given.train_count, given.max_tokens, given.skip)
        learned = learn(traces, service.device, service.device.settings.start, 1, given.generations)
        describe(start, learned, traces, service.device)
        if learned.active == start.active and not given.plain:
            print("Nothing was promoted, so the speed is the starting policy's.")
            return
        arms, columns = {"start": (start, "on"), "learned": (learned, "on")}, COLUMNS
        if given.plain:  # A plain answer in shadow mode also gives what replay predicts.
            arms["plain"], columns = (learned, "shadow"), COLUMNS | PLAIN_COLUMNS
        print(f"| Requests | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        families = []
        for file in given.test:
            jobs = jobs_of(file, given.test_count, given.max_tokens)
            families.append(await measure(chat, jobs, arms, given.runs))
            show(file.name, families[-1:], columns)
    if len(families) > 1:
        show("geometric mean", families, columns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_serving_options(parser)
    parser.add_argument("--generations", type=int, default=48)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--plain", action="store_true", help="check replay against plain decoding")
    trio.run(run, parser.parse_args())
