"""What an answer may be, and that as one grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from gnusnode.chat.prompt.json_schema import enforceable
from gnusnode.chat.prompt.tool_format import ToolCallFormat
from gnusnode.errors import BadRequest
from gnusnode.model.messages import Schema, Tool, ToolCall

MAX_CALLS = 8


@dataclass(frozen=True)
class OutputConstraints:
    """The tools and the schema that an answer must keep to."""

    call_format: ToolCallFormat
    tools: tuple[Tool, ...] = ()  # those that may be called
    must_call: bool = False
    several_calls: bool = False
    schema: Schema | None = None  # of the content

    @property
    def lead(self) -> str:
        """What content starts with in the model's text, to tell it from a call."""
        return self.call_format.reply if self.tools else ""

    @property
    def mixed(self) -> bool:
        """Whether calls may follow content. If not, an answer is one or the other."""
        return bool(self.tools) and not (self.must_call or self.lead or self.schema is not None)

    def grammar(self, whitespace: str) -> str | None:
        """None if the answer is free text."""
        if not self.tools and self.schema is None:
            return None
        opening, lead = _literal(self.call_format.opening), _literal(self.lead)
        starts = [f"{opening} calls"] if self.tools else []
        rules = self._call_rules(whitespace) if self.tools else []
        if self.mixed:
            # Free text becomes calls if ever it spells their opening.
            starts = ["TEXT", "prose calls"]
            rules.append(f"prose[lazy]: TEXT {opening}")
        elif not self.must_call:
            starts.append(f"{lead} {self._content(whitespace)}")
        return "\n".join(["start: " + " | ".join(starts), *rules, "TEXT: /(?s:.*)/"])

    def write(self, content: str, calls: Sequence[ToolCall]) -> str:
        """The text that the model must write to give this answer."""
        if not calls:
            return self.lead + content
        form = self.call_format
        written = (call.name + form.middle + call.arguments for call in calls)
        return form.opening + (form.between or "").join(written) + form.closing

    def _content(self, whitespace: str) -> str:
        if self.schema is None:
            return "TEXT"
        return "%json " + enforceable(self.schema, whitespace, "response_format")

    def _call_rules(self, whitespace: str) -> list[str]:
        call_format, more = self.call_format, ""
        if self.several_calls and call_format.between is not None:
            more = f"({_literal(call_format.between)} call){{0,{MAX_CALLS - 1}}}"
        calls = (
            f"{_literal(tool.name + call_format.middle)} %json "
            + enforceable(_arguments(tool), whitespace, f"tools.{tool.name}.parameters")
            for tool in self.tools
        )
        return [
            f"calls: call {more} {_literal(call_format.closing)}",
            "call: " + " | ".join(calls),
        ]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _arguments(tool: Tool) -> Schema:
    """Arguments are always an object, and an empty one for a tool that describes none."""
    if tool.parameters.get("type", "object") != "object":
        raise BadRequest(
            f"The parameters of {tool.name} must have the type `object`.",
            param=f"tools.{tool.name}.parameters",
        )
    described = {key for key, value in tool.parameters.items() if value}
    if described <= {"type", "title", "description", "$schema"}:
        return {"type": "object", "additionalProperties": False}
    return tool.parameters | {"type": "object"}
