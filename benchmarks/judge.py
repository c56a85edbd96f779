"""How well `verifier_elm` tells good answers from corrupted ones.

    python -m benchmarks.judge [--model NAME] [--pairs N] [--seed N]

Each pair is a made-up prompt with a right answer and a corrupted one, so the labels are certain.
AUC is the chance that a right answer scores above a corrupted one: 0.5 is guessing.
"""

import argparse
import random
from collections import defaultdict
from itertools import cycle, islice

import trio

from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.messages import Message
from gnusnode.inference.model.settings import DEFAULT_MODEL, ModelSettings
from gnusnode.inference.verifiers.settings import VerifySettings
from gnusnode.inference.verifiers.verifier import VerifierInput
from gnusnode.inference.verifiers.verifier_elm import chance_of_yes, question
from tests.support.chat import running_chat

NAMES = ["Amara", "Boris", "Chen", "Dalia", "Emil", "Farid", "Greta", "Hugo", "Ines", "Jonas"]
TOWNS = ["Lyon", "Osaka", "Perth", "Quito", "Riga", "Split", "Tunis", "Utrecht", "Varna", "York"]
TRADES = ["baker", "nurse", "pilot", "welder", "teacher", "lawyer", "farmer", "dentist"]
ASIDES = [
    "Boil the pasta in salted water for ten minutes.",
    "The violin has four strings, tuned in fifths.",
    "Penguins cannot fly, but they swim very well.",
    "Restart the router, then try the connection again.",
]
KINDS = ["wrong name", "wrong number", "negated", "wrong field", "wrong sum", "off topic"]


def pair(kind, rng):
    """A prompt, a right answer and a corrupted one."""
    name, trade = rng.choice(NAMES), rng.choice(TRADES)
    (town, elsewhere), (age, other) = rng.sample(TOWNS, 2), rng.sample(range(21, 70), 2)
    text = f"{name} is a {trade} in {town} and is {age} years old."
    where, lives = f"{text} Where does {name} work?", f"{name} works in {town}."
    old, record = f"{name} is {{}} years old.", '{{"name": "' + name + '", "town": "{}"}}'
    return {
        "wrong name": (where, lives, lives.replace(town, elsewhere)),
        "wrong number": (f"{text} How old is {name}?", old.format(age), old.format(other)),
        "negated": (
            f"{text} Is {name} a {trade}?",
            f"{name} is a {trade}.",
            f"{name} is not a {trade}.",
        ),
        "wrong field": (
            f"Give the name and town as JSON. {text}",
            record.format(town),
            record.format(elsewhere),
        ),
        "wrong sum": (
            f"What is {age} plus {other}?",
            f"It is {age + other}.",
            f"It is {age + other + rng.randint(3, 19)}.",
        ),
        "off topic": (where, lives, rng.choice(ASIDES)),
    }[kind]


def auc(scores):
    wins = sum((good > bad) + (good == bad) / 2 for good, _ in scores for _, bad in scores)
    return wins / len(scores) ** 2


async def score(chat, prompt, answer):
    case = VerifierInput((Message("user", prompt),), answer, tenant="default")
    return chance_of_yes(await chat.judge(case, question(case))) or 0.0


async def measure(model, pairs, seed):
    rng, by_kind = random.Random(seed), defaultdict(list)
    async with running_chat(model) as chat:
        for kind in islice(cycle(KINDS), pairs):
            prompt, good, bad = pair(kind, rng)
            by_kind[kind].append((await score(chat, prompt, good), await score(chat, prompt, bad)))
    return {**by_kind, "all": [each for scores in by_kind.values() for each in scores]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--pairs", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threshold", type=float, default=VerifySettings().judge_threshold)
    given = parser.parse_args()
    model = load_model(ModelSettings(name=given.model, threads=given.threads, context=1024))
    print("| Corruption | Pairs | AUC | Right answers passed | Corrupted ones failed |")
    print("|---|---|---|---|---|")
    for kind, scores in trio.run(measure, model, given.pairs, given.seed).items():
        passed = sum(good >= given.threshold for good, _ in scores) / len(scores)
        caught = sum(bad < given.threshold for _, bad in scores) / len(scores)
        print(f"| {kind} | {len(scores)} | {auc(scores):.2f} | {passed:.0%} | {caught:.0%} |")


if __name__ == "__main__":
    main()
