"""Grammars of strings: a schema's patterns and lengths, as one of llguidance's terminals."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from gnusnode.inference.chat.prompt.rules import ANY, Rules, string
from gnusnode.inference.schemas.characters import Characters
from gnusnode.inference.schemas.patterns import EMPTY, END, Regex
from gnusnode.inference.schemas.shapes import Text

MAX_DIGIT_RUN = 24  # where a pattern sets no limit, as \d+ does not

_NEEDS_ESCAPE = r'"\\\x00-\x1F\x7F'
_HEX = "[0-9a-fA-F]"
_UNICODE = (
    rf"u([0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_NOTHING, _EMPTY = r"/[^\x00-\x{10FFFF}]/", '""'


@dataclass(frozen=True)
class Spelling:
    """How a syntax writes the characters between its quotes."""

    anything: str  # a regular expression for any one character
    of_set: Callable[[Characters], str]  # and for one of these
    of_text: Callable[[str], str]


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _escaped_set(characters: Characters) -> str:
    """Rarer control characters are allowed only where the set has nothing else."""
    rare = range(0x20) if characters.within("\0", "\x1f") else b"\n\r\t"
    special = [chr(code) for code in dict.fromkeys([*b'"\\', *rare]) if characters.surely_has(code)]
    plain = f"[{replace(characters, any_case=False)}&&[^{_NEEDS_ESCAPE}]]"
    forms = [f"(?i:{plain})" if characters.any_case else plain]
    forms += [re.escape(_escaped(each)) for each in special]
    return f"({'|'.join(forms)})"


BARE = Spelling("(?s:.)", str, str)
ESCAPED = Spelling(rf'(\\(["\\\/bfnrt]|{_UNICODE})|[^{_NEEDS_ESCAPE}])', _escaped_set, _escaped)


def text_terminal(text: Text, spelling: Spelling, rules: Rules) -> str:
    """What may stand between the quotes."""
    if text.most == 0:
        return _EMPTY
    writer = _TerminalWriter(spelling, rules)
    conditions, barred = (
        [rules.once((each, spelling), partial(writer.found, each)) for each in patterns]
        for patterns in (text.patterns, text.barred)
    )
    if text.least or text.most is not None or not conditions:
        conditions.append(f"/{spelling.anything}{_times(text.least, text.most)}/")
    if text.excluded:
        barred.append(" | ".join(string(spelling.of_text(each)) for each in text.excluded))
    return rules.terminal(" & ".join([*conditions, *(f"~({each})" for each in barred)]))


class _TerminalWriter:
    """Writes a pattern from its end to its start.

    So at a look-ahead all that follows is known, and can be intersected with it.
    """

    def __init__(self, spelling: Spelling, rules: Rules) -> None:
        self._spelling, self._rules = spelling, rules
        self._any = f"/{spelling.anything}*/"
        self._looking = False

    def found(self, tree: Regex) -> str:
        """Any text in which the pattern is found."""
        anchored = tree.kind == "sequence" and any(each.kind == "start" for each in tree.parts)
        later = None if anchored else self._match(tree, self._any, at_start=False)
        first = self._match(tree, self._any, at_start=True) if tree.assertions else None
        return self._either([first, later and f"{self._any} {later}"]) or _NOTHING

    def _match(self, node: Regex, then: str, *, at_start: bool) -> str | None:
        """The node and `then` what follows it. None if it cannot match here."""
        if not node.assertions:
            return self._rules.terminal(f"/({self._regex(node)})/ {then}")
        match node.kind:
            case "start":
                return then if at_start else None
            case "end":
                return _EMPTY
            case "sequence":
                return self._sequence(node.parts, then, at_start=at_start)
            case "choice":
                options = _ended_alike(node.parts)
                return self._either([self._match(o, then, at_start=at_start) for o in options])
            case "repeat" if node.most == 1:
                once = self._match(node.parts[0], then, at_start=at_start)
                return self._either([once, None if node.least else then])
            case "repeat":  # its assertions are left to the verifier
                return self._rules.terminal(f"/({self._regex(node)})/ {then}")
        return self._look_ahead(node, then, at_start=at_start)

    def _sequence(self, parts: tuple[Regex, ...], then: str, *, at_start: bool) -> str | None:
        runs: list[list[Regex]] = []
        for part in parts:
            if part.assertions or not runs or runs[-1][0].assertions:
                runs.append([])
            runs[-1].append(part)
        steps = [run[0] if len(run) == 1 else Regex("sequence", tuple(run)) for run in runs]
        rest: str | None = then
        for index, step in reversed(list(enumerate(steps))):
            leads = at_start and all(each.is_assertion or each is EMPTY for each in steps[:index])
            rest = rest and self._match(step, rest, at_start=leads)
        return rest

    def _look_ahead(self, node: Regex, then: str, *, at_start: bool) -> str | None:
        looking, self._looking = self._looking, True
        ahead = self._match(node.parts[0], ANY, at_start=at_start) or _NOTHING
        self._looking = looking
        return self._rules.terminal(f"{then} & {'~' * (node.kind == 'not ahead')}({ahead})")

    def _either(self, options: list[str | None]) -> str | None:
        possible = dict.fromkeys(filter(None, options))
        return self._rules.terminal(" | ".join(possible)) if possible else None

    def _regex(self, node: Regex) -> str:
        parts = [self._regex(part) for part in node.parts if not node.is_assertion]
        match node.kind:
            case "one":
                return self._spelling.of_set(node.characters)
            case "choice":
                return f"({'|'.join(parts)})"
            case "repeat":
                (part,), most = node.parts, node.most
                digits = part.kind == "one" and part.characters.within("+", "9")
                if most is None and digits and not self._looking:
                    most = max(node.least, MAX_DIGIT_RUN)
                return f"({parts[0]}){_times(node.least, most)}"
        return "".join(parts)


def _ended_alike(options: tuple[Regex, ...]) -> list[Regex]:
    r"""In `\d{0,3}|\d{0,3}\.\d{0,2}$`, as pydantic has it, the `$` is meant for both."""

    def last(node: Regex) -> Regex:
        return node.parts[-1] if node.kind == "sequence" and node.parts else node

    if not any(last(option) is END for option in options):
        return list(options)
    counted = [last(each).kind == "repeat" and last(each).most is not None for each in options]
    return [Regex("sequence", (o, END)) if c else o for o, c in zip(options, counted, strict=True)]


def _times(least: int, most: int | None) -> str:
    return "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"
