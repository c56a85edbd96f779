"""A conversation to tokens, by the model's chat template.

Only the template may write control tokens. Wherever a client's text spells one, its first character
is swapped for a stand-in that no client can guess. The rendered prompt is cut at the control tokens
that remain, and each piece is tokenized as plain text with its characters put back.
"""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gnusnode.errors import BadRequest, ModelError
from gnusnode.model.messages import Message, Tool, ToolCall
from gnusnode.model.tokenizer import Tokenizer


class Template:
    """A Jinja chat template, safe to use from any thread. `source` may be empty."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._quoting = _Quoting(tokenizer.controls)
        try:
            self._jinja = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"The chat template is wrong at line {error.lineno}: {error.message} "
                "Set model.template_file to one that works."
            ) from None
        self.knows_tools = self._shows_tools()

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """The prompt, up to where the assistant's answer starts."""
        tokens = self._tokenize(self._write(messages, tools))
        bos = self._tokenizer.bos
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]

    def _write(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        if not self.source:
            raise BadRequest(
                "This model has no chat template. Use /v1/completions, or set model.template_file."
            )
        try:
            return self._jinja.render(
                messages=self._quoting.hide([_message(message) for message in messages]),
                tools=self._quoting.hide([_tool(tool) for tool in tools]) or None,
                add_generation_prompt=True,
                bos_token=self._tokenizer.bos_text,
                eos_token=self._tokenizer.eos_text,
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = self._quoting.restore(str(error))
            raise BadRequest(
                f"The model's chat template refuses these messages: {cause}", param="messages"
            ) from None

    def _tokenize(self, prompt: str) -> list[int]:
        tokenizer, quoting = self._tokenizer, self._quoting
        if not quoting.is_in(prompt):
            return tokenizer.encode(prompt, special=True)
        first, *rest = quoting.control.split(prompt)
        tokens = tokenizer.encode(quoting.restore(first))
        for control, text in zip(rest[::2], rest[1::2], strict=True):
            tokens += [tokenizer.controls[control], *tokenizer.encode(quoting.restore(text))]
        return tokens

    def _shows_tools(self) -> bool:
        probe = Tool("probe_for_tools", "A probe.", {"type": "object", "properties": {}})
        try:
            return probe.name in self._write([Message("user", "Hello")], [probe])
        except BadRequest:
            return False


class _Quoting:
    """Hides the spellings of control tokens from the tokenizer, and brings them back."""

    def __init__(self, controls: Collection[str]) -> None:
        longest_first = sorted(filter(None, controls), key=len, reverse=True)
        spellings = "|".join(map(re.escape, longest_first)) or "(?!)"
        self.control = re.compile(f"({spellings})")
        self._starts = {text[:end] for text in controls for end in range(1, len(text))}
        self._longest = max(map(len, controls), default=0)
        # Digits pass unchanged through tojson, trim and changes of case.
        self._mark = str(10**30 + secrets.randbelow(10**30))
        self._stand_in = re.compile(self._mark + "([0-9]{7})")

    def hide(self, value: Any) -> Any:
        """A copy of JSON-like data, in which no string spells a control token."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return self._hide_text(value) if isinstance(value, str) else value

    def is_in(self, text: str) -> bool:
        return self._mark in text

    def restore(self, text: str) -> str:
        return self._stand_in.sub(lambda match: chr(int(match[1])), text)

    def _hide_text(self, text: str) -> str:
        places = set()
        match = self.control.search(text)
        while match:
            places.add(match.start())
            match = self.control.search(text, match.start() + 1)
        # Whatever the template writes next could finish a spelling that this text ends with.
        end = len(text.rstrip())
        places |= {
            i for i in range(max(0, end - self._longest), end) if text[i:end] in self._starts
        }
        if not places:
            return text
        return "".join(f"{self._mark}{ord(c):07}" if i in places else c for i, c in enumerate(text))


def _message(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        fields["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    return fields


def _tool_call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments)  # templates expect an object
    except ValueError:
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> ImmutableSandboxedEnvironment:
    """What transformers offers a template, since that is what templates are written for."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment
