"""How a model spells tool calls, and how to learn that from its template."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from gnusnode.errors import BadRequest
from gnusnode.model.messages import Message, Tool, ToolCall
from gnusnode.model.template import Template
from gnusnode.model.tokenizer import Tokenizer

_PROBE_TOOL = Tool("probe_tool", "A probe.", {"type": "object", "properties": {}})
_PROBE_CALL = ToolCall("probeid00", _PROBE_TOOL.name, json.dumps({"probe_key": 1}))
_PROBE_PARTS = re.compile(r'probe_tool|\{\s*"probe_key":\s*1\s*\}')
# Reasoning models start every answer so, and it must not count as the opening of a call.
_NO_THOUGHT = re.compile(r"^\s*<think>\s*</think>\s*")


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are `opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing`."""

    opening: str
    middle: str
    closing: str
    between: str | None  # None if the model makes one call at a time
    reply: str = ""  # if set, an answer that calls nothing must begin with it


@lru_cache(maxsize=1)
def native_format(
    template: Template, tokenizer: Tokenizer, ends: frozenset[int]
) -> ToolCallFormat | None:
    """Learnt by having the template write calls. None if it cannot, or not as a name and JSON."""
    one = _answer_with(1, template, tokenizer, ends) if template.knows_tools else []
    parts = _PROBE_PARTS.split(_NO_THOUGHT.sub("", tokenizer.decode(one)))
    if len(parts) != 3 or not all(parts[:2]):
        return None
    opening, middle, closing = parts
    two = _answer_with(2, template, tokenizer, ends)
    parts = _PROBE_PARTS.split(tokenizer.decode(two))
    return ToolCallFormat(opening, middle, closing, parts[2] if len(parts) == 5 else None)


def _answer_with(
    calls: int, template: Template, tokenizer: Tokenizer, ends: Collection[int]
) -> list[int]:
    """The tokens of an answer that makes the calls; none if its text would not show them."""
    question = Message("user", "Hello")
    answer = Message("assistant", "", (_PROBE_CALL,) * calls)
    try:
        prompt = template.render([question], [_PROBE_TOOL])
        whole = template.render([question, answer], [_PROBE_TOOL])
    except BadRequest:
        return []
    tokens = list(takewhile(lambda token: token not in ends, whole[len(prompt) :]))
    visible = all(map(tokenizer.piece, tokens)) and _PROBE_CALL.id not in tokenizer.decode(tokens)
    return tokens if visible and whole[: len(prompt)] == prompt else []
