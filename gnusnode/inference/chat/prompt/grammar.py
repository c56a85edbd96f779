"""What an answer may be, and that as one grammar."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from gnusnode.base.errors import BadRequest
from gnusnode.inference.chat.prompt.rules import Rules
from gnusnode.inference.chat.prompt.syntax.json_object import JsonSyntax
from gnusnode.inference.chat.prompt.thinking import ThoughtMarks
from gnusnode.inference.chat.prompt.tool_format import ToolCallFormat
from gnusnode.inference.model.messages import Schema, Tool, ToolCall
from gnusnode.inference.schemas import SchemaError
from gnusnode.inference.schemas.dialects import modern
from gnusnode.inference.schemas.reader import read_shapes
from gnusnode.inference.schemas.shapes import Value, in_order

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
    def parameters(self) -> dict[str, Value]:
        """What each tool's arguments may be."""
        return {tool.name: _arguments(tool) for tool in self.tools}

    @cached_property
    def content_shape(self) -> Value:
        with _blaming("response_format"):
            return read_shapes(modern(self.schema or {}))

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
                content = self._json.write(in_order(json.loads(content), self.content_shape))
            return self.lead + content
        written = []
        for call in calls:
            if (schema := self.parameters.get(call.name)) is None:
                raise BadRequest(f"The answer calls {call.name}, which the request does not allow.")
            written.append((call.name, in_order(call.parsed_arguments(), schema)))
        prose = f"{content}\n" if content and self.mixed else ""
        return prose + self.call_format.write(written)

    def _calls(self, rules: Rules) -> str:
        call_format, arguments = self.call_format, {}
        for name, schema in self.parameters.items():
            with _blaming(f"tools.{name}.parameters"):
                arguments[name] = rules.either(call_format.syntax.rule(schema, rules))
        calls = call_format.rule(arguments, MAX_CALLS if self.several_calls else 1, rules)
        if self.mixed:
            return f"{rules.until(call_format.trigger, not_starting=self._thought_starts)} {calls}"
        return f"{rules.literal(call_format.trigger)} {calls}"

    def _content(self, rules: Rules) -> str:
        if self.ends_at_lead:
            return rules.literal(self.lead.rstrip())
        if self.schema is not None:
            with _blaming("response_format"):
                content = self._json.rule(self.content_shape, rules)
        else:
            names = [*self.parameters, *self.withheld]
            starts = [*self._thought_starts, *self.call_format.starts(names), *self.unsaid]
            content = rules.text(without=self.call_format.trigger, not_starting=starts)
        return f"{rules.literal(self.lead)} {content}"

    @property
    def _json(self) -> JsonSyntax:
        return JsonSyntax(self.whitespace, any_order=False)

    @property
    def _thought_starts(self) -> list[str]:
        return self.thought.starts if self.thought else []


def _arguments(tool: Tool) -> Value:
    """Arguments are always an object, and an empty one for a tool that describes none."""
    with _blaming(f"tools.{tool.name}.parameters"):
        schema = modern(tool.parameters)
        if "object" not in schema.get("type", ["object"]):
            raise SchemaError("must have the type `object`")
        if schema.keys() <= {"type"}:
            schema = {"additionalProperties": False}
        arguments = read_shapes(schema | {"type": ["object"]})
        if not arguments.objects:
            raise SchemaError("must describe properties, and not list whole objects")
        return arguments


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    """Makes a schema's fault the client's, at this place in the request."""
    try:
        yield
    except (SchemaError, RecursionError) as error:
        cause = error if isinstance(error, SchemaError) else "nests too deep through $ref"
        raise BadRequest(f"{param} {cause}.", param=param, code="invalid_schema") from None
