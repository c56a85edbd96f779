"""The configurations that a benchmark compares: our own, and another server."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

from gnusnode.base.constants import Json
from gnusnode.cli.bench.temp_nodes import TempNodes
from gnusnode.cli.bench.workload import BenchError
from gnusnode.inference.model.messages import Tool, ToolCall
from gnusnode.inference.model.progress import Progress
from gnusnode.teaching.examples.asking import ChatReply
from gnusnode.teaching.examples.client import ChatClient, RequestFailed, ServerAsker
from gnusnode.teaching.examples.example import Example, assistant_message, without

Ask = Callable[[Json], ChatReply]

_HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "temperature": 0}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_MUST_CALL = _HELLO | {
    "tools": [{"type": "function", "function": {"name": "wave", "parameters": _NO_PARAMETERS}}],
    "tool_choice": "required",
    "max_tokens": 32,
}


@dataclass(frozen=True)
class ArmServer:
    """A server in the state from which every run of its arm starts."""

    ask: Ask
    pid: int | None = None
    start_s: float | None = None


@dataclass(frozen=True)
class Arm:
    """One configuration under test, and how to start its server."""

    name: str
    open: Callable[[], AbstractContextManager[ArmServer]]
    clients: int = 1
    rival: bool = False
    families: frozenset[str] | None = None  # the only ones that it is asked


@dataclass(frozen=True)
class _Setup:
    warm: bool = False
    tuned: bool = True  # whether it has the policy that the warm node learned
    gnus: Json = field(default_factory=dict)
    settings: tuple[str, ...] = ()


_OFF = {"speculation": "off"}
_STOCK = "model.kernels=stock"
_LOOKUPS = ["schema_rule", "context_lookup", "vtg_lookup"]
_SETUPS = {
    "uncached": _Setup(gnus=_OFF, settings=(_STOCK, "engine.cached_prefixes=0")),
    "stock": _Setup(gnus=_OFF, settings=(_STOCK,)),
    "plain": _Setup(gnus=_OFF),
    "rules": _Setup(gnus={"drafters": _LOOKUPS[:1]}),
    "context": _Setup(gnus={"drafters": _LOOKUPS[:2]}),
    "cold": _Setup(),
    "graph": _Setup(warm=True, tuned=False, gnus={"drafters": _LOOKUPS}),
    "heads": _Setup(warm=True, tuned=False),
    "warm": _Setup(warm=True),
    "shadow": _Setup(warm=True, gnus={"speculation": "shadow"}),
    "newcomer": _Setup(warm=True),
    "clients": _Setup(warm=True),
}
# Each of these arms adds one thing to the arm before it.
SPLIT = {
    "uncached": "",
    "stock": "Prompt cache",
    "plain": "Kernels",
    "rules": "Rules",
    "context": "Context",
    "graph": "Graph",
    "heads": "Heads",
    "warm": "Policy",
}


def arm_names(text: str) -> list[str]:
    """From a list with commas, in which `split` stands for all of `SPLIT`."""
    asked = set(text.replace(",", " ").split())
    if "split" in asked:
        asked = asked - {"split"} | set(SPLIT)
    if not asked or not asked <= set(_SETUPS):
        raise BenchError(f"--arms takes some of {', '.join(_SETUPS)} or split, not {text!r}.")
    return [name for name in _SETUPS if name in asked]


def needs_warming(names: Sequence[str]) -> bool:
    return any(_SETUPS[name].warm for name in names)


def own_arm(nodes: TempNodes, name: str, clients: int = 4) -> Arm:
    return Arm(name, partial(_open_server, nodes, name), clients if name == "clients" else 1)


@contextmanager
def _open_server(nodes: TempNodes, name: str) -> Iterator[ArmServer]:
    setup = _SETUPS[name]

    def ask(body: Json) -> ChatReply:
        gnus = (body.get("gnus") or {}) | {"speculation": "on", "learn": False} | setup.gnus
        return node.client.ask(body | {"gnus": gnus})

    fresh = partial(nodes.node, warm=setup.warm, tuned=setup.tuned, settings=setup.settings)
    with nodes.newcomer() if name == "newcomer" else fresh() as node:
        yield ArmServer(ask, node.pid, node.start_s)


def external_arm(
    client: ChatClient, model: str | None, warm: Sequence[Example], progress: Progress
) -> Arm:
    """A server that somebody else started. It is warmed once, and keeps what each run teaches."""
    ask = adapted(client, model)
    warm_once = cache(lambda: warm_up(ask, warm, progress))

    @contextmanager
    def open_server() -> Iterator[ArmServer]:
        warm_once()
        yield ArmServer(ask)

    return Arm("rival", open_server, rival=True)


def adapted(client: ChatClient, model: str | None = None) -> Ask:
    """Find out what the server can do. Unless told, use the first model that it lists."""
    server = ServerAsker(client, model)
    streamed = server.send(_HELLO).decode_ms is None
    for note in server.notes:
        print(note, file=sys.stderr)

    def ask(body: Json) -> ChatReply:
        return server.send(without(body, "model", "gnus"), streamed=streamed)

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

    def ask_by_schema(body: Json) -> ChatReply:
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
