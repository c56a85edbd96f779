"""Arguments as Qwen3.5 writes them: each value on its own lines, inside `<parameter=city>` tags."""

import json
import re
from contextlib import suppress
from functools import partial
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
    members_rule,
)
from gnusnode.inference.schemas.shapes import Array, Constants, Number, Object, Shape, Text, Value

_START, _END, _LAST = "<parameter={}>\n", "\n</parameter>\n", "</function>"
_NEXT = re.compile(f"{_START.format('(.*?)')}(.*?){_END}|{_LAST}", re.DOTALL)
_SHAPES: dict[type, type] = {int: Number, float: Number, list: Array, dict: Object}


class XmlSyntax(ArgumentSyntax):
    """Strings stand bare and other values as JSON, so only the schema tells 7 from "7"."""

    name = "xml"

    def rule(self, schema: Value, rules: Rules) -> str:
        member = partial(_member, ValueRules(JsonSyntax(), rules), rules)
        forms = [members_rule(each, member, '""', rules, any_order=True) for each in schema.objects]
        return f"{rules.either(*forms)} {string(_LAST)}"

    def write(self, arguments: Json) -> str:
        written = (_START.format(key) + _write(value) + _END for key, value in arguments.items())
        return "".join(written) + _LAST

    def reader(self, schema: Value) -> ArgumentReader:
        return _XmlReader(schema)


def _member(values: ValueRules, rules: Rules, key: Key, value: Value) -> str:
    if isinstance(key, str):
        start = string(_START.format(key))
    else:
        name = rf"(/[^<>\n]+/ & {text_terminal(key, BARE, rules)})"
        start = rules.terminal(f" {name} ".join(map(string, _START.split("{}"))))
    # Any text reads as something, so beside a free string the other shapes would add nothing.
    shapes = [Text()] if Text() in value.shapes else value.shapes
    return f"{start} {rules.either(*(_value(shape, values, rules) for shape in shapes))}"


def _value(shape: Shape, values: ValueRules, rules: Rules) -> str:
    if isinstance(shape, Text):
        return rules.until(_END, text_terminal(shape, BARE, rules))
    if isinstance(shape, Constants):
        texts = [text for each in shape.values for text in _spellings(each)]
        return rules.until(_END, rules.terminal(" | ".join(map(string, texts))))
    return f"{values.shape(shape)} {string(_END)}"


def _write(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)


def _spellings(value: Any) -> list[str]:
    """Models mix Python's `True` and `None` with JSON's."""
    return [_write(value), *[json.dumps(value)] * (value is None or isinstance(value, bool))]


def _read(text: str, shapes: list[Shape]) -> Any:
    """A string, unless the text spells another value that the schema allows."""
    constants = [value for s in shapes if isinstance(s, Constants) for value in s.values]
    for choice in constants:
        if text in _spellings(choice):
            return choice
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
        kinds = [shape for shape in shapes if type(shape) is _SHAPES.get(type(value))]
        if any(not (isinstance(k, Number) and k.whole and value % 1) for k in kinds):
            return value
    return text


class _XmlReader(ArgumentReader):
    """Gives each parameter once it is whole."""

    def __init__(self, schema: Value) -> None:
        self._objects = schema.objects
        self._opening, self._comma = "{", ""

    def read(self, text: str) -> tuple[str, int]:
        parts, self._opening, position = [self._opening], "", 0
        while not self.closed and (match := _NEXT.match(text, position)):
            position, self.closed = match.end(), match[0] == _LAST
            parts.append("}" if self.closed else self._comma + self._member(*match.groups()))
            self._comma = ", "
        return "".join(parts), position

    def _member(self, key: str, text: str) -> str:
        listed = [each.properties[key] for each in self._objects if key in each.properties]
        values = listed or [value for each in self._objects for _, value in each.others]
        value = _read(text, [shape for each in values for shape in each.shapes])
        return json.dumps({key: value}, ensure_ascii=False)[1:-1]
