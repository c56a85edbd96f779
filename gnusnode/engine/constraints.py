"""A job's schema and tools, as one grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence

from gnusnode.engine.dialect import Dialect
from gnusnode.engine.job import Job
from gnusnode.engine.schemas import enforceable
from gnusnode.errors import BadRequest
from gnusnode.model.messages import Schema, Tool

MAX_CALLS = 8


def callable_tools(job: Job) -> tuple[Tool, ...]:
    if job.tool_choice == "none":
        return ()
    if job.tool_choice != "named":
        return job.tools
    named = tuple(tool for tool in job.tools if tool.name == job.named_tool)
    if not named:
        raise BadRequest(
            f"tool_choice names {job.named_tool!r}, which is not in tools.", param="tool_choice"
        )
    return named


def grammar_for(job: Job, dialect: Dialect, whitespace: str) -> str | None:
    """None if the answer is free text."""
    tools = callable_tools(job)
    if not tools and job.schema is None:
        return None
    starts, rules = [], []
    if tools:
        several = job.parallel_tool_calls and job.tool_choice != "named"
        starts.append(_literal(dialect.opening, dialect) + " calls")
        rules += _call_rules(tools, dialect, whitespace, several)
    if not tools or job.tool_choice == "auto":
        if job.schema is not None:
            starts.append("%json " + enforceable(job.schema, whitespace, "response_format"))
        else:
            starts = ["prose"]
            rules += _prose_rules(dialect)
    return "\n".join(["start: " + " | ".join(starts), *rules])


def _call_rules(
    tools: Sequence[Tool], dialect: Dialect, whitespace: str, several: bool
) -> list[str]:
    more = ""
    if several and dialect.between is not None:
        more = f"({_literal(dialect.between, dialect)} call){{0,{MAX_CALLS - 1}}}"
    calls = (
        _literal(tool.name + dialect.middle, dialect)
        + " %json "
        + enforceable(_arguments(tool), whitespace, f"tools.{tool.name}.parameters")
        for tool in tools
    )
    return [
        f"calls: call {more} {_literal(dialect.closing, dialect)}",
        "call: " + " | ".join(calls),
    ]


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


def _prose_rules(dialect: Dialect) -> list[str]:
    """Free text, which becomes calls if ever it spells their opening."""
    first, *rest = _split(dialect.opening, dialect)
    if first not in dict(dialect.markers):
        return [
            f"prose: TEXT | lead {_literal(''.join(rest), dialect)} calls",
            f"lead[lazy]: TEXT {json.dumps(first)}",
            "TEXT: /(?s:.*)/",
        ]
    # Ordinary tokens can spell a marker too, which the reader could not tell from the real one.
    return [
        f"prose: TEXT | TEXT? {_literal(dialect.opening, dialect)} calls",
        f"TEXT: ANY & ~(ANY {json.dumps(first)} ANY)",
        "ANY: /(?s:.*)/",
    ]


def _literal(text: str, dialect: Dialect) -> str:
    markers = dict(dialect.markers)
    return " ".join(
        f"<[{markers[part]}]>" if part in markers else json.dumps(part, ensure_ascii=False)
        for part in _split(text, dialect)
    )


def _split(text: str, dialect: Dialect) -> list[str]:
    markers = "|".join(re.escape(marker) for marker, _ in dialect.markers) or "(?!)"
    return [part for part in re.split(f"({markers})", text) if part]
