"""Shows tools, calls and results to a model whose template knows none of them.

The wording was chosen by measurement on a 360M model, where it decides most of the accuracy. Such a
model picks from a list by position, but it finishes the sentence "The user wants to" by meaning. It
copies any call that it sees in a turn of its own, so earlier calls are told in the user's turn.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gnusnode.inference.chat.prompt.syntax.json_object import JsonSyntax
from gnusnode.inference.chat.prompt.tool_format import ToolCallFormat
from gnusnode.inference.model.messages import Message, Tool, ToolCall, merged

_NO_TOOL = "ask something else"
PLAIN = ToolCallFormat(
    JsonSyntax(any_order=False),
    opening="The user wants to ",
    middle=": ",
    closing="",
    between=" and ",
    reply=f"The user wants to {_NO_TOOL}. Answer: ",
)

# With no instruction at the end, the model ignores a result. With one, it may say it back.
_AFTER_RESULTS = "Answer in plain words."
ECHOES = (r"/(?i:\s*(answer|in plain|plain))/", "/(?is:.*(answer in plain|plain words))/")

# Most descriptions of an argument repeat its name, and cost time. These say how to write it.
_SHOWS_FORM = re.compile(r"e\.g|example|format|such as|[ (]['\"`]\w", re.IGNORECASE)
_WORD = re.compile(r"[A-Z][a-z]{3,}|[a-z]{4,}")
_STEM_LENGTH = 5
_CONJUNCTION = r"\b(?:and|then|also)\b|;"
MAX_PARTS = 8


def next_tools(messages: Sequence[Message], tools: Sequence[Tool], *, must: bool) -> list[Tool]:
    """Those that may be called now. Offered a tool, a small model calls it, needed or not."""
    question, calls = last_question(messages)
    used = {call.name for call in calls}
    again = used if _undone(question, calls) else set()
    fresh = [tool for tool in tools if tool.name not in used - again]
    if must or not used:
        return fresh or list(tools)
    scores = dict(zip((tool.name for tool in tools), _scores(question, tools), strict=True))
    return [tool for tool in fresh if tool.name in again or scores[tool.name] >= 1]


def with_tools(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    offered: Sequence[Tool],
    *,
    must: bool,
    hints: bool = True,
) -> list[Message]:
    """The conversation in system, user and assistant turns alone."""
    turns = _without_tool_turns(messages)
    if not offered:
        if hints and messages and messages[-1].role == "tool":
            turns[-1] = Message("user", f"{turns[-1].content}\n\n{_AFTER_RESULTS}")
        return turns
    if turns[-1].role != "user":
        turns.append(Message("user", "Go on."))
    turns = [Message(t.role, f"User: {t.content}") if t.role == "user" else t for t in turns]
    question, calls = last_question(messages)
    if hints and calls and (undone := _undone(question, calls)):
        question = undone[0]
        turns[-1] = Message("user", f"{turns[-1].content}\n\nUser: Now {question}")
    if hints and (hint := _hint(question, offered, must)):
        turns[-1] = Message("user", f"{turns[-1].content}\n(wants to {hint})")
    lines = ["Tools:", *map(_signature, tools), *[f"- {_NO_TOOL}: No tool is needed."] * (not must)]
    first = next(index for index, turn in enumerate(turns) if turn.role == "user")
    turns[first] = Message("user", "\n".join([*lines, "", turns[first].content]))
    return turns


def _without_tool_turns(messages: Sequence[Message]) -> list[Message]:
    """Results are told in the user's turn. A call is quoted once, however many results it has."""
    turns: list[Message] = []
    calls: dict[str | None, str] = {}
    for message in messages:
        calls |= {call.id: f"{call.name}({call.arguments})" for call in message.tool_calls}
        if message.role == "tool":
            call = calls.pop(message.tool_call_id, "A tool")
            turns.append(Message("user", f"{call} returned: {message.content}"))
        elif message.content or not message.tool_calls:
            turns.append(replace(message, tool_calls=()))
    if not any(message.role == "tool" for message in messages):
        return turns or [Message("user", "")]
    return merged(turns)


def _undone(question: str, calls: Sequence[ToolCall]) -> list[str]:
    """Of a request in several parts, those that no call has taken an argument from."""
    if not re.search(_CONJUNCTION, question, re.IGNORECASE):
        return []
    pieces = re.split(f"{_CONJUNCTION}|, ", question, maxsplit=MAX_PARTS, flags=re.IGNORECASE)
    parts = [piece.strip(" ,") for piece in pieces if piece.strip(" ,")]
    if len(calls) >= len(parts):
        return []
    undone = {index: _words(part) for index, part in enumerate(parts)}
    for call in calls:
        taken = _words(" ".join(map(str, call.parsed_arguments().values())))
        # The part that shares most is this call's, and so is any that holds what that one lacks.
        own = undone.pop(max(undone, key=lambda index: len(undone[index] & taken)))
        undone = {index: words for index, words in undone.items() if not words & (taken - own)}
        if not undone:
            break
    return [parts[index] for index in undone]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.casefold()))


def _signature(tool: Tool) -> str:
    properties = tool.parameters.get("properties", {})
    required = tool.parameters.get("required", [])
    arguments, notes = [], []
    for name, given in properties.items() if isinstance(properties, dict) else ():
        schema: dict[str, Any] = given if isinstance(given, dict) else {}
        if isinstance(required, list) and name in required:
            arguments.append(name)
        elif schema.get("default") is not None:
            arguments.append(f"{name}={json.dumps(schema['default'], ensure_ascii=False)}")
        else:
            arguments.append(f"{name}?")
        if _SHOWS_FORM.search(description := str(schema.get("description", ""))):
            notes.append(f"\n  {name}: {description}")
    about = f": {' '.join(tool.description.split())}" if tool.description else ""
    return f"- {tool.name}({', '.join(arguments)}){about}{''.join(notes)}"


def _hint(question: str, tools: Sequence[Tool], must: bool) -> str | None:
    """The tool whose words the question clearly shares, if the model might miss it.

    After "wants to", a name that starts with `get` or `calculate` suits any question, and wins.
    """
    if must and len(tools) == 1:
        return None
    scores = _scores(question, tools)
    second, best = sorted([0.0, *scores])[-2:]
    name = tools[scores.index(best)].name
    verb = re.split(r"[^a-z]", name[:1].lower() + name[1:])[0]
    said = verb in re.findall(r"[a-z]+", question.lower())
    return name if best - second >= 1 and not said else None


def _scores(question: str, tools: Sequence[Tool]) -> list[float]:
    """Words that each tool shares with the question. One that several tools have counts less."""
    asked = _stems(question)
    shared = [_stems(f"{tool.name} {tool.description}") & asked for tool in tools]
    holders = Counter(stem for stems in shared for stem in stems)
    # Sorted, because a sum of floats depends on its order, and the prompt must not.
    return [sum(1 / holders[stem] for stem in sorted(stems)) for stems in shared]


def _stems(text: str) -> set[str]:
    return {word.lower()[:_STEM_LENGTH].removesuffix("s") for word in _WORD.findall(text)}


def last_question(messages: Sequence[Message]) -> tuple[str, tuple[ToolCall, ...]]:
    """The user's latest words, and the calls that have been made since."""
    index = max((i for i, message in enumerate(messages) if message.role == "user"), default=-1)
    calls = tuple(call for message in messages[index + 1 :] for call in message.tool_calls)
    return messages[index].content if index >= 0 else "", calls
