"""What an answer may be, and that as one grammar."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gnusnode.chat.prompt.json_schema import enforceable
from gnusnode.chat.prompt.rules import Rules
from gnusnode.chat.prompt.syntax.json_object import write_json
from gnusnode.chat.prompt.syntax.schema_parts import SchemaParts
from gnusnode.chat.prompt.thinking import ThoughtMarks
from gnusnode.chat.prompt.tool_format import ToolCallFormat
from gnusnode.errors import BadRequest
from gnusnode.model.messages import Schema, Tool, ToolCall

MAX_CALLS = 8


@dataclass(frozen=True)
class OutputConstraints:
    """The tools and the schema that an answer must keep to, after any thought."""

    call_format: ToolCallFormat
    tools: tuple[Tool, ...] = ()  # those that may be called
    must_call: bool = False
    several_calls: bool = False
    schema: Schema | None = None  # of the content
    whitespace: str = "spaced"  # of the content's JSON
    thought: ThoughtMarks | None = None
    controls: Mapping[str, int] = field(default_factory=dict)  # those that formats here use
    withheld: tuple[str, ...] = ()  # tools that the prompt shows, when none may be called
    unsaid: tuple[str, ...] = ()  # expressions that free content must not start with
    ends_at_lead: bool = False  # a reply in words is left to another prompt

    @property
    def lead(self) -> str:
        """What content starts with in the model's text, to tell it from a call."""
        return self.call_format.reply if self.tools else ""

    @property
    def mixed(self) -> bool:
        """Whether calls may follow content. If not, an answer is one or the other."""
        free = not self.must_call and self.schema is None
        return bool(self.tools and self.call_format.trigger) and free

    @cached_property
    def parameters(self) -> dict[str, SchemaParts]:
        """The schema of each tool's arguments."""
        whitespace = self.call_format.syntax.whitespace
        return {
            tool.name: SchemaParts(
                enforceable(_arguments(tool), whitespace, f"tools.{tool.name}.parameters")
            )
            for tool in self.tools
        }

    def grammar(self) -> str | None:
        """None if the answer is free text."""
        if not (self.tools or self.withheld or self.unsaid) and self.schema is None:
            return None
        rules = Rules(self.controls)
        answers = [self._calls(rules)] if self.tools else []
        if not self.must_call:
            answers.append(self._content(rules))
        thought = self.thought.rule(rules) if self.thought else ""
        return rules.grammar(f"{thought} {rules.either(*answers)}")

    def write(self, content: str, calls: Sequence[ToolCall]) -> str:
        """The text that the model must write to give this answer, with control tokens spelt out."""
        if not calls:
            if self.schema is not None:
                parts = SchemaParts(self._content_schema(self.schema))
                content = write_json(
                    parts.in_order(json.loads(content), parts.root), self.whitespace
                )
            return self.lead + content
        written = []
        for call in calls:
            if (schema := self.parameters.get(call.name)) is None:
                raise BadRequest(f"The answer calls {call.name}, which the request does not allow.")
            written.append((call.name, schema.in_order(call.parsed_arguments(), schema.root)))
        prose = f"{content}\n" if content and self.mixed else ""
        return prose + self.call_format.write(written)

    def _calls(self, rules: Rules) -> str:
        call_format = self.call_format
        arguments = {
            name: rules.either(call_format.syntax.rule(schema, rules))
            for name, schema in self.parameters.items()
        }
        calls = call_format.rule(arguments, MAX_CALLS if self.several_calls else 1, rules)
        if self.mixed:
            return f"{rules.until(call_format.trigger, not_starting=self._thought_starts)} {calls}"
        return f"{rules.literal(call_format.trigger)} {calls}"

    def _content(self, rules: Rules) -> str:
        if self.ends_at_lead:
            return rules.literal(self.lead.rstrip())
        if self.schema is not None:
            content = rules.json(self._content_schema(self.schema))
        else:
            names = [*self.parameters, *self.withheld]
            starts = [*self._thought_starts, *self.call_format.starts(names), *self.unsaid]
            content = rules.text(without=self.call_format.trigger, not_starting=starts)
        return f"{rules.literal(self.lead)} {content}"

    def _content_schema(self, schema: Schema) -> str:
        return enforceable(schema, self.whitespace, "response_format")

    @property
    def _thought_starts(self) -> list[str]:
        return self.thought.starts if self.thought else []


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
