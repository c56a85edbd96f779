"""The measured requests: those of the files, and two families that are made here."""

import random
from collections.abc import Sequence
from dataclasses import replace

from gnusnode.cli.bench.workload import BenchError
from gnusnode.teaching.examples.example import Example, by_family, without

SAMPLED = "sampled"  # prose with no temperature, so each contestant samples as it does by default
LONG = "long"  # a prompt that no cache holds, and an answer of one token

_LONG_WORDS = 770  # with a chat template, about 800 tokens
_ONE_TOKEN_EACH = "the a one old new small good man dog house road water day sees takes has and of"


def choose(cases: Sequence[Example], names: Sequence[str] | None, limit: int) -> list[Example]:
    """Up to `limit` requests of each named family, or of all."""
    given = by_family(cases)
    families = {name: [_greedy(case) for case in own[:limit]] for name, own in given.items()}
    # Other prompts than the greedy ones, whose tokens and answers a server may have kept.
    families[SAMPLED] = [_sampled(case) for case in given.get("prose", [])[limit : 2 * limit]]
    families[LONG] = [_long(seed) for seed in range(limit)]
    present = [name for name, own in families.items() if own]
    for name in names or ():
        if name not in present:
            raise BenchError(
                f"There is no family {name}, only {', '.join(present)}. "
                f"`{SAMPLED}` needs more requests of `prose` than --limit."
            )
    return [case for name in dict.fromkeys(names or present) for case in families[name]]


def _greedy(case: Example) -> Example:
    return replace(case, request=case.request | {"temperature": 0})


def _sampled(case: Example) -> Example:
    return replace(case, family=SAMPLED, request=without(case.request, "temperature"))


def _long(seed: int) -> Example:
    words = random.Random(seed).choices(_ONE_TOKEN_EACH.split(), k=_LONG_WORDS)
    messages = [{"role": "user", "content": " ".join(words)}]
    return _greedy(Example(f"{LONG}-{seed}", LONG, {"messages": messages, "max_tokens": 1}))
