"""Asks another server the same questions, in a form that it can answer."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

from gnusnode.bench.arms import Arm, ArmServer, Ask
from gnusnode.bench.client import Client, TimedReply
from gnusnode.constants import Json
from gnusnode.examples.client import RequestFailed
from gnusnode.examples.example import Example, assistant_message
from gnusnode.model.messages import Tool, ToolCall
from gnusnode.model.progress import Progress

_HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "temperature": 0}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_MUST_CALL = _HELLO | {
    "tools": [{"type": "function", "function": {"name": "wave", "parameters": _NO_PARAMETERS}}],
    "tool_choice": "required",
    "max_tokens": 32,
}


def external_arm(
    client: Client, model: str | None, warm: Sequence[Example], progress: Progress
) -> Arm:
    """A server that somebody else started. It is warmed once, and keeps what each run teaches."""
    ask = adapted(client, model)
    warm_once = cache(lambda: warm_up(ask, warm, progress))

    @contextmanager
    def open_server() -> Iterator[ArmServer]:
        warm_once()
        yield ArmServer(ask)

    return Arm("rival", open_server, rival=True)


def adapted(client: Client, model: str | None = None) -> Ask:
    """Find out what the server can do. Unless told, use the first model that it lists."""
    listed = [] if model else client.get("/v1/models").get("data") or []
    named = {"model": model or listed[0]["id"]} if model or listed else {}
    send = client.ask if client.reports_timings(_HELLO | named) else client.ask_streamed

    def ask(body: Json) -> TimedReply:
        return send({key: value for key, value in body.items() if key != "gnus"} | named)

    with suppress(RequestFailed):
        if ask(_MUST_CALL).tool:
            return ask
    return tools_as_schema(ask)


def warm_up(ask: Ask, cases: Sequence[Example], progress: Progress) -> None:
    for done, case in enumerate(cases, 1):
        with suppress(RequestFailed):  # refusals are reported from the measured runs
            ask(case.request | {"temperature": 0})
        progress("Warming the other server", done, len(cases))


def tools_as_schema(ask: Ask) -> Ask:
    """For a server that ignores `tool_choice`: a short list of tools, and a schema of calls."""

    def ask_by_schema(body: Json) -> TimedReply:
        tools = _tools_to_choose_from(body)
        if not tools:
            return ask(body)
        reply = ask(_as_schema(body, tools))
        with suppress(ValueError, LookupError, TypeError):  # cut short, so no call was made
            call = json.loads(reply.text)
            made = ToolCall("", call["name"], json.dumps(call["arguments"]))
            return replace(reply, message=assistant_message("", [made]))
        return reply

    return ask_by_schema


def _tools_to_choose_from(body: Json) -> list[Tool]:
    """Empty unless the request demands a call, and starts with plain text."""
    if not isinstance(body["messages"][0].get("content"), str):
        return []
    tools = [
        Tool(tool["name"], tool.get("description") or "", tool.get("parameters") or _NO_PARAMETERS)
        for tool in (entry["function"] for entry in body.get("tools") or ())
    ]
    match body.get("tool_choice"):
        case "required":
            return tools
        case {"function": {"name": name}}:
            return [tool for tool in tools if tool.name == name]
    return []


def _as_schema(body: Json, tools: list[Tool]) -> Json:
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": tool.name}, "arguments": tool.parameters},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for tool in tools
    ]
    schema = {"name": "call", "schema": {"anyOf": calls}}
    return {key: value for key, value in body.items() if "tool" not in key} | {
        "messages": _with_tool_list(tools, body["messages"]),
        "response_format": {"type": "json_schema", "json_schema": schema},
    }


def _with_tool_list(tools: list[Tool], messages: list[Json]) -> list[Json]:
    lines = [
        f"- {tool.name}({', '.join(tool.parameters.get('properties', {}))}): {tool.description}"
        for tool in tools
    ]
    guide = "\n".join(["Tools:", *lines, "Reply with the tool's name and arguments, in JSON."])
    first, *rest = messages
    if first.get("role") in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{guide}"}, *rest]
    return [{"role": "system", "content": guide}, *messages]
