"""A conversation, and ways to reshape it for templates that accept less than the API does."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any, Literal

Schema = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: Schema


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool by the model."""

    id: str
    name: str
    arguments: str  # JSON text

    def parsed_arguments(self) -> dict[str, Any]:
        """An object, as templates expect, though clients also send "", null and broken JSON."""
        try:
            value = json.loads(self.arguments or "null")
        except (ValueError, RecursionError):
            value = self.arguments
        if isinstance(value, dict):
            return value
        return {} if value is None else {"arguments": value}


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str = ""  # what an assistant thought before it answered


@dataclass(frozen=True)
class Omitted:
    """What a specialist has learnt by heart, so that its prompts can leave it out."""

    instructions: str | None = None  # a system message
    tools: tuple[Tool, ...] = ()
    note: str = ""  # what one request adds to these, such as the date, which the prompt must show


def alternating(messages: Sequence[Message]) -> list[Message]:
    """One system message at most, then the user and the assistant in turn, one call at a time."""
    system = list(takewhile(_is_system, messages))
    rest = [replace(m, role="user") if _is_system(m) else m for m in messages[len(system) :]]
    if not rest or rest[0].role != "user":
        rest.insert(0, Message("user", ""))
    return merged([*system, *_single_calls(rest)])


def with_replies(messages: Sequence[Message]) -> list[Message]:
    """The assistant has a word between a result and the user's next turn."""
    turns: list[Message] = []
    for message in messages:
        if message.role == "user" and turns and turns[-1].role == "tool":
            turns.append(Message("assistant", "OK."))
        turns.append(message)
    return turns


def without_system(messages: Sequence[Message]) -> list[Message]:
    """What the system said is said by the user."""
    if not any(map(_is_system, messages)):
        return list(messages)
    return merged([replace(m, role="user") if _is_system(m) else m for m in messages])


def merged(messages: Sequence[Message]) -> list[Message]:
    """Neighbours of one role become one turn, unless they are calls or results."""
    turns = []
    for (role, called), group in groupby(messages, lambda m: (m.role, bool(m.tool_calls))):
        run = list(group)
        if role == "tool" or called:
            turns += run
        else:
            turns.append(replace(run[-1], content="\n\n".join(m.content for m in run if m.content)))
    return turns


def _single_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call of a turn gets a turn of its own, just before its result."""
    waiting: list[Message] = []
    for message in messages:
        if message.role != "tool":
            yield from waiting
            waiting = [Message("assistant", "", (call,)) for call in message.tool_calls]
            if waiting:
                waiting[0] = replace(message, tool_calls=message.tool_calls[:1])
                continue
        elif waiting:
            ids = [turn.tool_calls[0].id for turn in waiting]
            yield waiting.pop(ids.index(message.tool_call_id) if message.tool_call_id in ids else 0)
        yield message
    yield from waiting


def _is_system(message: Message) -> bool:
    return message.role == "system"


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
