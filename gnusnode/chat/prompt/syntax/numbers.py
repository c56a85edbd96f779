"""Grammars of numbers. Their digits are bounded, since a small model may never stop."""

import json
import math
from functools import lru_cache

from llguidance import LLMatcher

from gnusnode.chat.prompt.rules import Rules
from gnusnode.schemas.shapes import Number

MAX_DIGITS = 19  # before the point, as a 64-bit integer has
MAX_DECIMALS = 15  # after any zeros that follow the point, as a float has
MAX_RANGE_DECIMALS = 9  # between bounds other than 0, where llguidance counts in 32 bits
MAX_CACHED_RANGES = 1024
_LARGEST = 2**53 - 1  # llguidance reads bounds as floats

_WHOLE = f"(0|[1-9][0-9]{{0,{MAX_DIGITS - 1}}})"
_FRACTION = rf"\.(0{{1,{MAX_DECIMALS}}}|0{{0,{MAX_DECIMALS}}}[1-9][0-9]{{0,{MAX_DECIMALS - 1}}})"
_REAL = f"{_WHOLE}({_FRACTION})?([eE][+-]?[0-9]{{1,2}})?"


def number_rule(number: Number, rules: Rules) -> str:
    """A range that llguidance cannot hold is held by its sign, and left to the verifier."""
    low, high = number.low[0], number.high[0]
    by_sign = number.step is None and low in (0, -math.inf) and high in (0, math.inf)
    if not by_sign and (schema := _range(number)):
        return rules.json(schema)
    digits = _WHOLE if number.whole else _REAL
    not_zero = f"(/{digits}/ & /[0.]*[1-9].*/)"
    zero = Number(False, max(number.low, (0, False)), (0, number.high == (0, True)))
    forms = [not_zero] * (high > 0) + [f'"-" {not_zero}'] * (low < 0)
    forms += [f"(/{digits}/ & /[0.]+/)"] * (high >= 0 and zero.shortest < math.inf)
    return rules.terminal(" | ".join(forms))


@lru_cache(MAX_CACHED_RANGES)
def _range(number: Number) -> str | None:
    (low, above), (high, below) = number.low, number.high
    schema = {
        "type": "integer" if number.whole else "number",
        "exclusiveMinimum" if above else "minimum": max(low, -_LARGEST),
        "exclusiveMaximum" if below else "maximum": min(high, _LARGEST),
        "x-guidance": {"whitespace_flexible": False},
    }
    if number.step is not None or not number.whole:
        schema["multipleOf"] = number.step or 10**-MAX_RANGE_DECIMALS
    text = json.dumps(schema)
    return None if LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text)) else text
