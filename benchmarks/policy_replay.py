"""What EGGROLL gains in replay, on traces that it never trained on.

    python -m benchmarks.policy_replay traces.pickle [gain] [grid] [swarm] [liars]

`policy_traces` makes the file. It is a pickle, so use only one that you made.
"""

import argparse
import itertools
import pickle
import random
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from benchmarks import policy_fleet as fleet
from benchmarks.policy_fleet import Honest, TestSet, buffer_of, device_with, evolve
from gnusnode.inference.policy.decide import decide
from gnusnode.inference.policy.learning.fitness import speed
from gnusnode.inference.policy.replay.single import replay
from gnusnode.inference.policy.weights import Policy
from tests.support.traces import CURVES, OPEN, batch_of

FIXED = Policy.of("fixed")
GRID = {
    "depth": (2, 4, 8, 16, 32),
    "threshold": (0.0, 0.2, 0.4, 0.6, 0.9),
    "branches": (1, 2),
    "rollback_weight": (0.5, 1.0, 2.0),
}


def speeds(rollout, traces, costs):
    """Speed against plain decoding, for each kind of request."""
    sums = {}
    for trace in traces:
        policy = rollout.policy_for(trace.situation)
        account = replay(trace, decide(policy, trace.situation, device_with(costs)), costs)
        name = f"{trace.situation.role} {trace.situation.family[:4]}"
        sums[name] = sums.get(name, 0) + np.array([account.plain_ms, account.priced_ms])
    return {name: plain / priced for name, (plain, priced) in sorted(sums.items())}


def gain(corpus, given):
    """From each start, on the traces' own cost curve."""
    costs = corpus["costs"]
    for start in ("fixed", "default"):
        learned = fleet.learn(corpus["train"], device_with(costs), start, 4, given.generations)
        unlearned = replace(learned, active=learned.start)
        before, after = (speeds(one, corpus["test"], costs) for one in (unlearned, learned))
        gains = {name: after[name] / before[name] for name in before}
        print(
            f"from {start}: {geometric_mean(before.values()):.3f}x plain, then "
            f"{geometric_mean(after.values()):.3f}x (generation {learned.active.generation}); "
            f"gain {geometric_mean(gains.values()):.3f}x"
        )
        print("  " + ", ".join(f"{name} {ratio:.3f}" for name, ratio in gains.items()))


def grid(corpus, given):
    """One policy, learned by two nodes with each curve, against the best setting for each curve.

    The grid is searched on the test traces themselves, which favours it.
    """
    devices = {name: device_with(costs) for name, costs in CURVES.items()}
    buffers = {name: buffer_of(corpus["train"], device) for name, device in devices.items()}
    nodes = [
        Honest(f"{name} {n}", buffers[name], devices[name], FIXED)
        for name in buffers
        for n in (0, 1)
    ]
    *_, learned = evolve(nodes, given.generations)
    settings = [dict(zip(GRID, one, strict=True)) for one in itertools.product(*GRID.values())]
    for name, device in devices.items():
        alternatives = [replace(OPEN, **setting) for setting in settings]
        each = []
        for one in TestSet(corpus["test"], device).samples:
            choices = batch_of([*alternatives, decide(learned, one.situation, device)])
            ms = one.cost(choices, device.costs).ms
            each.append(speed(one.plain_ms, ms, device.costs))
        *fixed, ours = np.exp(np.mean(each, axis=0))
        best = int(np.argmax(fixed))
        print(
            f"{name}: {ours:.3f}x plain, {ours / fixed[best]:.1%} of the grid's best "
            f"({fixed[best]:.3f}x at {settings[best]})"
        )


def swarm(corpus, given):
    """Generations until the candidate has 95% of the gain that a lone node gets in the end."""
    device = device_with(corpus["costs"])
    buffer, test_set = buffer_of(corpus["train"], device), TestSet(corpus["test"], device)

    def curve(name, size, generations):
        nodes = [Honest(f"{name} {n}", buffer, device, FIXED) for n in range(size)]
        return map(test_set.fitness, evolve(nodes, generations))

    def reached(fitnesses):
        return next((n for n, fitness in enumerate(fitnesses, 1) if fitness >= target), np.inf)

    alone = [list(curve(f"alone {run}", 1, 2 * given.generations)) for run in range(3)]
    start = test_set.fitness(FIXED)
    target = start + 0.95 * (median(run[-1] for run in alone) - start)
    together = [reached(curve(f"swarm {run}", 32, given.generations)) for run in range(3)]
    print(f"from fitness {start:.3f} to {target:.3f}, in three runs each:")
    print(f"  1 node: {[reached(run) for run in alone]} generations; 32 nodes: {together}")


def liars(corpus, given):
    """Eight nodes, two of them bad. Each has its own half of the training traces."""
    device = device_with(corpus["costs"])
    test_set, train = TestSet(corpus["test"], device), corpus["train"]
    buffers = [buffer_of(random.Random(n).sample(train, len(train) // 2), device) for n in range(8)]
    baseline = None
    for bad in (Honest, fleet.Inverter, fleet.Saboteur, fleet.Replayer, fleet.NotANumber):
        kinds = [Honest] * 6 + [bad] * 2
        nodes = [kind(f"node {n}", buffers[n], device, FIXED) for n, kind in enumerate(kinds)]
        changes = []
        for candidate in evolve(nodes, given.generations):
            for node in nodes[:6]:
                before = node.rollout.active
                node.review(candidate)
                if node.rollout.active != before:
                    changes.append(
                        test_set.fitness(node.rollout.active) / test_set.fitness(before) - 1
                    )
        active = geometric_mean(test_set.fitness(node.rollout.active) for node in nodes[:6])
        baseline = baseline or (test_set.fitness(candidate), active)
        print(
            f"{bad.__name__}: candidate {test_set.fitness(candidate) / baseline[0] - 1:+.2%}, "
            f"in use {active / baseline[1] - 1:+.2%}; {len(changes)} promotions, "
            f"{sum(change < 0 for change in changes)} worse on the test traces, "
            f"the worst {min(changes, default=0):+.2%}",
            flush=True,
        )


if __name__ == "__main__":
    rows = {row.__name__: row for row in (gain, grid, swarm, liars)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("rows", nargs="*", default=list(rows), metavar="ROW")
    parser.add_argument("--generations", type=int, default=24)
    given = parser.parse_args()
    for name in given.rows:
        rows[name](pickle.loads(given.traces.read_bytes()), given)
