"""Arguments as in a Python call, which is LFM2's way: `(city="Oslo", hourly=True)`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gnusnode.chat.prompt.rules import Rules, string
from gnusnode.chat.prompt.syntax.bracketed import BracketedSyntax
from gnusnode.chat.prompt.syntax.json_object import JsonSyntax
from gnusnode.chat.prompt.syntax.strings import BARE, text_terminal
from gnusnode.chat.prompt.syntax.values import Key
from gnusnode.schemas.shapes import Text

_SINGLE_QUOTED = r"""/'([^'\\\x00-\x08\x0b-\x1f]|\\['"\\nrt])*'/"""
_UNESCAPED = r"/[^'\\\x00-\x1f]*/"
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
