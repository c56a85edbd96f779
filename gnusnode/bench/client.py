"""One request to an OpenAI server, timed."""

import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import httpx

from gnusnode.constants import Json
from gnusnode.examples.client import COMPLETIONS, ChatClient, RequestFailed, checked
from gnusnode.examples.example import assistant_message, calls_of
from gnusnode.model.messages import ToolCall


@dataclass(frozen=True)
class TimedReply:
    """An answer and its timings."""

    message: Json
    wall_ms: float
    decode_ms: float  # from the first token to the last
    tokens: int
    usage: Json = field(default_factory=dict)
    gnus: Json = field(default_factory=dict)

    @property
    def tool(self) -> str | None:
        """Of the first call."""
        return next((call.name for call in calls_of(self.message)), None)

    @property
    def text(self) -> str:
        """The calls' arguments, or else the content."""
        calls = calls_of(self.message)
        return "".join(call.arguments for call in calls) if calls else str(self.message["content"])


class Client(ChatClient):
    """A client that times chat completions. It tries none again, which would count as its time."""

    def __init__(self, address: str, key: str | None = None) -> None:
        super().__init__(address, key, retries=0)

    def is_ready(self) -> bool:
        try:
            return self._http.get("/health").is_success
        except httpx.TransportError:
            return False

    def reports_timings(self, body: Json) -> bool:
        return "timings" in self.complete(body)

    def ask(self, body: Json) -> TimedReply:
        """Unstreamed, by the server's `timings`: reading a stream would take the model's CPU."""
        start = time.perf_counter()
        whole = self.complete(body)
        wall_ms = 1000 * (time.perf_counter() - start)
        with self.as_server_errors():
            given = whole["choices"][0]["message"]
            message = assistant_message(given.get("content") or "", calls_of(given))
            usage, decode_ms = whole["usage"], whole["timings"]["predicted_ms"]
            tokens = usage["completion_tokens"]
        return TimedReply(message, wall_ms, decode_ms, tokens, usage, whole.get("gnus", {}))

    def ask_streamed(self, body: Json) -> TimedReply:
        """For a server that reports no timings."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self.as_server_errors():
            return timed_stream(self._chunks(body))

    def _chunks(self, body: Json) -> Iterator[Json]:
        with self._http.stream("POST", f"/v1{COMPLETIONS}", json=body) as response:
            for line in checked(response).iter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    yield json.loads(data)


def timed_stream(chunks: Iterable[Json]) -> TimedReply:
    """Read a streamed answer. The clock starts here, so `chunks` must be lazy."""
    start = time.perf_counter()
    deltas, arrivals = [], []
    usage: Json = {}
    for chunk in chunks:
        if "error" in chunk:
            raise RequestFailed(str(chunk["error"]))
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"][:1]:
            if choice["delta"].get("content") or choice["delta"].get("tool_calls"):
                deltas.append(choice["delta"])
                arrivals.append(time.perf_counter())
    end = time.perf_counter()
    first = arrivals[0] if arrivals else end
    tokens = usage.get("completion_tokens", len(deltas))
    return TimedReply(_joined(deltas), 1000 * (end - start), 1000 * (end - first), tokens, usage)


def _joined(deltas: list[Json]) -> Json:
    calls: dict[int, ToolCall] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls") or ()):
        index, function = part.get("index", 0), part["function"]
        call = calls.get(index) or ToolCall("", function.get("name", ""), "")
        calls[index] = replace(call, arguments=call.arguments + (function.get("arguments") or ""))
    content = "".join(delta.get("content") or "" for delta in deltas)
    return assistant_message(content, calls.values())
