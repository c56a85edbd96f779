"""Whether an answer is right, as a whole and field by field.

Case, spacing, punctuation around a text and a leading "the" do not count, nor does the order of
keys. A field that is null or empty equals one that is left out.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from gnusnode.constants import Json
from gnusnode.examples.example import Example, calls_of, compact, text_of

# Fields that are not keys of the answer.
TOOL = "(tool)"
TEXT = "(text)"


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
    if example.accept is not None:
        fields = _accepted_calls(example.accept, calls)
    elif example.answer is None:
        assert example.expect, f"{example.where} has no answer"
        fields = _expected_fields(example.expect, calls, content)
    elif example.calls or no_tool_fits(example):
        fields = _calls_in_order(_calls(example.answer), calls)
    else:
        fields = _content(example, calls, content)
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
        return json.loads(text)
    except (ValueError, RecursionError):
        return Missing.NOT_JSON


def normalised(value: Any) -> Any:
    """The value without what does not count."""
    match value:
        case str():
            return " ".join(value.lower().split()).strip(" .,!?'\"").removeprefix("the ")
        case list():
            return [normalised(item) for item in value]
        case dict():
            return {key: normalised(item) for key, item in _filled(value).items()}
    return value


def _calls(message: Json) -> list[_Call]:
    return [_Call(call.name, parsed(call.arguments)) for call in calls_of(message)]


def _filled(record: Json) -> Json:
    return {key: value for key, value in record.items() if value is not None and value != ""}


def _content(example: Example, calls: list[_Call], content: str) -> Iterator[Field]:
    if example.tools:
        yield _tools([], calls, right=not calls)
    if (wanted := parsed(example.content)) is Missing.NOT_JSON:
        yield _compared(TEXT, example.content, content)
    else:
        yield from _record(wanted, parsed(content))


def _record(wanted: Any, got: Any) -> Iterator[Field]:
    if not isinstance(wanted, dict) or not (_filled(wanted) or isinstance(got, dict)):
        yield _compared(TEXT, wanted, got)
    elif not isinstance(got, dict):
        for key, value in _filled(wanted).items():
            yield Field(key, False, _shown(value), _shown(got))
    else:
        keys, wanted, got = wanted | _filled(got), _filled(wanted), _filled(got)
        for key in keys:
            yield _compared(key, wanted.get(key, Missing.ABSENT), got.get(key, Missing.ABSENT))


def _calls_in_order(wanted: list[_Call], calls: list[_Call]) -> Iterator[Field]:
    names = [call.name for call in wanted]
    yield _tools(names, calls, right=names == [call.name for call in calls])
    for one, other in zip(wanted, calls, strict=False):
        if one.name == other.name:
            yield from _record(one.arguments, other.arguments)


def _accepted_calls(accept: list[Json], calls: list[_Call]) -> Iterator[Field]:
    """The calls may come in any order. Those that fit are paired first, so errors stand out."""
    names = [entry["name"] for entry in accept]
    yield _tools(names, calls, right=sorted(names) == sorted(call.name for call in calls))
    unpaired, unmet = list(calls), []
    for entry in accept:
        named = (call for call in unpaired if call.name == entry["name"])
        if call := next((c for c in named if _fits(c.arguments, entry["arguments"])), None):
            unpaired.remove(call)
            yield from _accepted_arguments(call.arguments, entry["arguments"])
        else:
            unmet.append(entry)
    for entry in unmet:
        if call := next((call for call in unpaired if call.name == entry["name"]), None):
            unpaired.remove(call)
            yield from _accepted_arguments(call.arguments, entry["arguments"])


def _accepted_arguments(arguments: Any, accept: Json) -> Iterator[Field]:
    """Among an argument's accepted values, "" means that it may be left out."""
    if not isinstance(arguments, dict):
        yield Field(TEXT, False, _shown(accept), _shown(arguments))
        return
    given = _filled(arguments)
    for key in accept | given:
        values = accept.get(key, [])
        values = values if isinstance(values, list) else [values]
        right = any(_matches(given.get(key, ""), value) for value in values)
        wanted = " or ".join(_shown(Missing.ABSENT if v == "" else v) for v in values or [""])
        yield Field(key, right, wanted, _shown(given.get(key, Missing.ABSENT)))


def _fits(arguments: Any, accept: Json) -> bool:
    return all(field.right for field in _accepted_arguments(arguments, accept))


def _matches(got: Any, accepted: Any) -> bool:
    match accepted, got:
        case dict(), _:
            return _fits(got, accepted)
        case list(), list():
            return len(got) == len(accepted) and all(map(_matches, got, accepted))
    return bool(normalised(got) == normalised(accepted))


def _expected_fields(expect: Json, calls: list[_Call], content: str) -> Iterator[Field]:
    """Only the keys that `expect` has, of the first call or else of the content."""
    record = calls[0].arguments if calls else parsed(content)
    got = (record if isinstance(record, dict) else {}) | ({"tool": calls[0].name} if calls else {})
    for key, value in expect.items():
        yield _compared(key, value, got.get(key))


def _tools(wanted: list[str], calls: list[_Call], *, right: bool) -> Field:
    got = ", ".join(call.name for call in calls)
    return Field(
        TOOL, right, ", ".join(wanted) or _shown(Missing.NO_CALL), got or _shown(Missing.NO_CALL)
    )


def _compared(name: str, wanted: Any, got: Any) -> Field:
    return Field(name, normalised(wanted) == normalised(got), _shown(wanted), _shown(got))


def _shown(value: Any) -> str:
    return value.value if isinstance(value, Missing) else compact(value)
