"""One request to an OpenAI server, timed."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx

from gnusnode.bench.workload import BenchError
from gnusnode.constants import Json

_TIMEOUT = httpx.Timeout(1800, connect=10)


class RequestFailed(BenchError):
    """The server is up, and gave this request no answer."""


@dataclass(frozen=True)
class TimedReply:
    """An answer and its timings."""

    tool: str | None  # of the first call
    text: str  # the calls' arguments, or else the content
    wall_ms: float
    decode_ms: float  # from the first token to the last
    tokens: int
    usage: Json = field(default_factory=dict)
    gnus: Json = field(default_factory=dict)


class Client:
    """An HTTP client that times chat completions. It is thread-safe."""

    def __init__(self, address: str, key: str | None = None) -> None:
        """`address` is a URL, with or without its `/v1`, or the path of a Unix socket."""
        self.address = address
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        if address.startswith(("http://", "https://")):
            base, socket = address.rstrip("/").removesuffix("/v1"), None
        else:
            base, socket = "http://localhost", address.removeprefix("unix:")
        transport = httpx.HTTPTransport(uds=socket)
        with self._as_bench_errors():
            self._http = httpx.Client(
                base_url=base, headers=headers, transport=transport, timeout=_TIMEOUT
            )

    def close(self) -> None:
        self._http.close()

    def is_ready(self) -> bool:
        try:
            return self._http.get("/health").is_success
        except httpx.TransportError:
            return False

    def get(self, path: str) -> Json:
        with self._as_bench_errors():
            reply: Json = _checked(self._http.get(path)).json()
        return reply

    def reports_timings(self, body: Json) -> bool:
        with self._as_bench_errors():
            return "timings" in _checked(self._http.post("/v1/chat/completions", json=body)).json()

    def ask(self, body: Json) -> TimedReply:
        """Unstreamed, by the server's `timings`: reading a stream would take the model's CPU."""
        body = {key: value for key, value in body.items() if not key.startswith("stream")}
        with self._as_bench_errors():
            start = time.perf_counter()
            response = self._http.post("/v1/chat/completions", json=body)
            wall_ms = 1000 * (time.perf_counter() - start)
            whole = _checked(response).json()
            tool, text = _tool_and_text([whole["choices"][0]["message"]])
            usage, decode_ms = whole["usage"], whole["timings"]["predicted_ms"]
            tokens = usage["completion_tokens"]
        return TimedReply(tool, text, wall_ms, decode_ms, tokens, usage, whole.get("gnus", {}))

    def ask_streamed(self, body: Json) -> TimedReply:
        """For a server that reports no timings."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self._as_bench_errors():
            return timed_stream(self._chunks(body))

    def _chunks(self, body: Json) -> Iterator[Json]:
        with self._http.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in _checked(response).iter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    yield json.loads(data)

    @contextmanager
    def _as_bench_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise BenchError(f"No answer from {self.address}: {error or repr(error)}.") from None
        except (ValueError, LookupError, TypeError) as error:
            raise BenchError(f"{self.address} does not answer as OpenAI does: {error!r}.") from None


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
    tool, text = _tool_and_text(deltas)
    return TimedReply(tool, text, 1000 * (end - start), 1000 * (end - first), tokens, usage)


def _tool_and_text(messages: list[Json]) -> tuple[str | None, str]:
    calls = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
    if calls:
        return calls[0].get("name"), "".join(call.get("arguments") or "" for call in calls)
    return None, "".join(message.get("content") or "" for message in messages)


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    try:
        cause = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        cause = response.text[:200]
    raise RequestFailed(f"{response.status_code} {cause}")
