"""One request in the form of each API, and its answer read back from each."""

import json
from dataclasses import dataclass, field

from tests.support.http_clients import CHAT, json_schema

RESPONSES, OLLAMA_CHAT = "/v1/responses", "/api/chat"
APIS = CHAT, RESPONSES, OLLAMA_CHAT


@dataclass
class Ask:
    """`messages` and `tools` are as in a chat completion, with arguments as objects."""

    messages: list
    tools: list = field(default_factory=list)
    schema: dict | None = None
    max_tokens: int = 24
    samplers: dict = field(default_factory=dict)
    gnus: dict = field(default_factory=dict)
    stream: bool = False
    model: str = "gpt-4o-mini"

    def body(self, api):
        shared = {"model": self.model, "stream": self.stream, "gnus": self.gnus}
        return shared | {CHAT: self._chat, RESPONSES: self._responses}.get(api, self._ollama)()

    def _chat(self):
        form = self.schema and json_schema(self.schema)
        asked = {"messages": self.messages, "tools": self.tools, "response_format": form}
        return asked | {"max_tokens": self.max_tokens} | self.samplers

    def _responses(self):
        form = self.schema and {"type": "json_schema", "name": "answer", "schema": self.schema}
        return self.samplers | {
            "input": [item for message in self.messages for item in _items(message)],
            "tools": [{"type": "function"} | tool["function"] for tool in self.tools],
            "text": {"format": form},
            "max_output_tokens": self.max_tokens,
        }

    def _ollama(self):
        options = self.samplers | {"num_predict": self.max_tokens}
        asked = {"messages": self.messages, "tools": self.tools, "format": self.schema}
        return asked | {"options": options}


def _items(message):
    if message["role"] == "tool":
        result = {"call_id": message["tool_call_id"], "output": message["content"]}
        return [{"type": "function_call_output"} | result]
    calls = message.get("tool_calls", ())
    items = [{"type": "function_call", "call_id": c["id"]} | c["function"] for c in calls]
    return items or [message]


def tool_turns(name, arguments, result):
    call = {"id": "call_1", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
    ]


@dataclass(frozen=True)
class Reply:
    """What is the same in every API's answer."""

    text: str
    thought: str
    calls: tuple  # of (name, arguments as sorted JSON)
    tokens: tuple  # (in the prompt, in the answer)
    gnus: dict = field(compare=False)


def reply_of(api, response):
    """Of a whole response or a stream. A stream's text is that of its deltas."""
    assert response.status_code == 200, response.text
    lines = [line.removeprefix("data: ") for line in response.text.split("\n")]
    parts = [json.loads(line) for line in lines if line.startswith("{")]
    return {CHAT: _from_chat, RESPONSES: _from_responses}.get(api, _from_ollama)(parts)


def _from_chat(parts):
    turns = [c.get("message") or c["delta"] for part in parts for c in part["choices"]]
    calls = []
    for function in (call["function"] for turn in turns for call in turn.get("tool_calls", ())):
        if "name" in function:
            calls.append([function["name"], ""])
        calls[-1][1] += function["arguments"]
    counts = parts[-1]["timings"]
    tokens = counts["cache_n"] + counts["prompt_n"], counts["predicted_n"]
    text, thought = _joined(turns, "content"), _joined(turns, "reasoning_content")
    return Reply(text, thought, _calls(calls), tokens, parts[-1]["gnus"])


def _from_responses(parts):
    last = parts[-1].get("response", parts[-1])

    def text(kind):
        if len(parts) > 1:
            return _joined([p for p in parts if p["type"] == f"response.{kind}.delta"], "delta")
        content = (part for item in last["output"] for part in item.get("content", ()))
        return _joined([part for part in content if part["type"] == kind], "text")

    calls = [(item["name"], item["arguments"]) for item in last["output"] if "name" in item]
    tokens = last["usage"]["input_tokens"], last["usage"]["output_tokens"]
    return Reply(text("output_text"), text("reasoning_text"), _calls(calls), tokens, last["gnus"])


def _from_ollama(parts):
    turns, last = [part["message"] for part in parts], parts[-1]
    functions = (call["function"] for turn in turns for call in turn.get("tool_calls", ()))
    calls = _calls((each["name"], json.dumps(each["arguments"])) for each in functions)
    tokens = last["prompt_eval_count"], last["eval_count"]
    return Reply(_joined(turns, "content"), _joined(turns, "thinking"), calls, tokens, last["gnus"])


def _joined(parts, key):
    return "".join(part.get(key) or "" for part in parts)


def _calls(calls):
    return tuple((name, json.dumps(json.loads(text), sort_keys=True)) for name, text in calls)
