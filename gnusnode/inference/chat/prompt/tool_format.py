"""How a model frames its tool calls, as learned by having its template write some."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from gnusnode.base.constants import Json
from gnusnode.inference.chat.prompt.rules import Rules, string
from gnusnode.inference.chat.prompt.syntax.bracketed import GemmaSyntax, PythonSyntax
from gnusnode.inference.chat.prompt.syntax.json_object import MAX_WHITESPACE, JsonSyntax
from gnusnode.inference.chat.prompt.syntax.values import ArgumentSyntax
from gnusnode.inference.chat.prompt.syntax.xml import XmlSyntax
from gnusnode.inference.chat.prompt.thinking import thought_marks
from gnusnode.inference.model.messages import Message, Tool, ToolCall
from gnusnode.inference.model.template import Template
from gnusnode.inference.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are `opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing`."""

    syntax: ArgumentSyntax
    opening: str
    middle: str
    closing: str
    between: str | None  # None if the model makes one call at a time
    trigger: str = ""  # the start of the opening that ends any prose; with none, calls come first
    reply: str = ""  # if set, an answer that calls nothing must begin with it
    template_shows_tools: bool = True
    template_writes_calls: bool = True

    @property
    def name(self) -> str:
        return "fallback" if self.reply else self.syntax.name

    @property
    def texts(self) -> tuple[str, ...]:
        """All that the format writes, and so every control token that it uses."""
        return self.opening, self.middle, self.closing, self.between or "", *self.syntax.markers

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        written = (name + self.middle + self.syntax.write(arguments) for name, arguments in calls)
        return self.opening + (self.between or "").join(written) + self.closing

    def rule(self, arguments: Mapping[str, str], most: int, rules: Rules) -> str:
        """Up to `most` calls, less the trigger. `arguments` has an expression for each tool."""

        def call(before: str) -> str:
            heads = {name: rules.literal(before + name + self.middle) for name in arguments}
            return rules.either(*(f"{heads[name]} {rule}" for name, rule in arguments.items()))

        first, closing = call(self.opening.removeprefix(self.trigger)), rules.literal(self.closing)
        if most == 1 or self.between is None:
            return f"{first} {closing}"
        return f"{first} {call(self.between)}{{0,{most - 1}}} {closing}"

    def starts(self, names: Collection[str]) -> list[str]:
        """Expressions for how words must not start, lest they be taken for a call."""
        return []

    def find_head(
        self, text: str, names: Collection[str], *, first: bool
    ) -> tuple[str, int] | None:
        """The tool whose call the text starts with, and where its arguments start."""
        before = self.opening if first else self.between
        if before is None or not text.startswith(before):
            return None
        found = [name for name in names if text.startswith(name + self.middle, len(before))]
        name = max(found, key=len, default=None)
        return None if name is None else (name, len(before + name + self.middle))

    def may_open(self, text: str, names: Collection[str]) -> bool:
        """Whether the text is a call, or more text could make it one."""
        return text.startswith(self.opening) or self.opening.startswith(text)


_SPACE = f"/[ \\n\\t]{{0,{MAX_WHITESPACE}}}/"
_TYPE = ['"type"', ":", '"function"', ","]
_STRING_OR_SPACE = re.compile(r'("[^"]*"?)|[ \n\t]+')
_BARE_HEAD = re.compile(r'[^{]*\{.*?"name"\s*:\s*"([^"]*)"\s*,\s*"\w+"\s*:\s*(?=\{)', re.DOTALL)


@dataclass(frozen=True)
class BareJsonFormat(ToolCallFormat):
    """Llama 3's format, in which a call is a JSON object with nothing around it.

    JSON is a call only if it starts the answer, names a tool and goes on to the arguments. Nothing
    marks it early enough to force one layout, so any that the model uses is accepted.
    """

    PREFIX = "<|python_tag|>"  # a control token that may come first

    @property
    def name(self) -> str:
        return "bare-json"

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.PREFIX,)

    def rule(self, arguments: Mapping[str, str], most: int, rules: Rules) -> str:
        heads = {name: rules.terminal(f"{self._head(name, _SPACE)} {_SPACE}") for name in arguments}
        call = rules.either(*(f"{heads[name]} {rule}" for name, rule in arguments.items()))
        end = rules.terminal(f'{_SPACE} "}}"')
        return f"{rules.optional_control(self.PREFIX)} {call} {end}"

    def starts(self, names: Collection[str]) -> list[str]:
        return [string(self.PREFIX), *(self._head(name, "/[ \\n\\t]*/") for name in names)]

    def find_head(
        self, text: str, names: Collection[str], *, first: bool
    ) -> tuple[str, int] | None:
        match = _BARE_HEAD.match(text) if first and self.may_open(text, names) else None
        return (match[1], match.end()) if match else None

    def may_open(self, text: str, names: Collection[str]) -> bool:
        compact = _STRING_OR_SPACE.sub(r"\1", text.removeprefix(self.PREFIX))
        heads = ("".join(parts) for name in names for parts in self._layouts(name))
        return any(compact.startswith(head) or head.startswith(compact) for head in heads)

    def _head(self, name: str, space: str) -> str:
        layouts = (" ".join(f"{space} {string(p)}" for p in parts) for parts in self._layouts(name))
        return f"({' | '.join(layouts)})"

    def _layouts(self, name: str) -> list[list[str]]:
        return [
            ["{", *kind, '"name"', ":", json.dumps(name, ensure_ascii=False), ",", key, ":"]
            for kind in ([], _TYPE)
            for key in ('"parameters"', '"arguments"')
        ]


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
