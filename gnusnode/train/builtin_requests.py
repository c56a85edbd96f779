"""Requests for a node that has none of its own: a model-written word list, combined at random.

Only the node's answers matter, so the questions need variety and no truth.
"""

import json
import random
import re
import tomllib
from collections.abc import Iterator
from importlib import resources
from typing import Any

COUNT = 2000

Body = dict[str, Any]


def builtin_requests() -> Iterator[tuple[str, bytes]]:
    """The same ones every time, so that an interrupted run can go on."""
    source = (
        resources.files(__package__).joinpath("builtin_requests.toml").read_text(encoding="utf-8")
    )
    writer = _Writer(tomllib.loads(source))
    kinds = [writer.code, writer.math, writer.prose] * 2 + [writer.code, writer.record, writer.call]
    for number in range(COUNT):
        yield f"starter request {number}", json.dumps(kinds[number % len(kinds)]()).encode()


class _Writer:
    def __init__(self, tables: dict[str, Any]) -> None:
        self._tables = tables
        self._random = random.Random(0)

    def code(self) -> Body:
        return self._chat("code")

    def math(self) -> Body:
        return self._chat("math")

    def prose(self) -> Body:
        return self._chat("prose")

    def record(self) -> Body:
        name, schema, text = self._form()
        form = {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}
        instruction = f"Extract {', '.join(schema['properties'])} from the text, as JSON."
        return _messages(instruction, text) | {"response_format": form}

    def call(self) -> Body:
        forms = [self._form() for _ in range(3)]
        functions = {name: {"name": name, "parameters": schema} for name, schema, _ in forms}
        tools = [{"type": "function", "function": each} for each in functions.values()]
        text = self._random.choice(forms)[2]
        return _messages("", text) | {"tools": tools, "tool_choice": "required"}

    def _chat(self, kind: str) -> Body:
        table = self._tables[kind]
        text = self._random.choice(table["user"])
        return _messages(self._random.choice(table["system"]), self._expand(text, {}))

    def _form(self) -> tuple[str, Body, str]:
        name, text = self._random.choice(list(self._tables["forms"].items()))
        slots = re.findall(r"\{(\w+?)\d?\}", text)
        fields = {slot: {"type": "integer" if slot == "number" else "string"} for slot in slots}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        return name, schema | {"additionalProperties": False}, self._expand(text, {})

    def _expand(self, text: str, drawn: dict[str, str]) -> str:
        """`{city}` is the same city throughout, and `{city2}` may be another."""

        def draw(slot: re.Match[str]) -> str:
            if slot[0] not in drawn:
                drawn[slot[0]] = self._expand(self._word(slot[1]), drawn)
            return drawn[slot[0]]

        return re.sub(r"\{(\w+?)\d?\}", draw, text)

    def _word(self, kind: str) -> str:
        if kind == "number":
            return str(self._random.randint(2, 12) * self._random.choice([1, 1, 1, 2, 5, 10]))
        word: str = self._random.choice(self._tables["words"][kind].split(";"))
        return " ".join(word.split())


def _messages(system: str, user: str) -> Body:
    turns = [("system", system), ("user", user)]
    return {"messages": [{"role": role, "content": text} for role, text in turns if text]}
