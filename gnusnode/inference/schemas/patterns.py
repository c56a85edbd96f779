"""Reads a schema's pattern, which is a regular expression of JavaScript's.

Python's and Rust's additions are taken too, since pydantic passes them on: `(?i)`, `(?P<name>`,
`\\A`, `\\Z` and `[[:alpha:]]`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from gnusnode.inference.schemas import SchemaError, keywords_in
from gnusnode.inference.schemas.characters import (
    ANYTHING,
    CLASS,
    DOT,
    ESCAPE,
    Characters,
    read_class,
    read_one,
)

MAX_SIZE = 16_384  # characters and sets, once repeats and back-references are written out
MAX_ASSERTIONS = 256
MAX_REPEATS = 512
MAX_NESTING = 32
MAX_HELD_LOOK_AHEADS = 6  # each multiplies a grammar's states; the verifier checks the rest

_TOKEN = re.compile(
    rf"(?P<set>{CLASS})|(?P<edge>[$^]|\\[AZz])|(?P<boundary>\\[bB])"
    r"|(?P<reference>\\[1-9]\d?|\\k<\w+>|\(\?P=\w+\))|(?P<flags>\(\?[imsu]+\))"
    r"|(?P<open>\((?:\?(?:<?[=!]|P?<\w+>|[imsu]*:))?)"
    rf"|(?P<repeat>(?:[*+?]|\{{\d{{1,9}}(?:,\d{{0,9}})?\}})[?+]?)|{ESCAPE}|.",
    re.DOTALL,
)
_REPEATS = {"*": "0,", "+": "1,", "?": "0,1"}


@dataclass(frozen=True, eq=False)
class Regex:
    """Part of a pattern. Back-references share their group's node, so count before walking."""

    kind: Literal["one", "sequence", "choice", "repeat", "start", "end", "ahead", "not ahead"]
    parts: tuple["Regex", ...] = ()
    characters: Characters = ANYTHING  # of "one"
    least: int = 1
    most: int | None = 1

    @cached_property
    def size(self) -> int:
        return max(self.least, 1) * max(sum(part.size for part in self.parts), 1)

    @cached_property
    def shortest(self) -> int:
        if self.kind == "one" or self.is_assertion:
            return int(self.kind == "one")
        lengths = [part.shortest for part in self.parts]
        return min(lengths) if self.kind == "choice" else self.least * sum(lengths)

    @cached_property
    def repeats(self) -> int:
        return (self.kind == "repeat") + sum(part.repeats for part in self.parts)

    @cached_property
    def assertions(self) -> int:
        """How many of its nodes test a place in the text, and take no character."""
        return self.is_assertion + sum(part.assertions for part in self.parts)

    @property
    def is_assertion(self) -> bool:
        return self.kind in ("start", "end", "ahead", "not ahead")


EMPTY, END = Regex("sequence"), Regex("end")


@dataclass(frozen=True)
class Pattern:
    """A pattern, read."""

    portable: str  # the same, in the syntax that the verifier's engine shares with this reader
    # What a grammar can hold. It has no look-behinds or word boundaries, and takes a
    # back-reference for any text that its group could match.
    tree: Regex


def read_pattern(source: str) -> Pattern:
    """Raises `SchemaError`."""
    named = source if len(source) <= 200 else f"{source[:200]}…"
    try:
        pattern = _Parser(source).pattern()
        counts = [
            (pattern.tree.size, MAX_SIZE, "characters with its repeats written out"),
            (pattern.tree.repeats, MAX_REPEATS, "repeats"),
            (pattern.tree.assertions, MAX_ASSERTIONS, "anchors"),
        ]
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"has a pattern that does not parse, {named}: {error}") from None
    for count, limit, what in counts:
        if count > limit:
            raise SchemaError(f"has a pattern of over {limit} {what}: {named}")
    return pattern


def patterns_in(schema: Any) -> Iterator[str]:
    """Unread, from anywhere in the schema."""
    for keyword, value in keywords_in(schema):
        if keyword == "pattern" and isinstance(value, str):
            yield value
        elif keyword == "patternProperties" and isinstance(value, dict):
            yield from value


class _Parser:
    """Recursive descent. It writes the portable form as it goes."""

    def __init__(self, source: str) -> None:
        self._tokens = _TOKEN.finditer(source)
        self._written: list[str] = []
        self._groups: list[Regex] = []
        self._numbers: dict[str, int] = {}
        self._look_aheads = 0

    def pattern(self) -> Pattern:
        tree = self._choice(flags="", depth=0)
        return Pattern("".join(self._written), tree)

    def _choice(self, flags: str, depth: int) -> Regex:
        """Up to the bracket that closes this depth."""
        options: list[list[Regex]] = [[]]
        for token in self._tokens:
            if token[0] == ")":
                if not depth:
                    raise ValueError("a bracket closes no group")
                break
            if token[0] == "|":
                self._written.append("|")
                options.append([])
            elif token["flags"]:
                flags += token[0]
            elif token["repeat"]:
                options[-1][-1:] = [self._repeat(options[-1], token[0])]
            elif token["open"]:
                options[-1].append(self._group(token[0], flags, depth + 1))
            else:
                options[-1].append(self._atom(token, flags))
        else:
            if depth:
                raise ValueError("a group is not closed")
        return _joined("choice", [_joined("sequence", each) for each in options])

    def _repeat(self, before: list[Regex], text: str) -> Regex:
        if not before or self._written[-1][0] in "*+?{":
            raise ValueError(f"{text} has nothing to repeat")
        low, comma, high = _REPEATS.get(text[0], text.strip("{}?+")).partition(",")
        least, most = int(low), int(high) if high else None if comma else int(low)
        if most is not None and most < least:
            raise ValueError(f"{text} runs backwards")
        self._written.append(text)
        return Regex("repeat", (before[-1],), least=least, most=most)

    def _group(self, opening: str, flags: str, depth: int) -> Regex:
        if depth > MAX_NESTING:
            raise ValueError(f"its groups nest over {MAX_NESTING} deep")
        number, captures = len(self._groups), opening[-1] in "(>"
        if captures:
            self._groups.append(EMPTY)
            self._numbers[opening.partition("<")[2][:-1]] = number + 1
        flagged = opening.endswith(":")
        self._written.append("(" if captures else "(?:" if flagged else opening)
        inside = self._choice(flags + opening * flagged, depth)
        self._written.append(")")
        if captures:
            self._groups[number] = inside
        if opening in ("(?=", "(?!") and self._look_aheads < MAX_HELD_LOOK_AHEADS:
            self._look_aheads += 1
            return Regex("ahead" if opening == "(?=" else "not ahead", (inside,))
        return inside if captures or flagged else EMPTY

    def _atom(self, token: re.Match[str], flags: str) -> Regex:
        text = token[0]
        if token["edge"]:
            starts = text in ("^", r"\A")
            self._written.append("^" if starts else "$")
            return Regex("start") if starts else END
        if token["boundary"]:
            self._written.append(text)
            return EMPTY
        if token["reference"]:
            return self._reference(text)
        if text in ("[", "\\"):
            raise ValueError(f"its last {text} is not finished")
        if text == ".":
            characters = ANYTHING if "s" in flags else DOT
        else:
            characters = read_class(text) if token["set"] else read_one(text)
        if "i" in flags:
            characters = replace(characters, any_case=True)
        self._written.append(str(characters))
        return Regex("one", characters=characters)

    def _reference(self, text: str) -> Regex:
        name = re.split("[<=]", text[:-1])[-1]
        number = int(text[1:]) if text[1].isdigit() else self._numbers.get(name)
        if not number or number > len(self._groups):
            raise ValueError(f"{text} refers to no earlier group")
        self._written.append(f"\\{number}")
        return self._groups[number - 1]


def _joined(kind: Literal["sequence", "choice"], parts: list[Regex]) -> Regex:
    return parts[0] if len(parts) == 1 else Regex(kind, tuple(parts))
