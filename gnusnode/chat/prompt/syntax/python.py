"""Arguments as in a Python call, which is LFM2's way: `(city="Oslo", hourly=True)`."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gnusnode.chat.prompt.rules import Rules, string
from gnusnode.chat.prompt.syntax.bracketed import BracketedSyntax
from gnusnode.chat.prompt.syntax.schema_parts import SchemaParts
from gnusnode.model.messages import Schema

_SINGLE_QUOTED = r"""/'([^'\\\x00-\x08\x0b-\x1f]|\\['"\\nrt])*'/"""
_LIMITS_ON_STRINGS = {"pattern", "format", "minLength", "maxLength"}
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)


@dataclass(frozen=True)
class PythonSyntax(BracketedSyntax):
    """Keyword arguments. Models mix Python's literals with JSON's, so both are accepted."""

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

    def constant_rule(self, value: Any, rules: Rules) -> str:
        single = PythonSyntax("'").write_value(value)
        return rules.either(*map(string, (self.write_value(value), single, _dumps(value))))

    def string_rule(self, branch: Schema, schema: SchemaParts, rules: Rules) -> str | None:
        """A string with limits has double quotes, where JSON's grammar can hold it to them."""
        if (text := schema.scalar(branch)) is None:
            return None
        if _LIMITS_ON_STRINGS & branch.keys():
            return rules.json(text)
        return rules.either(rules.json(text), rules.terminal(_SINGLE_QUOTED))

    def inner_key_rule(self, key: str | None, rules: Rules) -> str:
        if key is None:
            written = rules.either(rules.json('{"type": "string"}'), _SINGLE_QUOTED)
        else:
            written = self.constant_rule(key, rules)
        return f'{written} ": "'


def _is_plain(text: str) -> bool:
    return text.isprintable() and not {"'", "\\"} & set(text)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
