"""Builds a grammar in llguidance's dialect of Lark, a rule at a time.

Its lexer takes the longest match and never backs up. So where two alternatives start alike, each
must be one whole literal: beside "to ask", the pair "to " "add" can never be written.
"""

import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence

ANY = "/(?s:.*)/"
MAX_UNORDERED = 64  # llguidance gives a rule that many bits of state

Member = tuple[str, bool]  # an expression, and whether it is required


class Rules:
    """A grammar being built. Methods return an expression, to be used in further rules."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        """Literals stand for the control tokens in `controls` wherever they spell one."""
        self._controls = controls
        self._split = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})").split
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = 0
        self._built: dict[Hashable, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def declare(self, prefix: str = "r") -> str:
        """A name for `define`, so that a rule can refer to itself."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def once(self, key: Hashable, build: Callable[[], str]) -> str:
        """An expression that is slow to build, and may be needed often."""
        if key not in self._built:
            self._built[key] = build()
        return self._built[key]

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

    def until(self, marker: str, text: str = ANY, *, not_starting: Sequence[str] = ()) -> str:
        """Text up to the first `marker`, and that too. `text` is a terminal that it must match."""
        lead = self._split(marker)[0]
        if text != ANY or not lead:
            text = self._excluding(text, [f"{ANY} {string((lead or marker).rstrip())}"])
        if not lead:
            return f"{self._excluding(text, not_starting)} {self.literal(marker)}"
        name = self._named("r", self._excluding(f"{text} {string(lead)}", not_starting), "[lazy]")
        return name if lead == marker else f"{name} {self.literal(marker[len(lead) :])}"

    def any_order(
        self,
        members: Sequence[Member],
        separator: str,
        *,
        least: int = 0,
        most: int | None = None,
        other: str | None = None,
    ) -> str:
        """From `least` to `most` of the members, each once, and `other` as often as it likes."""
        if not members or most == 0:
            return '""'
        names = [name for name, _ in sorted(members, key=lambda member: not member[1])]
        required = sum(needed for _, needed in members)
        done = f"is_ones([0:{required}])" if required else "true"
        done = f"and({done}, bit_count_ge(_, {least}))" if least > required else done
        capped = most is not None and most < len(names)
        rest = self.declare()
        more, first = [f'"" %if {done}'], ['""'] * (not required and not least)
        for bit, name in enumerate(names):
            free = f"bit_clear({bit})"
            if capped and bit >= required:  # the required ones keep their room
                spare = f"bit_count_lt([{required}:{len(names)}], {(most or 0) - required})"
                free = f"and({free}, {spare})"
            more.append(f"{separator} {name} {rest}::set_bit({bit}) %if {free}")
            first += [f"{name} {rest}::{1 << bit:#x}"] * (bit < required or most != required)
        if other is not None:
            more.append(f"{separator} {other} {rest}::_")
            first.append(f"{other} {rest}::0")
        self.define(f"{rest}::_", " | ".join(more))
        return self.either(*first)

    def in_order(self, members: Sequence[Member], separator: str) -> str:
        """The required members and any of the others, with separators between."""
        if not members:
            return '""'
        nothing = ['""'] * (not any(required for _, required in members))
        return self.either(self._some_in_order(members, separator), *nothing)

    def separated(self, item: str, separator: str, least: int = 0, most: int | None = None) -> str:
        """Between `least` and `most` items."""
        if most == 0:
            return '""'
        rest = self.repeated(f"{separator} {item}", max(least - 1, 0), most and most - 1)
        return self.either(f"{item} {rest}", *['""'] * (least < 1))

    def repeated(self, item: str, least: int, most: int | None) -> str:
        return '""' if most == 0 else f"({item}){{{least},{'' if most is None else most}}}"

    def _some_in_order(self, members: Sequence[Member], separator: str) -> str:
        """At least one. It halves the list, so that the rules neither nest deep nor grow fast."""
        if len(members) == 1:
            return members[0][0]
        left, right = members[: len(members) // 2], members[len(members) // 2 :]
        rest = (self.either(f"{separator} {name}", *['""'] * (not must)) for name, must in right)
        forms = [" ".join([self._some_in_order(left, separator), *rest])]
        if not any(required for _, required in left):
            forms.append(self._some_in_order(right, separator))
        return self.either(*forms)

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
