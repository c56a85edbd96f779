"""Numbers as people write them, with either decimal mark."""

import re
import unicodedata

# How a text writes its numbers: the decimal mark, then a space if spaces group the digits.
NOTATIONS = (".", ",", ". ", ", ")
_MAX_DIGITS = 15  # More make a code, and a spreadsheet would round them.
_SIGN = r"(?:(?<![0-9A-Za-z-])[-\u2212])?"  # `3-5` and `B-12` have none


def number(text: str, point: str) -> int | float | None:
    """With `point` as the decimal mark. `007` and `+4930123` are codes, and not numbers."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    groups = " '" + {".": ",", ",": "."}[point]
    whole = rf"0|[1-9]\d*|[1-9]\d{{0,2}}([{groups}]\d{{3}})+"
    if not re.fullmatch(rf"-?({whole})([{point}]\d+)?([eE][-+]\d\d?)?", text):
        return None
    value = float(re.sub(f"[{groups}]", "", text).replace(",", "."))
    if abs(value) >= 10**_MAX_DIGITS:
        return None
    return int(value) if value.is_integer() else value


def numerals(text: str, notation: str) -> list[re.Match[str]]:
    """Each run of digits, with its sign and all that its marks join to it."""
    groups = "'\u00a0\u202f" + notation[1:]
    start = rf"\d{{1,3}}(?:[{groups}]\d{{3}}(?!\d))+|\d+"
    return list(re.finditer(rf"{_SIGN}(?:{start})(?:[.,]\d+)*", text))


def numeral_value(numeral: str, notation: str) -> int | float | None:
    """By the notation's decimal mark, or by the other where only that one makes a number."""
    values = (number(numeral, point) for point in (notation[0], ".", ","))
    return next((value for value in values if value is not None), None)
