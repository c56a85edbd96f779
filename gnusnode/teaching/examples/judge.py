"""Whether an answer is right, as a whole and field by field. docs/eval.md has the rules.

How a text is written does not count: its case, spacing and Unicode form, or the quotes and the full
stop around it. Whatever may change its meaning does, since `teach` installs by this verdict.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from pydantic_core import from_json

from gnusnode.base.constants import Json
from gnusnode.teaching.examples.example import Example, calls_of, compact, text_of

# Fields that are not keys of the answer.
TOOL = "(tool)"
TEXT = "(text)"

# Typographers and other scripts write these marks in their own ways.
_VARIANTS = {
    "'": "‘’‚‹›ʼ′",  # noqa: RUF001
    '"': "“”„«»「」『』″",
    "-": "−‐‑‒–—",  # noqa: RUF001
    ".": "。।۔։።٫",  # noqa: RUF001
    ",": "、،",
    "?": "؟",
    # Unseen: a soft hyphen, spaces of no width, marks of direction, and emoji styles.
    "": "\u00ad\u200b\u2060\ufeff\u200e\u200f\u061c\ufe0e\ufe0f",
}
_MARKS = {variant: mark for mark, variants in _VARIANTS.items() for variant in variants}
_MEANINGFUL_FORMS = ("<super>", "<sub>", "<fraction>", "<circle>", "<font>")  # 10² is not 102
_TURKISH = str.maketrans("Iİ", "\N{LATIN SMALL LETTER DOTLESS I}i")
_UNIT = re.compile(
    r"[pnμmkMGT]?(?:[mgsSlLAVWJNFHΩ]|Wh|Ah|VA|eV|Hz|Pa|Nm|Sv|Gy|Bq|mol)|[pnμm]?M|[kMGT]i?[bB](?:ps)?"
)
_WORD = re.compile(r"(\d\s*)?([^\W\d_²³]+)")  # after the end of its number, if it has one
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d)\s+(?=[^\W\d]|[%°])")
_INDENT = re.compile(r"\n([ \t]*)\S")
# What ends a sentence, and not `git add .`, `src/..` or `id = ?`. French puts a space before it.
_ENDING = re.compile(r"(?<=[^\s/\\.,;!?])[.,;!?]+$|(?<=\w) [!?]+$")
_FACTORIAL = re.compile(r"(?:[\d\W]|\b[a-z]\b)*!")


class Missing(Enum):
    """Stands where an answer has no value."""

    ABSENT = "(absent)"
    NOT_JSON = "(not JSON)"
    NO_CALL = "(no call)"


@dataclass(frozen=True)
class Field:
    """One field, argument or choice of tool in an answer, with its values as they are shown."""

    name: str
    right: bool
    wanted: str
    got: str


@dataclass(frozen=True)
class Judgement:
    """An answer's fields. A call's arguments are among them only if its tool is right."""

    fields: tuple[Field, ...]

    @property
    def right(self) -> bool:
        return all(field.right for field in self.fields)


@dataclass(frozen=True)
class _Call:
    name: str
    arguments: Any


def judge(example: Example, message: Json) -> Judgement:
    """Judge an assistant message. The example must be labelled."""
    calls, content = _calls(message), text_of(message.get("content"))
    comparison = _Comparison(list(_enums([example.schema, example.tools])))
    if example.accept is not None:
        fields = comparison.accepted_calls(example.accept, calls)
    elif example.answer is None:
        assert example.expect, f"{example.where} has no answer"
        fields = comparison.expected_fields(example.expect, calls, content)
    elif example.calls or no_tool_fits(example):
        fields = comparison.calls_in_order(_calls(example.answer), calls)
    else:
        fields = comparison.content(example, calls, content)
    return Judgement(tuple(fields))


def no_tool_fits(example: Example) -> bool:
    """Whether the answer declines the tools in words. Any other words would be as right."""
    return (
        example.answer is not None
        and not example.calls
        and bool(example.tools)
        and example.request.get("tool_choice") != "none"
        and example.request["messages"][-1].get("role") != "tool"
        and parsed(example.content) is Missing.NOT_JSON
    )


def request_key(example: Example) -> str:
    """The same for two requests that differ only in case, spacing or sampling."""
    messages = [
        [
            message.get("role"),
            " ".join(text_of(message.get("content")).lower().split()),
            [[call.name, call.arguments] for call in calls_of(message)],
        ]
        for message in example.request["messages"]
    ]
    asked = [messages, example.tools, example.request.get("tool_choice") or "auto", example.schema]
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()


def parsed(text: str) -> Any:
    try:
        return from_json(text.encode(), allow_inf_nan=False)
    except ValueError:
        return Missing.NOT_JSON


def normalised(text: str) -> str:
    """The text without what does not count. In one that has no letter or digit, all marks count."""
    folded = _plainly_written(text).casefold().replace("i\N{COMBINING DOT ABOVE}", "i")
    spaced = " ".join(unicodedata.normalize("NFC", folded).split())
    if not any(map(str.isalnum, spaced)):
        return spaced or folded
    bare = _without_ending(spaced)
    if bare[0] == bare[-1] and bare[0] in "'\"":
        bare = _without_ending(bare[1:-1].strip())
    return bare.lstrip("¡¿").removeprefix("the ")


def _plainly_written(text: str) -> str:
    """With one form of each letter, digit and mark."""

    def plain(character: str) -> str:
        if character.isdecimal():
            return str(int(character))
        if unicodedata.decomposition(character).startswith(_MEANINGFUL_FORMS):
            return character
        usual = unicodedata.normalize("NFKC", _MARKS.get(character, character))
        return _MARKS.get(usual, usual)

    return text if text.isascii() else "".join(map(plain, unicodedata.normalize("NFC", text)))


def _units_differ(one: str, other: str) -> bool:
    """Whether case makes another unit of a word: `5 mW` is not `5 MW`, but `5 KG` is `5 kg`."""
    ours, theirs = (_WORD.findall(_plainly_written(text)) for text in (one, other))
    # From the end, since one may start with "the".
    for (number, word), (_, twin) in zip(reversed(ours), reversed(theirs), strict=False):
        is_label = not number and {word, twin} == {word.lower(), word.upper()}  # a size: m or M
        are_units = _UNIT.fullmatch(word) and _UNIT.fullmatch(twin) and not is_label
        if are_units and word.replace("l", "L") != twin.replace("l", "L"):  # both are litres
            return True
    return False


def _indents_differ(one: str, other: str) -> bool:
    ours, theirs = (_INDENT.findall(text.strip()) for text in (one, other))
    return ours != theirs and any(ours + theirs)


def _without_ending(text: str) -> str:
    return text if _FACTORIAL.fullmatch(text) else _ENDING.sub("", text)


@dataclass(frozen=True)
class _Comparison:
    """Compares values with those that one example wants."""

    enums: list[list[Any]]  # of its request, which may tell `a` from `A`

    def content(self, example: Example, calls: list[_Call], content: str) -> Iterator[Field]:
        if example.tools or calls:
            yield _tools([], calls, right=not calls)
        wanted, got = parsed(example.content), parsed(content)
        is_json = example.schema is not None or isinstance(wanted, dict | list)
        are_decimals = isinstance(wanted, float) and isinstance(got, float)  # or versions: 1.10
        is_same_value = self._same(wanted, got) and not are_decimals
        if wanted is not Missing.NOT_JSON and (is_json or is_same_value):
            yield from self._record(wanted, got)
        else:
            yield self._field(TEXT, example.content, content)

    def calls_in_order(self, wanted: list[_Call], calls: list[_Call]) -> Iterator[Field]:
        names = [call.name for call in wanted]
        yield _tools(names, calls, right=names == [call.name for call in calls])
        for one, other in zip(wanted, calls, strict=False):
            if one.name == other.name:
                yield from self._record(one.arguments, other.arguments)

    def accepted_calls(self, accept: list[Json], calls: list[_Call]) -> Iterator[Field]:
        """The calls may come in any order. Those that fit are paired first, so errors stand out."""
        names = [entry["name"] for entry in accept]
        yield _tools(names, calls, right=sorted(names) == sorted(call.name for call in calls))
        named = [[at for at, call in enumerate(calls) if call.name == name] for name in names]
        fitting = [
            [at for at in places if self._matches(calls[at].arguments, entry["arguments"])]
            for entry, places in zip(accept, named, strict=True)
        ]
        entry_of = _most_pairs(fitting)
        for index, places in enumerate(named):
            unpaired = [at for at in places if at not in entry_of]
            if unpaired and index not in entry_of.values():
                entry_of[unpaired[0]] = index
        for at, index in sorted(entry_of.items()):
            yield from self._accepted_arguments(calls[at].arguments, accept[index]["arguments"])

    def expected_fields(self, expect: Json, calls: list[_Call], content: str) -> Iterator[Field]:
        """Only the keys that `expect` has, of the first call or else of the content."""
        record = calls[0].arguments if calls else parsed(content)
        wanted = _filled(expect)
        for key, value in expect.items():
            if key == "tool" and calls:
                yield Field(key, value == calls[0].name, _shown(value), _shown(calls[0].name))
            elif key == "tool" or isinstance(record, dict):
                got = _filled(record) if isinstance(record, dict) else {}
                yield self._compared(key, wanted, got)
            else:
                yield Field(key, False, _shown(value), _shown(record))

    def _record(self, wanted: Any, got: Any) -> Iterator[Field]:
        if not isinstance(wanted, dict) or not (_filled(wanted) or isinstance(got, dict)):
            yield self._field(TEXT, wanted, got)
        elif not isinstance(got, dict):
            for key, value in _filled(wanted).items():
                yield Field(key, False, _shown(value), _shown(got))
        else:
            filled, given = _filled(wanted), _filled(got)
            yield from (self._compared(key, filled, given) for key in wanted | given)

    def _accepted_arguments(self, arguments: Any, accept: Json) -> Iterator[Field]:
        """Among an argument's accepted values, "" or null means that it may be left out."""
        if not isinstance(arguments, dict):
            yield Field(TEXT, False, _shown(accept), _shown(arguments))
            return
        given = _filled(arguments)
        for key in accept | given:
            listed = accept.get(key, [""])
            listed = listed if isinstance(listed, list) else [listed]
            values = [Missing.ABSENT if value in ("", None) else value for value in listed]
            got = given.get(key, Missing.ABSENT)
            right = any(self._matches(got, value) for value in values)
            yield Field(key, right, " or ".join(map(_shown, values)), _shown(got))

    def _matches(self, got: Any, accepted: Any) -> bool:
        match accepted, got:
            case dict(), _:
                return all(field.right for field in self._accepted_arguments(got, accepted))
            case list(), list():
                return len(got) == len(accepted) and all(map(self._matches, got, accepted))
        return self._same(accepted, got)

    def _compared(self, key: str, wanted: Json, got: Json) -> Field:
        return self._field(key, wanted.get(key, Missing.ABSENT), got.get(key, Missing.ABSENT))

    def _field(self, name: str, wanted: Any, got: Any) -> Field:
        return Field(name, self._same(wanted, got), _shown(wanted), _shown(got))

    def _same(self, wanted: Any, got: Any) -> bool:
        match wanted, got:
            case str(), str():
                return wanted == got or self._same_meaning(wanted, got)
            case list(), list():
                return len(wanted) == len(got) and all(map(self._same, wanted, got))
            case dict(), dict():
                return all(field.right for field in self._record(wanted, got))
        return wanted == got and isinstance(wanted, bool) == isinstance(got, bool)

    def _same_meaning(self, wanted: str, got: str) -> bool:
        if any(wanted in enum and got in enum for enum in self.enums):
            return False
        if _units_differ(wanted, got) or _indents_differ(wanted, got):
            return False
        wanted, got = _SPACE_BEFORE_UNIT.sub("", wanted), _SPACE_BEFORE_UNIT.sub("", got)
        in_turkish = normalised(wanted.translate(_TURKISH)) == normalised(got.translate(_TURKISH))
        return in_turkish or normalised(wanted) == normalised(got)


def _enums(schema: Any) -> Iterator[list[Any]]:
    if isinstance(schema, dict):
        if isinstance(schema.get("enum"), list):
            yield schema["enum"]
        schema = list(schema.values())
    for inner in schema if isinstance(schema, list) else ():
        yield from _enums(inner)


def _most_pairs(fitting: list[list[int]]) -> dict[int, int]:
    """From the calls that fit each entry, an entry for as many calls as can be (Kuhn's method)."""
    entry_of: dict[int, int] = {}

    def pair(entry: int, tried: set[int]) -> bool:
        for call in fitting[entry]:
            if call not in tried:
                tried.add(call)
                if call not in entry_of or pair(entry_of[call], tried):
                    entry_of[call] = entry
                    return True
        return False

    for entry in range(len(fitting)):
        pair(entry, set())
    return entry_of


def _calls(message: Json) -> list[_Call]:
    return [_Call(call.name, parsed(call.arguments)) for call in calls_of(message)]


def _filled(record: Json) -> Json:
    return {key: value for key, value in record.items() if value not in ("", None)}


def _tools(wanted: list[str], calls: list[_Call], *, right: bool) -> Field:
    got = ", ".join(call.name for call in calls)
    return Field(
        TOOL, right, ", ".join(wanted) or _shown(Missing.NO_CALL), got or _shown(Missing.NO_CALL)
    )


def _shown(value: Any) -> str:
    return value.value if isinstance(value, Missing) else compact(value)
