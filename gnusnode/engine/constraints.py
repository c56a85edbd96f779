"""What an answer may be, and that as one grammar in llguidance's dialect of Lark."""

import json
import re
from dataclasses import dataclass

from gnusnode.engine.dialect import Dialect
from gnusnode.engine.schemas import enforceable
from gnusnode.errors import BadRequest
from gnusnode.model.messages import Schema, Tool

MAX_CALLS = 8
_TEXT = "TEXT: /(?s:.*)/"


@dataclass(frozen=True)
class Constraints:
    dialect: Dialect
    tools: tuple[Tool, ...] = ()  # those that may be called
    must_call: bool = False
    several_calls: bool = False
    schema: Schema | None = None  # of the content

    @property
    def lead(self) -> str:
        """What content starts with in the model's text, to tell it from a call."""
        return self.dialect.reply if self.tools else ""

    @property
    def mixed(self) -> bool:
        """Whether calls may follow content. If not, an answer is one or the other."""
        return bool(self.tools) and not (self.must_call or self.lead or self.schema is not None)

    def grammar(self, whitespace: str) -> str | None:
        """None if the answer is free text."""
        if not self.tools and self.schema is None:
            return None
        starts, rules = [], []
        if self.tools:
            starts.append(f"{self._literal(self.dialect.opening)} calls")
            rules += self._call_rules(whitespace)
        if self.mixed:
            starts = ["mixed"]
            rules += self._mixed_rules()
        elif not self.must_call and self.schema is None:
            starts.append(f"{self._literal(self.lead)} TEXT")
            rules.append(_TEXT)
        elif not self.must_call and self.schema is not None:
            schema = enforceable(self.schema, whitespace, "response_format")
            starts.append(f"{self._literal(self.lead)} %json {schema}")
        return "\n".join(["start: " + " | ".join(starts), *rules])

    def _call_rules(self, whitespace: str) -> list[str]:
        dialect, more = self.dialect, ""
        if self.several_calls and dialect.between is not None:
            more = f"({self._literal(dialect.between)} call){{0,{MAX_CALLS - 1}}}"
        calls = (
            f"{self._literal(tool.name + dialect.middle)} %json "
            + enforceable(_arguments(tool), whitespace, f"tools.{tool.name}.parameters")
            for tool in self.tools
        )
        return [
            f"calls: call {more} {self._literal(dialect.closing)}",
            "call: " + " | ".join(calls),
        ]

    def _mixed_rules(self) -> list[str]:
        """Free text, which becomes calls if ever it spells their opening."""
        first, *rest = self._split(self.dialect.opening)
        trigger = json.dumps(first, ensure_ascii=False)
        if first not in dict(self.dialect.markers):
            return [
                f"mixed: TEXT | prose {self._literal(''.join(rest))} calls",
                f"prose[lazy]: TEXT {trigger}",
                _TEXT,
            ]
        # Ordinary tokens can spell a marker too, which the reader could not tell from the real one.
        return [
            f"mixed: PROSE | PROSE? {self._literal(self.dialect.opening)} calls",
            f"PROSE: TEXT & ~(TEXT {trigger} TEXT)",
            _TEXT,
        ]

    def _literal(self, text: str) -> str:
        markers = dict(self.dialect.markers)
        return " ".join(
            f"<[{markers[part]}]>" if part in markers else json.dumps(part, ensure_ascii=False)
            for part in self._split(text)
        )

    def _split(self, text: str) -> list[str]:
        markers = "|".join(re.escape(marker) for marker, _ in self.dialect.markers) or "(?!)"
        return [part for part in re.split(f"({markers})", text) if part]


def _arguments(tool: Tool) -> Schema:
    """Arguments are always an object, and an empty one for a tool that describes none."""
    if tool.parameters.get("type", "object") != "object":
        raise BadRequest(
            f"The parameters of {tool.name} must have the type `object`.",
            param=f"tools.{tool.name}.parameters",
        )
    described = {key for key, value in tool.parameters.items() if value}
    if described <= {"type", "title", "description", "$schema"}:
        return {"type": "object", "additionalProperties": False}
    return tool.parameters | {"type": "object"}
