"""Learns a model's own format of tool calls, by having its template write some."""

import json
import re
from dataclasses import replace
from functools import lru_cache

from gnusnode.chat.prompt.syntax.base import ArgumentSyntax
from gnusnode.chat.prompt.syntax.gemma import GemmaSyntax
from gnusnode.chat.prompt.syntax.json_object import JsonSyntax
from gnusnode.chat.prompt.syntax.python import PythonSyntax
from gnusnode.chat.prompt.syntax.xml import XmlSyntax
from gnusnode.chat.prompt.thinking import thought_marks
from gnusnode.chat.prompt.tool_format import BareJsonFormat, ToolCallFormat
from gnusnode.model.messages import Message, Tool, ToolCall
from gnusnode.model.template import Template
from gnusnode.model.tokenizer import Tokenizer

_SYNTAXES: tuple[ArgumentSyntax, ...] = (
    JsonSyntax(),
    JsonSyntax("compact"),
    PythonSyntax('"'),
    PythonSyntax("'"),
    XmlSyntax(),
    GemmaSyntax(),
)
_ARGUMENTS = {"probe_key": "probe_value"}
_TOOL = Tool("probe_tool", "A probe.", {"type": "object", "properties": {}})
_CALL = ToolCall("probeid00", _TOOL.name, json.dumps(_ARGUMENTS))
_QUESTION, _REPLY = Message("user", "Hello"), Message("assistant", "probe_reply")

# Some templates never write a call. These go by a phrase that only their family's templates have.
_UNWRITTEN = {
    "List of tools:": ToolCallFormat(  # LFM2
        PythonSyntax(), "<|tool_call_start|>[", "(", "]<|tool_call_end|>", ", "
    ),
    "Reasoning Mode:": ToolCallFormat(  # SmolLM3
        JsonSyntax(),
        opening='<tool_call>\n{"name": "',
        middle='", "arguments": ',
        closing="}\n</tool_call>",
        between='}\n</tool_call>\n<tool_call>\n{"name": "',
    ),
}


@lru_cache(maxsize=2)  # a node has a model, and perhaps a judge
def native_format(
    template: Template, tokenizer: Tokenizer, ends: frozenset[int]
) -> ToolCallFormat | None:
    """None if the model has no format of its own, or none that the node can hold it to."""
    found = _written_format(template, [tokenizer.spelling(token) for token in ends])
    found = found or _unwritten_format(template)
    if found is None:
        return None
    if re.fullmatch(r'\{\s*"name":\s*"', found.opening):
        return BareJsonFormat(JsonSyntax("flexible"), found.opening, found.middle, "}", None)
    return replace(found, trigger=_trigger(found.opening, tokenizer))


def _written_format(template: Template, ends: list[str]) -> ToolCallFormat | None:
    if not template.knows_tools or _answer(_REPLY, template, ends).strip() != _REPLY.content:
        return None
    one, two = (_answer(Message("assistant", "", (_CALL,) * n), template, ends) for n in (1, 2))
    for syntax in _SYNTAXES:
        arguments = syntax.write(_ARGUMENTS)
        split = re.compile(f"{_TOOL.name}|{re.escape(arguments)}").split
        parts, more = split(one.strip()), split(two)
        if arguments in one and _CALL.id not in one and len(parts) == 3 and all(parts[:2]):
            opening, middle, closing = parts
            repeats = len(more) == 5 and more[3] == middle
            return ToolCallFormat(syntax, opening, middle, closing, more[2] if repeats else None)
    return None


def _unwritten_format(template: Template) -> ToolCallFormat | None:
    for phrase, known in _UNWRITTEN.items():
        if phrase in template.source:
            shows = template.knows_tools
            return replace(known, template_shows_tools=shows, template_writes_calls=False)
    return None


def _answer(message: Message, template: Template, ends: list[str]) -> str:
    """What the model would write to give this message, less any empty thought."""
    prompt, whole = (template.probe(m, [_TOOL]) for m in ([_QUESTION], [_QUESTION, message]))
    if marks := thought_marks(template.source):
        prompt, whole = marks.removed_from(prompt), marks.removed_from(whole)
    if not whole.startswith(prompt):
        return ""
    return re.split("|".join(map(re.escape, ends)) or "(?!)", whole[len(prompt) :])[0]


def _trigger(opening: str, tokenizer: Tokenizer) -> str:
    """The opening up to a token that is kept for calls. Without one, prose may go on for longer."""
    tokens = tokenizer.encode(opening, special=True)
    for token in tokens:
        spelling = tokenizer.spelling(token)
        is_tag = re.fullmatch(r"<\S+>|\[\S+]", spelling) and spelling in opening
        if is_tag or spelling in tokenizer.controls:
            return opening[: opening.index(spelling) + len(spelling)]
    return opening
