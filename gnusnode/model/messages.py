"""A conversation, before any template has turned it into tokens."""

import json
from dataclasses import dataclass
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
