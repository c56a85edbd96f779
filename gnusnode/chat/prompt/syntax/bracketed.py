"""What Python's and Gemma's syntaxes share: JSON's structure, with other quotes and separators."""

import json
import re
from abc import abstractmethod
from typing import Any

from gnusnode.chat.prompt.rules import Rules, string
from gnusnode.chat.prompt.syntax.strings import BARE, text_terminal
from gnusnode.chat.prompt.syntax.values import (
    ArgumentReader,
    ArgumentSyntax,
    Key,
    ValueRules,
    ValueSyntax,
)
from gnusnode.constants import Json
from gnusnode.schemas.shapes import Value

_WORD = r"[\w.$@+-]"
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MARKS = {"=": ": ", ":": ": ", ",": ", ", " ": "", ")": "}"}


class BracketedSyntax(ArgumentSyntax, ValueSyntax):
    """`key assign value comma key assign value end`, after an opening bracket."""

    assign: str
    comma: str
    end: str
    string_pattern: str  # of a whole string, with its quotes

    @abstractmethod
    def write_value(self, value: Any) -> str: ...

    @abstractmethod
    def read_string(self, text: str) -> str: ...

    def comma_rule(self, rules: Rules) -> str:
        return string(self.comma)

    def argument_rule(self, key: Key, rules: Rules) -> str:
        """An argument's name and what follows it. A name that is no word is in quotes."""
        if isinstance(key, str):
            return rules.literal(self.write_key(key))
        word = f"(/[A-Za-z0-9_]+/ & {text_terminal(key, BARE, rules)}) {string(self.assign)}"
        quoted = f"{self.string_rule(key, rules)} {string(self.assign)}"
        return rules.either(rules.terminal(word), quoted)

    def write_key(self, key: str) -> str:
        return (key if re.fullmatch(f"{_WORD}+", key) else self.write_value(key)) + self.assign

    def write_members(self, values: Json) -> str:
        return self.comma.join(self.write_key(k) + self.write_value(v) for k, v in values.items())

    def write(self, arguments: Json) -> str:
        return self.write_members(arguments) + self.end

    def rule(self, schema: Value, rules: Rules) -> str:
        values = ValueRules(self, rules)
        forms = [values.members(each, self.argument_rule) for each in schema.objects]
        return f"{rules.either(*forms)} {string(self.end)}"

    def reader(self, schema: Value) -> ArgumentReader:
        return _BracketedReader(self)


class _BracketedReader(ArgumentReader):
    """Rewrites each string, word and mark as JSON's, once it is whole."""

    def __init__(self, syntax: BracketedSyntax) -> None:
        self._syntax = syntax
        self._next = re.compile(
            rf"(?P<string>{syntax.string_pattern})|(?P<key>{_WORD}+(?=[=:]))"
            rf"|(?P<word>{_WORD}+(?=[]}}),]))|[][{{}}),:= ]",
            re.DOTALL,
        ).match
        self._depth = 1
        self._opening = "{"

    def read(self, text: str) -> tuple[str, int]:
        parts, self._opening, position = [self._opening], "", 0
        while not self.closed and (match := self._next(text, position)):
            parts.append(self._as_json(match))
            position = match.end()
            self._depth += (match[0] in ("[", "{")) - (match[0] in ("]", "}", ")"))
            self.closed = self._depth == 0
        return "".join(parts), position

    def _as_json(self, match: re.Match[str]) -> str:
        if match["string"] or match["key"]:
            text = match["key"] or self._syntax.read_string(match["string"])
            return json.dumps(text, ensure_ascii=False)
        return (_CONSTANTS if match["word"] else _MARKS).get(match[0], match[0])
