"""Arguments as Qwen3.5 writes them: each value on its own lines, inside `<parameter=city>` tags."""

import json
import re
from contextlib import suppress
from typing import Any

from gnusnode.chat.prompt.rules import Rules, string
from gnusnode.chat.prompt.syntax.base import ArgumentReader, ArgumentSyntax
from gnusnode.chat.prompt.syntax.schema_parts import SchemaParts, is_closed, members
from gnusnode.constants import Json
from gnusnode.model.messages import Schema

_START, _END, _LAST = "<parameter={}>\n", "\n</parameter>\n", "</function>"
_NEXT = re.compile(f"{_START.format('(.*?)')}(.*?){_END}|{_LAST}", re.DOTALL)
_CONSTANTS = {"True": True, "False": False, "None": None}
_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class XmlSyntax(ArgumentSyntax):
    """Strings stand bare and other values as JSON, so only the schema tells 7 from "7"."""

    name = "xml"

    def rule(self, schema: SchemaParts, rules: Rules) -> str:
        forms = [_members(each, schema, rules) for each in schema.objects(schema.root) or [{}]]
        return f"{rules.either(*forms)} {string(_LAST)}"

    def write(self, arguments: Json) -> str:
        written = (_START.format(key) + _write(value) + _END for key, value in arguments.items())
        return "".join(written) + _LAST

    def reader(self, schema: SchemaParts) -> ArgumentReader:
        return _Reader(schema)


def _members(branch: Schema, schema: SchemaParts, rules: Rules) -> str:
    required, optional = (
        [f"{string(_START.format(k))} {_value(part, schema, rules)}" for k, part in group.items()]
        for group in members(branch)
    )
    if is_closed(branch):
        return rules.any_order(required, optional, '""')
    other = rules.terminal(r'"<parameter=" /[^<>\n]+/ ">\n"')
    return rules.separated(rules.either(*required, *optional, f"{other} {rules.until(_END)}"), '""')


def _value(part: Any, schema: SchemaParts, rules: Rules) -> str:
    branches = schema.branches(part)
    types = {branch.get("type") for branch in branches}
    if "string" in types:
        return rules.until(_END)
    constants = [value for branch in branches for value in branch.get("enum", [])]
    constants += [True, False] * ("boolean" in types) + [None] * ("null" in types)
    texts = [_write(value) for value in constants]
    texts += [json.dumps(value) for value in constants if value is None or isinstance(value, bool)]
    forms = [string(text + _END) for text in texts]
    if others := [b for b in branches if b.get("type") not in (None, "boolean", "null")]:
        if (text := schema.standalone({"anyOf": others})) is None:
            return rules.until(_END)
        forms.append(f"{rules.json(text)} {string(_END)}")
    return rules.either(*forms) if forms else rules.until(_END)


def _write(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)


def _read(text: str, branches: list[Schema]) -> Any:
    for choice in (value for branch in branches for value in branch.get("enum", [])):
        if _write(choice) == text:
            return choice
    types = {branch.get("type") for branch in branches}
    with suppress(ValueError, RecursionError):
        value = _CONSTANTS[text] if text in _CONSTANTS else json.loads(text)
        json.dumps(value, allow_nan=False)
        if "string" not in types or types & _TYPES.get(type(value), set()):
            return value
    return text


class _Reader(ArgumentReader):
    """Gives each parameter once it is whole."""

    def __init__(self, schema: SchemaParts) -> None:
        self._schema = schema
        self._objects = schema.objects(schema.root)
        self._opening, self._comma = "{", ""

    def read(self, text: str) -> tuple[str, int]:
        parts, self._opening, position = [self._opening], "", 0
        while not self.closed and (match := _NEXT.match(text, position)):
            position, self.closed = match.end(), match[0] == _LAST
            parts.append("}" if self.closed else self._comma + self._member(*match.groups()))
            self._comma = ", "
        return "".join(parts), position

    def _member(self, key: str, text: str) -> str:
        parts = [
            branch.get("properties", {}).get(key, branch.get("additionalProperties", True))
            for branch in self._objects
        ]
        value = _read(text, self._schema.branches({"anyOf": parts}))
        return json.dumps({key: value}, ensure_ascii=False)[1:-1]
