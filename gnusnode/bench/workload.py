"""The requests of a benchmark, and what counts as a right answer to one that has no label."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

from gnusnode.constants import Json
from gnusnode.errors import GnusError
from gnusnode.examples.example import Example, by_family
from gnusnode.examples.judge import judge, parsed

PRIMER_TOKENS = 32  # an answer that ends among the tokens that a grammar forces reads no prompt


class BenchError(GnusError):
    """The benchmark cannot go on: its input is wrong, or a server failed."""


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
        caps = [cap for cap in ("max_tokens", "max_completion_tokens") if cap in case.request]
        limits = dict.fromkeys(caps or ["max_tokens"], PRIMER_TOKENS)
        request = case.request | {"messages": messages} | limits
        return Example(f"primer for {case.id}", case.family, request)

    every = [primer(case) for case in cases]
    uses = Counter(map(prompt_digest, every))
    return list({prompt_digest(c): c for c in every if uses[prompt_digest(c)] > 1}.values())


def is_right(case: Example, message: Json) -> bool | None:
    """None where nothing says what is right."""
    if case.is_labelled:
        return judge(case, message).right
    if expect := _tool_named_by_id(case):
        return judge(replace(case, expect=expect), message).right
    match case.schema, parsed(message["content"]):
        case {"properties": {"name": {"type": "string"}}}, {"name": str(name)} if name.strip():
            return name.strip().casefold() in case.question.casefold()
        case {"properties": {"name": {"type": "string"}}}, _:
            return False
    return None


def _tool_named_by_id(case: Example) -> Json:
    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text).casefold()

    parts = {letters(part) for part in case.id.split("-")}
    named = [tool["name"] for tool in case.tools if letters(tool["name"]) in parts]
    return {"tool": named[0]} if len(named) == 1 else {}
