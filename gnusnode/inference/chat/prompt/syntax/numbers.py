"""Grammars of numbers. Their digits are bounded, since a small model may never stop.

llguidance's own ranges have no such bound, and let 0 pass for `exclusiveMinimum: 0, maximum: 0.5`.
Only multiples are left to it.
"""

import json
import math
import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from llguidance import LLMatcher

from gnusnode.inference.chat.prompt.rules import Rules
from gnusnode.inference.schemas.shapes import Number

MAX_DIGITS = 19  # before the point, as a 64-bit integer has
MAX_DECIMALS = 15  # after any zeros that follow the point, as a float has
MAX_CACHED_MULTIPLES = 1024
_LARGEST = 2**53 - 1  # llguidance reads bounds as floats

_WHOLE = f"(0|[1-9][0-9]{{0,{MAX_DIGITS - 1}}})"
_FRACTION = rf"\.(0{{1,{MAX_DECIMALS}}}|0{{0,{MAX_DECIMALS}}}[1-9][0-9]{{0,{MAX_DECIMALS - 1}}})"
_EXPONENT = "[eE][+-]?[0-9]{1,2}"

Bound = tuple[float, bool]  # and whether it is exclusive
_NO_BOUND: Bound = (math.inf, False)


def number_rule(number: Number, rules: Rules) -> str:
    if number.step is not None and (schema := _multiples(number, number.step)):
        return rules.json(schema)
    (low, above), (high, below) = number.low, number.high
    forms = []
    if high > 0 or (high == 0 and not below):
        forms.append(_unsigned(max(number.low, (0, False)), number.high, whole=number.whole))
    if low < 0:
        size = _unsigned(max((-high, below), (0, True)), (-low, above), whole=number.whole)
        forms.append(f'"-" {size}')
    return rules.terminal(" | ".join(forms))


def _unsigned(low: Bound, high: Bound, *, whole: bool) -> str:
    """A bound that takes more digits than are allowed is left to the verifier."""
    low, high = low if _is_short(low[0]) else (0, True), high if _is_short(high[0]) else _NO_BOUND
    conditions = [f"/{_WHOLE}/" if whole else f"/{_WHOLE}({_FRACTION})?/"]
    if low != (0, False):
        conditions.append(_above(low[0], or_equal=not low[1]))
    if high != _NO_BOUND:
        conditions.append(f"~{_above(high[0], or_equal=high[1])}")
    # An exponent could cross any bound but zero.
    scales = not whole and low[0] == 0 and high == _NO_BOUND
    return f"({' & '.join(conditions)})" + f" /{_EXPONENT}/?" * scales


def _is_short(bound: float) -> bool:
    return bound == 0 or 10**-MAX_DECIMALS <= bound < 10**MAX_DIGITS


def _above(bound: float, *, or_equal: bool) -> str:
    """Numerals with more digits before the point, or a higher digit where they first differ."""
    whole, _, fraction = format(abs(Decimal(str(bound))), "f").partition(".")
    numeral = f"{whole}.{fraction.rstrip('0')}"
    forms = [rf"[0-9]{{{len(whole) + 1},}}(\..*)?", f"{re.escape(numeral)}0*[1-9].*"]
    for index, digit in enumerate(numeral):
        if digit not in ".9":
            rest = rf"[0-9]{{{len(whole) - index - 1}}}(\..*)?" if index < len(whole) else ".*"
            forms.append(f"{re.escape(numeral[:index])}[{int(digit) + 1}-9]{rest}")
    if or_equal:
        forms += [f"{re.escape(numeral)}0*", *[whole] * numeral.endswith(".")]
    return f"/{'|'.join(forms)}/"


@lru_cache(MAX_CACHED_MULTIPLES)
def _multiples(number: Number, step: float) -> str | None:
    """A schema from the first multiple to the last. None if llguidance cannot hold it."""
    unit = Fraction(str(step))

    def first(bound: float, exclusive: bool) -> Fraction:
        count = Fraction(str(max(bound, -_LARGEST))) / unit
        return unit * (math.floor(count) + 1 if exclusive else math.ceil(count))

    if max(step, number.low[0], -number.high[0]) > _LARGEST:
        return None
    schema = {
        "type": "integer" if number.whole else "number",
        "multipleOf": step,
        "minimum": float(first(*number.low)),
        "maximum": float(-first(-number.high[0], number.high[1])),
        "x-guidance": {"whitespace_flexible": False},
    }
    text = json.dumps(schema)
    return None if LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text)) else text
