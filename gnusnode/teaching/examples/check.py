"""What is wrong with a file of examples, found before any time goes into training on it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gnusnode.base.constants import Json
from gnusnode.inference.verifiers.checks.json_text import check_json
from gnusnode.teaching.examples.example import Example, compact
from gnusnode.teaching.examples.judge import judge, parsed, request_key

FEW = 50  # different requests
LISTED = 8  # names in one warning
MAX_DEPTH = 12  # of the search for enums, since a schema may refer to itself


def check(examples: Sequence[Example]) -> list[str]:
    """Warnings, each a sentence or two. They quote the file, so escape them for a terminal."""
    turns = [turn for each in examples for turn in each.turns() if turn.answer is not None]
    return [
        *_without_answers(examples),
        *_too_few(turns),
        *_tools_never_called(turns),
        *_values_never_shown(turns),
        *_contradictions(turns),
        *_invalid_answers(turns),
    ]


def _without_answers(examples: Sequence[Example]) -> Iterator[str]:
    if lacking := [each for each in examples if not any(turn.answer for turn in each.turns())]:
        yield f"Lines with no `answer` to learn: {len(lacking)}. The first is {lacking[0].where}."


def _too_few(examples: Sequence[Example]) -> Iterator[str]:
    if (count := len(set(map(request_key, examples)))) < FEW:
        yield (
            f"Too few examples: {count}, not counting repeats. With under {FEW}, little is "
            "learned, and the test of it is rough. Gather a few hundred."
        )


def _tools_never_called(examples: Sequence[Example]) -> Iterator[str]:
    offered = dict.fromkeys(tool["name"] for example in examples for tool in example.tools)
    called = {call.name for example in examples for call in example.calls}
    if never := [name for name in offered if name not in called]:
        yield f"No example calls {_listed(never)}. A specialist learns not to, so add some that do."


def _values_never_shown(examples: Sequence[Example]) -> Iterator[str]:
    allowed: dict[str, dict[str, None]] = {}
    shown: set[tuple[str, str]] = set()
    for example in examples:
        for name, schema, text in _records(example):
            for field, values, given in _enums(schema, schema, [parsed(text)], name):
                allowed.setdefault(field, {}).update(dict.fromkeys(map(compact, values)))
                shown.update((field, compact(value)) for value in given)
    for field, texts in allowed.items():
        if never := [text for text in texts if (field, text) not in shown and text != "null"]:
            yield (
                f"No example has {field or 'the answer'} = {_listed(never)}. A specialist learns "
                "never to answer so. Add examples that do, or take the values out of the schema."
            )


def _enums(
    root: Json, schema: Any, values: list[Any], path: str, depth: int = 0
) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """Each field that has an enum: its path, the enum, and the values that an answer has there."""
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return
    match schema:
        case {"enum": list(enum)}:
            yield path, enum, values
        case {"const": only}:
            yield path, [only], values
    if values and isinstance(properties := schema.get("properties"), dict):
        for key, inner in properties.items():
            given = [value[key] for value in values if isinstance(value, dict) and key in value]
            yield from _enums(root, inner, given, f"{path}.{key}".removeprefix("."), depth + 1)
    items = [item for value in values if isinstance(value, list) for item in value]
    yield from _enums(root, schema.get("items"), items, path, depth + 1)
    for inner in _alternatives(root, schema):
        yield from _enums(root, inner, values, path, depth + 1)


def _alternatives(root: Json, schema: Json) -> Iterator[Any]:
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(schema.get(keyword), list):
            yield from schema[keyword]
    match str(schema.get("$ref")).split("/"):
        case ["#", section, name] if isinstance(root.get(section), dict):
            yield root[section].get(name)


def _contradictions(examples: Sequence[Example]) -> Iterator[str]:
    first: dict[str, Example] = {}
    pairs: dict[str, tuple[Example, Example]] = {}
    for example in examples:
        earlier = first.setdefault(key := request_key(example), example)
        if not judge(earlier, example.answer or {}).right:
            pairs.setdefault(key, (earlier, example))
    for one, other in list(pairs.values())[:LISTED]:
        yield f"One request has two different answers: {one.where} and {other.where}. Keep one."
    if len(pairs) > LISTED:
        yield f"More requests with two different answers: {len(pairs) - LISTED}."


def _invalid_answers(examples: Sequence[Example]) -> Iterator[str]:
    found = [(each.where, problem) for each in examples for problem in [*_problems(each)][:1]]
    for where, problem in found[:LISTED]:
        yield f"{where}: the request does not allow its answer. {problem[:300]}"
    if len(found) > LISTED:
        yield f"More answers that their requests do not allow: {len(found) - LISTED}."


def _problems(example: Example) -> Iterator[str]:
    if problem := wrong_use_of_tools(example):
        yield problem
    for name, schema, text in _records(example):
        if (result := check_json(text, json.dumps(schema))).failure_kind:
            yield f"{name}: {result.detail}".removeprefix(": ")


def wrong_use_of_tools(example: Example) -> str | None:
    """Why `tools` and `tool_choice` rule the answer out, if they do."""
    names, must_call = [tool["name"] for tool in example.tools], False
    match example.request.get("tool_choice"):
        case "none":
            names = []
        case "required":
            must_call = True
        case {"function": {"name": name}}:
            names, must_call = [name], True
    if unknown := [call.name for call in example.calls if call.name not in names]:
        return f"It may not call {unknown[0]}."
    return "It must call a tool." if must_call and not example.calls else None


def _records(example: Example) -> Iterator[tuple[str, Json, str]]:
    """The answer's JSON texts, each with its tool's name, if any, and its schema."""
    parameters = {tool["name"]: tool.get("parameters") for tool in example.tools}
    for call in example.calls:
        if isinstance(schema := parameters.get(call.name), dict):
            yield call.name, schema, call.arguments
    if not example.calls and example.schema is not None:
        yield "", example.schema, example.content


def _listed(names: Iterable[str]) -> str:
    *first, last = names
    if len(first) >= LISTED:
        return f"{', '.join(first[:LISTED])} or {len(first) + 1 - LISTED} more"
    return f"{', '.join(first)} or {last}" if first else last
