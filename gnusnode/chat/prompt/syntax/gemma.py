"""Arguments as Gemma 4 writes them: `{city:<|"|>Oslo<|"|>,days:2}`."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gnusnode.chat.prompt.rules import Rules, string
from gnusnode.chat.prompt.syntax.bracketed import BracketedSyntax
from gnusnode.chat.prompt.syntax.strings import BARE, text_terminal
from gnusnode.chat.prompt.syntax.values import Key
from gnusnode.schemas.shapes import Text


class GemmaSyntax(BracketedSyntax):
    """Bare keys, and strings with no escapes between two of a token that is kept for that."""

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
