"""Arguments as Gemma 4 writes them: `{city:<|"|>Oslo<|"|>,days:2}`."""

import json
import re
from typing import Any

from gnusnode.chat.prompt.rules import Rules, string
from gnusnode.chat.prompt.syntax.bracketed import BracketedSyntax
from gnusnode.chat.prompt.syntax.schema_parts import SchemaParts
from gnusnode.model.messages import Schema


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

    def constant_rule(self, value: Any, rules: Rules) -> str:
        if not isinstance(value, str):
            return rules.literal(self.write_value(value))
        # The quote stands alone, as in `string_rule`, so that neither shuts the other out.
        return f"{rules.literal(self._quote)} {rules.literal(value + self._quote)}"

    def string_rule(self, branch: Schema, schema: SchemaParts, rules: Rules) -> str | None:
        return f"{rules.literal(self._quote)} {rules.until(self._quote)}"

    def inner_key_rule(self, key: str | None, rules: Rules) -> str:
        if key is not None:
            return self.key_rule(key, rules)
        quoted = f"{rules.literal(self._quote)} {rules.until(self._quote)} {string(self.assign)}"
        return rules.either(self.key_rule(None, rules), quoted)
