"""Sets of characters, as a pattern names them by a class or an escape."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

Ranges = tuple[tuple[int, int], ...]

_HEX = "[0-9a-fA-F]"
ESCAPE = (
    rf"\\(?:[pP]\{{[\w=]{{1,64}}\}}|[ux]\{{{_HEX}{{1,6}}\}}"
    rf"|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|u{_HEX}{{4}}|x{_HEX}{{2}}"
    r"|c[A-Za-z]|0[0-7]{0,2}|.)"
)
CLASS = r"\[\^?+(?:\[:[a-z]{4,6}:\]|\\.|[^\]\\])*+\]"
_MEMBER = re.compile(rf"\[:[a-z]{{4,6}}:\]|{ESCAPE}|.", re.DOTALL)
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "b": 8}
_SURROGATES = 0xD800, 0xDFFF


@dataclass(frozen=True)
class Characters:
    """Any one character of a set."""

    ranges: Ranges = ()
    properties: str = ""  # such as \p{L}\p{N}, which the regex engines know
    negated: bool = False
    any_case: bool = False

    def __str__(self) -> str:
        """As a class that JavaScript's readers and Rust's both take the same way."""
        spans = (
            _spelt(low) if low == high else f"{_spelt(low)}-{_spelt(high)}"
            for low, high in _without_surrogates(self.ranges)
        )
        if not (inside := "".join(spans) + self.properties):
            return str(Characters(((0, sys.maxunicode),), negated=not self.negated))
        written = f"[{'^' * self.negated}{inside}]"
        return f"(?i:{written})" if self.any_case else written

    def surely_has(self, code: int) -> bool:
        """False where that depends on a property."""
        listed = any(low <= code <= high for low, high in self.ranges)
        return not (listed or self.properties) if self.negated else listed

    def within(self, low: str, high: str) -> bool:
        inside = all(ord(low) <= first and last <= ord(high) for first, last in self.ranges)
        return inside and not (self.negated or self.properties)


def _pairs(ends: str) -> Ranges:
    return tuple(zip(map(ord, ends[::2]), map(ord, ends[1::2]), strict=True))


_NAMED = {
    r"\d": _pairs("09"),
    r"\w": _pairs("09AZ__az"),
    r"\s": _pairs(
        "\t\r  \xa0\xa0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f\u3000\u3000"
        "\ufeff\ufeff"
    ),
    "[:alnum:]": _pairs("09AZaz"),
    "[:alpha:]": _pairs("AZaz"),
    "[:digit:]": _pairs("09"),
    "[:lower:]": _pairs("az"),
    "[:punct:]": _pairs("!/:@[`{~"),
    "[:space:]": _pairs("\t\r  "),
    "[:upper:]": _pairs("AZ"),
    "[:xdigit:]": _pairs("09AFaf"),
}
ANYTHING = Characters(negated=True)
DOT = Characters(_pairs("\n\n\r\r\u2028\u2029"), negated=True)


def read_class(text: str) -> Characters:
    """From `[` to `]`. A dash beside a set, as in `[\\w-.]`, is a dash. Raises `ValueError`."""
    negated = text.startswith("[^")
    waiting = _MEMBER.findall(text[1 + negated : -1])[::-1]
    ranges: list[tuple[int, int]] = []
    properties = ""
    while waiting:
        first = _member(waiting.pop())
        last = _member(waiting[-2]) if len(waiting) > 1 and waiting[-1] == "-" else None
        if isinstance(first, Characters):
            ranges += first.ranges
            properties += first.properties
        elif not isinstance(last, int):
            ranges.append((first, first))
        elif last < first:
            raise ValueError("a range runs backwards")
        else:
            ranges.append((first, last))
            del waiting[-2:]
    return Characters(tuple(ranges), properties, negated)


def read_one(text: str) -> Characters:
    """A character or an escape. Raises `ValueError`."""
    found = _member(text)
    return found if isinstance(found, Characters) else Characters(((found, found),))


def _member(text: str) -> int | Characters:
    if len(text) == 1:
        return ord(text)
    if text in _NAMED:
        return Characters(_NAMED[text])
    if text.lower() in _NAMED:
        return Characters(_complement(_NAMED[text.lower()]))
    letter, rest = text[1], text[2:]
    if letter == ":" and rest:
        raise ValueError(f"{text} is no class")
    if letter == "0":
        return int(text[1:], 8)
    if not rest:
        return _CONTROLS.get(letter, ord(letter))
    if letter in "pP":
        return Characters(properties=text)
    return ord(rest) % 32 if letter == "c" else _code_point(rest)


def _code_point(digits: str) -> int:
    if "\\u" in digits:
        return ord(bytes.fromhex(digits.replace("\\u", "")).decode("utf-16-be"))
    return ord(chr(int(digits.strip("{}"), 16)))


def _complement(ranges: Ranges) -> Ranges:
    edges = pairwise([(-1, -1), *ranges, (sys.maxunicode + 1, 0)])
    return tuple((before[1] + 1, after[0] - 1) for before, after in edges)


def _without_surrogates(ranges: Ranges) -> Iterable[tuple[int, int]]:
    """No text holds one, and Rust refuses to name one."""
    first, last = _SURROGATES
    for low, high in ranges:
        if low < first:
            yield low, min(high, first - 1)
        if high > last:
            yield max(low, last + 1), high


def _spelt(code: int) -> str:
    character = chr(code)
    return character if character.isascii() and character.isalnum() else f"\\x{{{code:X}}}"
