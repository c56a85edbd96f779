"""Builds a grammar in llguidance's dialect of Lark, a rule at a time.

Its lexer takes the longest match and never backs up. So where two alternatives start alike, each
must be one whole literal: beside "to ask", the pair "to " "add" can never be written.
"""

import json
import re
from collections.abc import Mapping, Sequence

ANY = "/(?s:.*)/"
MAX_UNORDERED = 64  # llguidance gives a rule that many bits of state


class Rules:
    """A grammar being built. Methods return an expression, to be used in further rules."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        """Literals stand for the control tokens in `controls` wherever they spell one."""
        self._controls = controls
        self._split = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})").split
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def declare(self, prefix: str = "r") -> str:
        """A name for `define`, so that a rule can refer to itself."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def either(self, *alternatives: str) -> str:
        return self._named("r", " | ".join(dict.fromkeys(alternatives)))

    def terminal(self, expression: str) -> str:
        return self._named("T", expression)

    def literal(self, text: str) -> str:
        parts = filter(None, self._split(text))
        spelt = (f"<[{self._controls[p]}]>" if p in self._controls else string(p) for p in parts)
        return " ".join(spelt) or '""'

    def optional_control(self, spelling: str) -> str:
        return f"{self.literal(spelling)}?" if spelling in self._controls else ""

    def json(self, schema: str) -> str:
        return self.either(f"%json {schema}")

    def text(self, *, without: str = "", not_starting: Sequence[str] = ()) -> str:
        """Any text that does not hold `without`, nor start with one of the expressions."""
        barred = [*not_starting, *[f"{ANY} {string(without)}"] * bool(without)]
        return self._excluding(ANY, barred)

    def until(self, marker: str, *, not_starting: Sequence[str] = ()) -> str:
        """Text up to the first `marker`, and that too."""
        lead = self._split(marker)[0]
        if not lead:
            return f"{self.text(without=marker, not_starting=not_starting)} {self.literal(marker)}"
        name = self._named("r", self._excluding(f"{ANY} {string(lead)}", not_starting), "[lazy]")
        return name if lead == marker else f"{name} {self.literal(marker[len(lead) :])}"

    def any_order(self, required: Sequence[str], optional: Sequence[str], separator: str) -> str:
        """Each of the required members and any of the others, once, with separators between."""
        members = [*required, *optional]
        if not members:
            return '""'
        if len(members) > MAX_UNORDERED:  # the verifier counts them instead
            return self.separated(self.either(*members), separator)
        rest = self.declare()
        done = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        more = (
            f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members)
        )
        self.define(f"{rest}::_", " | ".join([done, *more]))
        first = [f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(members)]
        return self.either(*first, *['""'] * (not required))

    def separated(self, item: str, separator: str, least: int = 0, most: int | None = None) -> str:
        """Between `least` and `most` items."""
        if most is not None and most < 1:
            return '""'
        times = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({separator} {item}){times}"
        return self.either(items, *['""'] * (least < 1))

    def _excluding(self, expression: str, starts: Sequence[str]) -> str:
        return self.terminal(" & ".join([f"({expression})", *(f"~({s} {ANY})" for s in starts)]))

    def _named(self, prefix: str, body: str, attribute: str = "") -> str:
        if (key := prefix + attribute + body) not in self._names:
            self._names[key] = self.declare(prefix)
            self.define(self._names[key] + attribute, body)
        return self._names[key]


def string(text: str) -> str:
    """Exactly this text, with no control token in it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
