"""Arguments as a JSON object: `{"city": "Oslo", "days": 2}`."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gnusnode.chat.prompt.rules import MAX_UNORDERED, Rules, string
from gnusnode.chat.prompt.syntax.base import ArgumentReader, ArgumentSyntax
from gnusnode.chat.prompt.syntax.schema_parts import SchemaParts, is_closed, members
from gnusnode.constants import Json

# Each property that has a $ref gets its own copy of the definitions.
MAX_SPLIT_SCHEMA = 8192
_ON_WHOLE_OBJECT = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_ON_WHOLE_OBJECT |= {"minProperties", "maxProperties"}
_STRUCTURE = re.compile(r'\\.|["{}]|\\\Z', re.DOTALL)


@dataclass(frozen=True)
class JsonSyntax(ArgumentSyntax):
    """JSON. In a fixed order, a model that skips ahead to one argument loses those before it."""

    name = "json"
    whitespace: str = "spaced"
    any_order: bool = True

    def rule(self, schema: SchemaParts, rules: Rules) -> str:
        parts = self._parts(schema)
        if parts is None:
            return rules.json(schema.text)
        comma, colon = _separators(self.whitespace)
        required, optional = (
            [f"{string(_dumps(key) + colon)} {rules.json(parts[key])}" for key in group]
            for group in members(schema.root)
        )
        return f'"{{" {rules.any_order(required, optional, string(comma))} "}}"'

    def write(self, arguments: Json) -> str:
        return write_json(arguments, self.whitespace)

    def reader(self, schema: SchemaParts) -> ArgumentReader:
        return _Reader()

    def _parts(self, schema: SchemaParts) -> dict[str, str] | None:
        """The schema of each property, if the object can be written a property at a time."""
        root = schema.root
        required, optional = members(root)
        if (
            not self.any_order
            or self.whitespace == "flexible"
            or not is_closed(root)
            or _ON_WHOLE_OBJECT & root.keys()
            or not 1 < len(required | optional) <= MAX_UNORDERED
            or ('"$ref"' in schema.text and len(schema.text) > MAX_SPLIT_SCHEMA)
        ):
            return None
        parts = {key: schema.standalone(part) or "" for key, part in (required | optional).items()}
        return parts if all(parts.values()) else None


def write_json(value: Any, whitespace: str) -> str:
    return json.dumps(value, ensure_ascii=False, separators=_separators(whitespace))


def _separators(whitespace: str) -> tuple[str, str]:
    return (",", ":") if whitespace == "compact" else (", ", ": ")


def _dumps(key: str) -> str:
    return json.dumps(key, ensure_ascii=False)


class _Reader(ArgumentReader):
    """Finds the end of the object."""

    def __init__(self) -> None:
        self._depth = 0
        self._quoted = False

    def read(self, text: str) -> tuple[str, int]:
        length = self._length(text)
        return text[:length], length

    def _length(self, text: str) -> int:
        for match in _STRUCTURE.finditer(text):
            if match[0] == "\\":
                return match.start()
            if match[0] == '"':
                self._quoted = not self._quoted
            elif not self._quoted:
                self._depth += 1 if match[0] == "{" else -1
                if self._depth == 0:
                    self.closed = True
                    return match.end()
        return len(text)
