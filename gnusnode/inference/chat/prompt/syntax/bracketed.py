"""Syntaxes with JSON's structure, and other quotes and separators: Python's and Gemma's."""

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gnusnode.base.constants import Json
from gnusnode.inference.chat.prompt.rules import Rules, string
from gnusnode.inference.chat.prompt.syntax.json_object import JsonSyntax
from gnusnode.inference.chat.prompt.syntax.strings import BARE, text_terminal
from gnusnode.inference.chat.prompt.syntax.values import (
    ArgumentReader,
    ArgumentSyntax,
    Key,
    ValueRules,
    ValueSyntax,
)
from gnusnode.inference.schemas.shapes import Text, Value

_WORD = r"[\w.$@+-]"
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MARKS = {"=": ": ", ":": ": ", ",": ", ", " ": "", ")": "}"}
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x08\x0b-\x1f]|\\['"\\nrt])*'/"""
_UNESCAPED = r"/[^'\\\x00-\x1f]*/"
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)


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


@dataclass(frozen=True)
class PythonSyntax(BracketedSyntax):
    """LFM2's keyword arguments: `(city="Oslo", hourly=True)`.

    Models mix Python's literals with JSON's, so both are accepted.
    """

    quote: str = '"'  # the one that is written
    name = "python"
    assign, comma, end = "=", ", ", ")"
    string_pattern = "|".join(rf"{mark}(?:[^{mark}\\]|\\.)*{mark}" for mark in "\"'")

    def write_value(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(self.write_value, value))}]"
        if isinstance(value, str) and self.quote == "'" and _is_plain(value):
            return f"'{value}'"
        return _dumps(value) if isinstance(value, str | dict) else repr(value)

    def read_string(self, text: str) -> str:
        swaps = {'"': '\\"', "\\'": "'"}
        inside = _ESCAPE_OR_QUOTE.sub(lambda match: swaps.get(match[0], match[0]), text[1:-1])
        return str(json.loads(f'"{inside}"', strict=False))

    def constants_rule(self, values: Sequence[Any], rules: Rules) -> str:
        writers = self.write_value, PythonSyntax("'").write_value, _dumps
        texts = dict.fromkeys(write(value) for value in values for write in writers)
        return rules.terminal(" | ".join(map(string, texts)))

    def string_rule(self, text: Text, rules: Rules) -> str:
        """A string with limits that needs an escape has double quotes."""
        limited = f"""("'" ({_UNESCAPED} & {text_terminal(text, BARE, rules)}) "'")"""
        single = _SINGLE_QUOTED if text == Text() else limited
        return rules.terminal(f"{JsonSyntax().string_rule(text, rules)} | {single}")

    def key_rule(self, key: Key, rules: Rules) -> str:
        if isinstance(key, Text):
            return f'{self.string_rule(key, rules)} ": "'
        return f'{self.constants_rule([key], rules)} ": "'


def _is_plain(text: str) -> bool:
    return text.isprintable() and not {"'", "\\"} & set(text)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class GemmaSyntax(BracketedSyntax):
    """Gemma 4's `{city:<|"|>Oslo<|"|>,days:2}`: bare keys, and strings with no escapes."""

    name = "gemma"
    assign, comma, end = ":", ",", "}"

    def __init__(self, quote: str = '<|"|>') -> None:
        self._quote = quote
        self.markers = (quote,)
        self.string_pattern = f"{re.escape(quote)}.*?{re.escape(quote)}"

    def write_value(self, value: Any) -> str:
        if isinstance(value, dict):
            return f"{{{self.write_members(value)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self.write_value, value))}]"
        return self._quote + value + self._quote if isinstance(value, str) else json.dumps(value)

    def read_string(self, text: str) -> str:
        return text[len(self._quote) : -len(self._quote)]

    def constants_rule(self, values: Sequence[Any], rules: Rules) -> str:
        forms = [rules.literal(self.write_value(v)) for v in values if not isinstance(v, str)]
        if texts := [string(value) for value in values if isinstance(value, str)]:
            forms.append(self._quoted(rules.terminal(" | ".join(texts)), rules))
        return rules.either(*forms)

    def string_rule(self, text: Text, rules: Rules) -> str:
        return self._quoted(text_terminal(text, BARE, rules), rules)

    def key_rule(self, key: Key, rules: Rules) -> str:
        return self.argument_rule(key, rules)

    def _quoted(self, text: str, rules: Rules) -> str:
        return f"{rules.literal(self._quote)} {rules.until(self._quote, text)}"
