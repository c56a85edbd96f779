"""The requests of a benchmark, and what counts as a right answer to one."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from gnusnode.constants import Json
from gnusnode.errors import GnusError


class BenchError(GnusError):
    """The benchmark cannot go on: its input is wrong, or a server failed."""


@dataclass(frozen=True)
class BenchRequest:
    """A chat request, with its family and its expected answer."""

    id: str
    family: str
    request: Json  # a chat-completions body
    expect: Json | None = None  # `tool` is the tool to call; other keys are fields of the answer

    @property
    def prompt_digest(self) -> str:
        return digest([self.request["messages"], self.request.get("tools")])

    @property
    def tools(self) -> list[Json]:
        return [tool["function"] for tool in self.request.get("tools") or ()]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def read_lines(path: Path) -> list[tuple[int, Any]]:
    """Each line's number and JSON value, without the blank lines."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise BenchError(f"Cannot read {path}: {error.strerror}.") from None
    values = []
    for number, line in enumerate(lines, 1):
        try:
            if (text := line.decode("utf-8-sig")).strip():
                values.append((number, json.loads(text)))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise BenchError(f"{path}, line {number}: not JSON in UTF-8 ({cause}).") from None
    return values


def read_cases(paths: Iterable[Path]) -> list[BenchRequest]:
    cases = []
    for path in paths:
        lines = read_lines(path)
        if not lines:
            raise BenchError(f"{path} holds no requests.")
        cases += [_case(path, number, value) for number, value in lines]
    return cases


def _case(path: Path, number: int, line: Any) -> BenchRequest:
    request = line.get("request", line) if isinstance(line, dict) else None
    if problem := _problem(request):
        raise BenchError(f"{path}, line {number}: {problem}.")
    labels = line if "request" in line else {}
    if not isinstance(labels.get("expect"), dict | None):
        raise BenchError(f"{path}, line {number}: `expect` must be an object.")
    return BenchRequest(
        id=str(labels.get("id", f"{path.name}:{number}")),
        family=str(labels.get("family", path.name.split(".")[0])),
        request=line.get("request", line),
        expect=labels.get("expect"),
    )


def _problem(request: Any) -> str | None:
    """Checks only what the benchmark itself reads. The server judges the rest."""
    match request:
        case {"messages": [_, *_] as messages} if all(isinstance(m, dict) for m in messages):
            tools = request.get("tools") or []
        case _:
            return "a request must be an object with a list of `messages`"
    if not isinstance(tools, list) or not all(map(_is_tool, tools)):
        return "`tools` must be a list of functions with names"
    return None if isinstance(request.get("gnus") or {}, dict) else "`gnus` must be an object"


def _is_tool(tool: Any) -> bool:
    match tool:
        case {"function": {"name": str()}}:
            return True
    return False


def by_family(cases: Iterable[BenchRequest]) -> dict[str, list[BenchRequest]]:
    families: dict[str, list[BenchRequest]] = {}
    for case in cases:
        families.setdefault(case.family, []).append(case)
    return families


def first_of_each(cases: Iterable[BenchRequest], limit: int | None) -> list[BenchRequest]:
    return [case for family in by_family(cases).values() for case in family[:limit]]


def mixed(cases: Iterable[BenchRequest]) -> list[BenchRequest]:
    """The families in rotation."""
    return [case for case in chain(*zip_longest(*by_family(cases).values())) if case]


def primers(cases: Sequence[BenchRequest]) -> list[BenchRequest]:
    """For each system prompt that several cases share, a request that puts only it in the cache."""

    def primer(case: BenchRequest) -> BenchRequest:
        system = [
            m for m in case.request["messages"][:1] if m.get("role") in ("system", "developer")
        ]
        messages = [*system, {"role": "user", "content": "."}]
        caps = {cap: 1 for cap in ("max_tokens", "max_completion_tokens") if cap in case.request}
        request = case.request | {"messages": messages} | (caps or {"max_tokens": 1})
        return BenchRequest(f"primer for {case.id}", case.family, request)

    every = [primer(case) for case in cases]
    uses = Counter(case.prompt_digest for case in every)
    return list({c.prompt_digest: c for c in every if uses[c.prompt_digest] > 1}.values())


def is_right(case: BenchRequest, tool: str | None, text: str) -> bool | None:
    """Judge a call's arguments, or else the content. None where nothing says what is right."""
    fields = _object(text)
    if expected := case.expect or _tool_named_by_id(case):
        got = fields | {"tool": tool} if tool else fields
        return all(_folded(got.get(key)) == _folded(value) for key, value in expected.items())
    match case.request.get("response_format"):
        case {"json_schema": {"schema": {"properties": {"name": {"type": "string"}}}}}:
            name = _folded(fields.get("name"))
            sentence = str(case.request["messages"][-1].get("content")).casefold()
            return isinstance(name, str) and bool(name) and name in sentence
    return None


def _tool_named_by_id(case: BenchRequest) -> Json:
    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text).casefold()

    parts = {letters(part) for part in case.id.split("-")}
    named = [tool["name"] for tool in case.tools if letters(tool["name"]) in parts]
    return {"tool": named[0]} if len(named) == 1 else {}


def _object(text: str) -> Json:
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _folded(value: object) -> object:
    return value.strip().casefold() if isinstance(value, str) else value
