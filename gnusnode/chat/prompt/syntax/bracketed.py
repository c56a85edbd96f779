"""What Python's and Gemma's syntaxes share: JSON's structure, with other quotes and separators."""

import json
import re
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from gnusnode.chat.prompt.rules import Rules, string
from gnusnode.chat.prompt.syntax.base import ArgumentReader, ArgumentSyntax
from gnusnode.chat.prompt.syntax.schema_parts import SchemaParts, is_closed, members
from gnusnode.constants import Json
from gnusnode.model.messages import Schema

MAX_COUNTED_ITEMS = 64  # a larger bound on an array is left to the verifier
_WORD = r"[\w.$@+-]"
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MARKS = {"=": ": ", ":": ": ", ",": ", ", " ": "", ")": "}"}


class BracketedSyntax(ArgumentSyntax):
    """`key assign value comma key assign value end`, after an opening bracket."""

    assign: str
    comma: str
    end: str
    string_pattern: str  # of a whole string, with its quotes

    @abstractmethod
    def write_value(self, value: Any) -> str: ...

    @abstractmethod
    def read_string(self, text: str) -> str: ...

    @abstractmethod
    def constant_rule(self, value: Any, rules: Rules) -> str: ...

    @abstractmethod
    def string_rule(self, branch: Schema, schema: SchemaParts, rules: Rules) -> str | None: ...

    @abstractmethod
    def inner_key_rule(self, key: str | None, rules: Rules) -> str:
        """A key of a nested object, and what follows it. None stands for any key."""

    def key_rule(self, key: str | None, rules: Rules) -> str:
        if key is None:
            return rules.terminal(f"/[A-Za-z_][A-Za-z0-9_]*/ {string(self.assign)}")
        return rules.literal(self.write_key(key))

    def write_key(self, key: str) -> str:
        return (key if re.fullmatch(f"{_WORD}+", key) else self.write_value(key)) + self.assign

    def write_members(self, values: Json) -> str:
        return self.comma.join(self.write_key(k) + self.write_value(v) for k, v in values.items())

    def write(self, arguments: Json) -> str:
        return self.write_members(arguments) + self.end

    def rule(self, schema: SchemaParts, rules: Rules) -> str:
        values = _ValueRules(self, schema, rules)
        forms = [
            values.members(each, self.key_rule) for each in schema.objects(schema.root) or [{}]
        ]
        return f"{rules.either(*forms)} {string(self.end)}"

    def reader(self, schema: SchemaParts) -> ArgumentReader:
        return _Reader(self)


class _ValueRules:
    """Rules for the values of one schema."""

    def __init__(self, syntax: BracketedSyntax, schema: SchemaParts, rules: Rules) -> None:
        self._syntax, self._schema, self._rules = syntax, schema, rules
        self._comma = string(syntax.comma)
        self._names: dict[str, str] = {}

    def members(self, branch: Schema, key_rule: Callable[[str | None, Rules], str]) -> str:
        rules = self._rules
        required, optional = (
            [f"{key_rule(key, rules)} {self._value(part)}" for key, part in group.items()]
            for group in members(branch)
        )
        if is_closed(branch):
            return rules.any_order(required, optional, self._comma)
        other = f"{key_rule(None, rules)} {self._value(branch.get('additionalProperties') or {})}"
        return rules.separated(rules.either(*required, *optional, other), self._comma)

    def _value(self, part: Any) -> str:
        if (key := json.dumps(part)) not in self._names:
            name = self._names[key] = self._rules.declare()  # first, since it may hold itself
            forms = filter(None, map(self._branch, self._schema.branches(part)))
            self._rules.define(name, " | ".join(forms) or self._constants([None]))
        return self._names[key]

    def _branch(self, branch: Schema) -> str | None:
        match branch.get("type"):
            case None:
                return self._constants(branch["enum"])
            case "boolean":
                return self._constants([True, False])
            case "null":
                return self._constants([None])
            case "string":
                return self._syntax.string_rule(branch, self._schema, self._rules)
            case "object":
                return f'"{{" {self.members(branch, self._syntax.inner_key_rule)} "}}"'
            case "array":
                return f'"[" {self._items(branch)} "]"'
        number = self._schema.scalar(branch)
        return number and self._rules.json(number)

    def _items(self, branch: Schema) -> str:
        item = self._value({"anyOf": [*branch.get("prefixItems", []), branch.get("items", {})]})
        least, most = int(branch.get("minItems", 0)), branch.get("maxItems")
        most = int(most) if most is not None and least <= most <= MAX_COUNTED_ITEMS else None
        return self._rules.separated(item, self._comma, min(least, MAX_COUNTED_ITEMS), most)

    def _constants(self, values: list[Any]) -> str:
        return " | ".join(self._syntax.constant_rule(value, self._rules) for value in values)


class _Reader(ArgumentReader):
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
