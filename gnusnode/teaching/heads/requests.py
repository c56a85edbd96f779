"""Requests to distil from, a file's or the built-in ones, as the API would take them."""

import json
import random
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import Any

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest, GnusError
from gnusnode.inference.api.bodies import read_body
from gnusnode.inference.api.openai import schemas
from gnusnode.inference.api.openai.to_jobs import RequestDefaults, parse_chat, parse_completion
from gnusnode.inference.chat.job import Job
from gnusnode.teaching.examples.files import read_lines

MAX_REQUESTS = 20_000  # from one file
MAX_ANSWER = 256  # tokens. Many short answers teach more than a few long ones

BUILTIN_REQUESTS = 2000


def read_requests(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line up to the limit, with its name for an error."""
    for number, line in islice(read_lines(path), MAX_REQUESTS):
        yield f"{path}, line {number}", line


def jobs_of(lines: Iterable[tuple[str, Any]], defaults: RequestDefaults) -> list[Job]:
    """A line is a request's body, or holds one under `request`."""
    jobs = []
    for name, line in lines:
        try:
            jobs.append(_job(line, defaults))
        except BadRequest as error:
            raise GnusError(f"{name}: {error}") from None
    return jobs


def _job(line: Any, defaults: RequestDefaults) -> Job:
    body = line.get("request", line) if isinstance(line, dict) else line
    text = json.dumps(body).encode()
    if isinstance(body, dict) and "prompt" in body:
        job = parse_completion(read_body(schemas.CompletionRequest, text), defaults).jobs[0]
    else:
        job = parse_chat(read_body(schemas.ChatRequest, text), defaults).jobs[0]
    return replace(job, stream=False, max_tokens=min(job.max_tokens or MAX_ANSWER, MAX_ANSWER))


def builtin_requests() -> Iterator[tuple[str, Json]]:
    """A model-written word list, combined at random: the questions need variety and no truth.

    They are the same every time, so that an interrupted run can go on.
    """
    writer = _RequestWriter(read_builtin())
    code, math, prose = (partial(writer.chat, kind) for kind in ("code", "math", "prose"))
    kinds: list[Callable[[], Json]]
    kinds = [code, math, prose, code, math, prose, code, writer.record, writer.call]
    for number in range(BUILTIN_REQUESTS):
        yield f"starter request {number}", kinds[number % len(kinds)]()


def read_builtin() -> dict[str, Any]:
    source = resources.files(__package__) / "builtin_requests.toml"
    return tomllib.loads(source.read_text(encoding="utf-8"))


class WordLists:
    """Fills the `{slots}` of a text at random, from lists whose entries end with semicolons."""

    def __init__(self, lists: Mapping[str, str], source: random.Random) -> None:
        self._lists = {kind: entries.split(";") for kind, entries in lists.items()}
        self._random = source

    def expand(self, text: str, drawn: dict[str, str]) -> str:
        """`{city}` is the same city throughout, and `{city2}` may be another."""

        def draw(slot: re.Match[str]) -> str:
            if slot[0] not in drawn:
                drawn[slot[0]] = self.expand(self._word(slot[1]), drawn)
            return drawn[slot[0]]

        return re.sub(r"\{(\w+?)\d?\}", draw, text)

    def _word(self, kind: str) -> str:
        if kind == "number":
            return str(self._random.randint(2, 12) * self._random.choice([1, 1, 1, 2, 5, 10]))
        return " ".join(self._random.choice(self._lists[kind]).split())


class _RequestWriter:
    def __init__(self, tables: dict[str, Any]) -> None:
        self._tables = tables
        self._random = random.Random(0)
        self._words = WordLists(tables["words"], self._random)

    def record(self) -> Json:
        name, schema, text = self._form()
        form = {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}
        instruction = f"Extract {', '.join(schema['properties'])} from the text, as JSON."
        return _messages(instruction, text) | {"response_format": form}

    def call(self) -> Json:
        forms = [self._form() for _ in range(3)]
        functions = {name: {"name": name, "parameters": schema} for name, schema, _ in forms}
        tools = [{"type": "function", "function": each} for each in functions.values()]
        text = self._random.choice(forms)[2]
        return _messages("", text) | {"tools": tools, "tool_choice": "required"}

    def chat(self, kind: str) -> Json:
        table = self._tables[kind]
        text = self._random.choice(table["user"])
        return _messages(self._random.choice(table["system"]), self._words.expand(text, {}))

    def _form(self) -> tuple[str, Json, str]:
        name, text = self._random.choice(list(self._tables["forms"].items()))
        slots = re.findall(r"\{(\w+?)\d?\}", text)
        fields = {slot: {"type": "integer" if slot == "number" else "string"} for slot in slots}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        return name, schema | {"additionalProperties": False}, self._words.expand(text, {})


def _messages(system: str, user: str) -> Json:
    turns = [("system", system), ("user", user)]
    return {"messages": [{"role": role, "content": text} for role, text in turns if text]}
