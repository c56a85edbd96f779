"""JSON, for an answer's content and for arguments: `{"city": "Oslo", "days": 2}`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gnusnode.inference.chat.prompt.rules import Rules, string
from gnusnode.inference.chat.prompt.syntax.strings import ESCAPED, text_terminal
from gnusnode.inference.chat.prompt.syntax.values import (
    ArgumentReader,
    ArgumentSyntax,
    Key,
    ValueRules,
    ValueSyntax,
)
from gnusnode.inference.schemas.shapes import Text, Value

MAX_WHITESPACE = 20
_STRUCTURE = re.compile(r'\\.|["{}]|\\\Z', re.DOTALL)


@dataclass(frozen=True)
class JsonSyntax(ArgumentSyntax, ValueSyntax):
    """JSON, with the whitespace of `model.json_whitespace`."""

    name = "json"
    whitespace: str = "spaced"
    any_order: bool = True

    def rule(self, schema: Value, rules: Rules) -> str:
        return ValueRules(self, rules).value(schema)

    def write(self, arguments: Any) -> str:
        return json.dumps(arguments, ensure_ascii=False, separators=self._separators)

    def reader(self, schema: Value) -> ArgumentReader:
        return _JsonReader()

    def constants_rule(self, values: Sequence[Any], rules: Rules) -> str:
        return rules.terminal(" | ".join(string(self.write(value)) for value in values))

    def string_rule(self, text: Text, rules: Rules) -> str:
        return rules.terminal(rf'"\"" {text_terminal(text, ESCAPED, rules)} "\""')

    def key_rule(self, key: Key, rules: Rules) -> str:
        name = self.string_rule(key, rules) if isinstance(key, Text) else string(self.write(key))
        return f"{name} {self._separator(self._separators[1], rules)}"

    def comma_rule(self, rules: Rules) -> str:
        return self._separator(self._separators[0], rules)

    def gap_rule(self, rules: Rules) -> str:
        gap = rf"/[ \n\t]{{1,{MAX_WHITESPACE}}}/"
        return f"{rules.terminal(gap)}?" if self.whitespace == "flexible" else ""

    @property
    def _separators(self) -> tuple[str, str]:
        return (",", ":") if self.whitespace == "compact" else (", ", ": ")

    def _separator(self, text: str, rules: Rules) -> str:
        gap = self.gap_rule(rules)
        return f"{gap} {string(text.strip())} {gap}" if gap else string(text)


class _JsonReader(ArgumentReader):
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
