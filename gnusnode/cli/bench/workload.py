"""The requests of a benchmark."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from gnusnode.base.errors import GnusError
from gnusnode.teaching.examples.example import TOKEN_CAPS, Example, by_family, first_of_each
from gnusnode.teaching.examples.files import read_examples

# The project wrote these. No edit is among the warming requests: it would teach the measured file.
SAMPLE_MEASURED = Path(__file__).parent / "sample/measured.jsonl"
SAMPLE_WARMING = Path(__file__).parent / "sample/warming.jsonl"
PRIMER_TOKENS = 32  # an answer that ends among the tokens that a grammar forces reads no prompt


class BenchError(GnusError):
    """The benchmark cannot go on: its input is wrong, or a server failed."""


def choose_cases(
    files: Sequence[Path] = (),
    warm_files: Sequence[Path] = (),
    limit: int | None = None,
    warm_limit: int | None = None,
) -> tuple[list[Example], list[Example]]:
    """What to measure and what to warm up on: the files' requests, or else the built-in ones."""
    measured = read_examples(files or [SAMPLE_MEASURED])
    warm = read_examples(warm_files if files or warm_files else [SAMPLE_WARMING])
    return first_of_each(measured, limit), first_of_each(warm, warm_limit)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def prompt_digest(case: Example) -> str:
    return digest([case.request["messages"], case.request.get("tools")])


def mixed(cases: Iterable[Example]) -> list[Example]:
    """The families in rotation."""
    return [case for case in chain(*zip_longest(*by_family(cases).values())) if case]


def primers(cases: Sequence[Example]) -> list[Example]:
    """For each system prompt that several cases share, a request that puts only it in the cache."""

    def primer(case: Example) -> Example:
        system = [
            m for m in case.request["messages"][:1] if m.get("role") in ("system", "developer")
        ]
        messages = [*system, {"role": "user", "content": "."}]
        caps = [cap for cap in TOKEN_CAPS if cap in case.request]
        limits = dict.fromkeys(caps or ["max_tokens"], PRIMER_TOKENS)
        request = case.request | {"messages": messages} | limits
        return Example(f"primer for {case.id}", case.family, request)

    every = [primer(case) for case in cases]
    uses = Counter(map(prompt_digest, every))
    return list({prompt_digest(c): c for c in every if uses[prompt_digest(c)] > 1}.values())
