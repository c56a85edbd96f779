"""Other people's forms of an example, rewritten as ours. docs/examples.md lists them."""

import json
from collections.abc import Sequence
from typing import Any

from gnusnode.base.constants import Json
from gnusnode.teaching.examples.example import ExampleError, text_of, without

# The keys of a request and its answer, where each is a text or a list of messages.
_PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_MASKS = ("weight", "loss_mask", "training", "train", "loss")  # 0 or false masks a turn
KEYS = frozenset(
    {"conversations", "system", "input", "context", "history", "chosen", "rejected"}
    | {key for pair in _PAIRS for key in pair}
    | set(_MASKS)
)


def is_chat(line: Any, *, names_columns: bool = False) -> bool:
    """Whether it is an example as it stands, and not a row of a table."""
    if not isinstance(line, dict):
        return True
    if isinstance(line.get("request"), dict) or line.keys() & {"messages", "conversations"}:
        return True
    pairs = (*_PAIRS, ("request", "response"), ("chosen", "rejected"))
    return not names_columns and any(line.keys() >= {*pair} for pair in pairs)


def in_our_form(line: Json) -> Json:
    line = {key: value for key, value in line.items() if value is not None}
    if "request" in line:
        line = _from_log(line)
    elif "messages" in line and "response" in line:
        line = {"answer": _answer_in(line["response"])} | line
    elif "messages" not in line:
        line = _with_messages(line)
    elif line.get("system") and isinstance(line["messages"], list):  # as Anthropic's API has it
        line["messages"] = _messages("system", text_of(line["system"])) + line["messages"]
    if line.get("label") is False or is_masked(line):  # The first is KTO's mark of a bad answer.
        return _all_masked(without(line, "answer"))
    return line


def tools_of(tools: Any) -> Any:
    """They may be JSON text, lack their wrapper, and be padded with null."""
    tools = _from_text(tools)
    if not isinstance(tools, list):
        return tools
    is_bare = all(isinstance(tool, dict) and "name" in tool for tool in tools)
    wrapped = [{"type": "function", "function": without(t, "type")} for t in tools if is_bare]
    return _unpadded(wrapped or tools)


def message_of(message: Json) -> Json:
    """Without its padding, and with `weight` for whatever masks it."""
    kept = {k: v for k, v in without(message, *_MASKS).items() if v is not None or k == "content"}
    if "tool_calls" in kept:
        kept["tool_calls"] = _from_text(kept["tool_calls"])
    weight = 0 if is_masked(message) else message.get("weight")
    return kept if weight is None else kept | {"weight": weight}


def is_masked(turn: Any) -> bool:
    return isinstance(turn, dict) and any(turn.get(key) in (0, "0", "false") for key in _MASKS)


def without_padding(call: Json, tools: Sequence[Json]) -> Json:
    """`datasets` gives each call the arguments of all calls, and null for those that it lacks."""
    function = call["function"]
    if not isinstance(function.get("arguments"), dict):
        return call
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    arguments = _unpadded_value(function["arguments"], schemas.get(function["name"]))
    return call | {"function": function | {"arguments": arguments}}


def _unpadded_value(value: Any, schema: Any) -> Any:
    """A null stays where the schema requires the key."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_unpadded_value(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    fields, required = schema.get("properties"), schema.get("required")
    return {
        key: _unpadded_value(inner, fields.get(key) if isinstance(fields, dict) else None)
        for key, inner in value.items()
        if inner is not None or (isinstance(required, list) and key in required)
    }


def _unpadded(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_unpadded(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    meant = ("const", "default")
    return {k: _unpadded(v) for k, v in schema.items() if v is not None or k in meant}


def _from_log(line: Json) -> Json:
    request = _from_text(line["request"])
    if isinstance(request, dict) and "messages" not in request:
        request = _from_text(request.get("body", request))
    elif isinstance(request, str):
        request = {"messages": _messages("user", request)}
    return {"answer": _answer_in(line.get("response"))} | line | {"request": request}


def _answer_in(response: Any) -> Any:
    """None for a failure, an answer that was cut short, or an API that is not known here."""
    response = _from_text(response)
    if isinstance(response, dict) and "body" in response:  # as a batch's results have it
        response = _from_text(response["body"])
    match response:
        case {"choices": [{"finish_reason": "length" | "content_filter"}, *_]} | {"error": dict()}:
            return None
        case {"choices": [{"message": message}, *_]} | {"message": dict() as message}:
            return message
        case {"choices": _} | {"error": str()} | {"object": "response"} | {"type": "message"}:
            return None
    return response


def _with_messages(line: Json) -> Json:
    messages = _messages("system", line.get("system"))
    pair = next((pair for pair in _PAIRS if line.keys() >= {*pair}), None)
    if isinstance(line.get("conversations"), list):
        messages += map(_sharegpt_turn, line["conversations"])
    elif pair:
        for earlier in line.get("history") or ():
            if not (isinstance(earlier, list) and len(earlier) == 2):
                raise ExampleError("`history` must be a list of pairs: a request and its answer.")
            messages += _messages("user", earlier[0]) + _messages("assistant", earlier[1])
        asked, detail = line[pair[0]], line.get("input") or line.get("context")
        messages += _messages("user", f"{asked}\n\n{detail}" if detail else asked)
        messages += _messages("assistant", line[pair[1]])
    else:
        messages += _messages("user", line.get("prompt"))
    messages += _messages("assistant", line.get("chosen"))  # and never `rejected`
    return line | {"messages": messages}


def _messages(role: str, value: Any) -> list[Any]:
    match value:
        case None | "":
            return []
        case [{"role": _}, *_]:
            return list(value)
        case {"from": _, "value": _}:
            return [_sharegpt_turn(value)]
    return [{"role": role, "content": text_of(value)}]


def _sharegpt_turn(turn: Any) -> Any:
    match turn:
        case {"from": "function_call", "value": value, **rest}:
            calls = _from_text(value)
            listed = calls if isinstance(calls, list) else [calls]
            written = [{"type": "function", "function": call} for call in listed]
            return rest | {"role": "assistant", "tool_calls": written}
        case {"from": str(speaker), "value": value, **rest}:
            return rest | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}
    return turn


def _all_masked(line: Json) -> Json:
    if not isinstance(line.get("messages"), list):
        return line
    return line | {"messages": [_masked(message) for message in line["messages"]]}


def _masked(message: Any) -> Any:
    is_answer = isinstance(message, dict) and message.get("role") == "assistant"
    return message | {"weight": 0} if is_answer else message


def _from_text(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value
