"""A conversation to tokens, by the model's chat template, which alone writes control tokens."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from types import MappingProxyType
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest, ModelError
from gnusnode.inference.model.messages import (
    Message,
    Tool,
    ToolCall,
    alternating,
    with_replies,
    without_system,
)
from gnusnode.inference.model.tokenizer import Tokenizer

CallWriter = Callable[[Sequence[tuple[str, Json]]], str]  # from names and arguments


class Template:
    """A Jinja chat template, safe to use from any thread. `source` may be empty."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._quoting = Quoting(tokenizer.controls)
        try:
            self._jinja = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"The chat template is wrong at line {error.lineno}: {error.message} "
                "Set model.template_file to one that works."
            ) from None
        hello, note = Message("user", "Hello"), Message("system", "probe_text")
        tool = Tool("probe_text", "A probe.", {"type": "object", "properties": {}})
        self.knows_tools = "probe_text" in self.probe([hello], [tool])
        self._shows_system = "probe_text" in self.probe([note, hello])
        self._shows_later_system = self.probe([note, note, hello]).count("probe_text") > 1

    def write(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        arguments: Mapping[str, Any] = MappingProxyType({}),
        write_calls: CallWriter | None = None,
    ) -> str:
        """The prompt as text for `tokenize`, with its turns reshaped if the template needs that.

        `arguments` are more variables. `write_calls` is for a template that leaves out calls.
        """
        later_system = any(message.role == "system" for message in messages[1:])
        if later_system and not self._shows_later_system:
            messages = alternating(messages)
        if not self._shows_system:
            messages = without_system(messages)
        for reshape in list, alternating:
            with suppress(BadRequest):
                return self._write(reshape(messages), tools, arguments, write_calls)
        return self._write(with_replies(alternating(messages)), tools, arguments, write_calls)

    def probe(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """What the template makes of exactly these turns; nothing if it refuses them."""
        try:
            return self._write(messages, tools, {}, None)
        except BadRequest:
            return ""

    def quote(self, text: str) -> str:
        """A client's text, made safe to add to what `write` gave."""
        return str(self._quoting.hide(text))

    def controls_in(self, texts: Iterable[str]) -> dict[str, int]:
        """The control tokens that the texts spell."""
        spelt = (spelling for text in texts for spelling in self._quoting.control.findall(text))
        return {spelling: self._tokenizer.controls[spelling] for spelling in spelt}

    def tokenize(self, prompt: str) -> list[int]:
        tokenizer = self._tokenizer
        if self._quoting.is_in(prompt):
            tokens = self._tokenize_quoted(prompt)
        else:
            tokens = tokenizer.encode(prompt, special=True)
        return tokenizer.with_bos(tokens)

    def _tokenize_quoted(self, prompt: str) -> list[int]:
        parts = self._quoting.control.split(prompt)
        controls = [self._tokenizer.controls[spelling] for spelling in parts[1::2]]
        tokens = []
        for before, text, after in zip(
            [None, *controls], parts[::2], [*controls, None], strict=True
        ):
            tokens += self._tokenizer.encode_between(before, self._quoting.restore(text), after)
            tokens += [] if after is None else [after]
        return tokens

    def _write(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        arguments: Mapping[str, Any],
        write_calls: CallWriter | None,
    ) -> str:
        if not self.source:
            raise BadRequest(
                "This model has no chat template. Use /v1/completions, or set model.template_file."
            )
        hide = self._quoting.hide
        turns = hide([_message(message) for message in messages])
        variables = {
            "messages": [_calls_as_content(turn, write_calls) for turn in turns]
            if write_calls
            else turns,
            "tools": hide([describe_tool(tool) for tool in tools]) or None,
            "add_generation_prompt": True,
            "bos_token": self._tokenizer.bos_text,
            "eos_token": self._tokenizer.eos_text,
        }
        if taken := sorted(arguments.keys() & {*variables, *self._jinja.globals}):
            raise BadRequest(
                f"chat_template_kwargs cannot set {taken[0]}: the node gives it to the template.",
                param="chat_template_kwargs",
            )
        try:
            return self._jinja.render(hide(dict(arguments)) | variables)
        except Exception as error:  # a template is a program, and may raise anything
            cause = self._quoting.restore(str(error))
            raise BadRequest(
                f"The model's chat template refuses these messages: {cause}", param="messages"
            ) from None


def _message(message: Message) -> Json:
    fields: Json = {"role": message.role, "content": message.content}
    if message.tool_calls:
        fields["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    if message.reasoning:  # templates know it by one name or the other
        fields["reasoning_content"] = fields["thinking"] = message.reasoning
    return fields


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.parsed_arguments()}
    return {"id": call.id, "type": "function", "function": function}


def _calls_as_content(turn: Json, write_calls: CallWriter) -> Json:
    functions = [call["function"] for call in turn.pop("tool_calls", ())]
    if functions:
        turn["content"] += write_calls([(each["name"], each["arguments"]) for each in functions])
    return turn


def describe_tool(tool: Tool) -> Json:
    """A tool in the shape that models are trained on."""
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


class Quoting:
    """Keeps a client's text from spelling a control token.

    Wherever it spells one, the first character is swapped for a stand-in that no client can guess.
    The rendered prompt is cut at the control tokens that remain, and each piece is tokenized as
    plain text with its characters put back.
    """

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
        parts, start = [], 0
        for place in sorted(places):
            parts += [text[start:place], f"{self._mark}{ord(text[place]):07}"]
            start = place + 1
        return "".join([*parts, text[start:]])
