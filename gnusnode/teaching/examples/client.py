"""Asks any OpenAI-compatible server. The SDK loads slowly, so import this only where it is used."""

import ipaddress
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import httpx2
import openai

from gnusnode.base.constants import Json
from gnusnode.base.errors import GnusError
from gnusnode.inference.chat.prompt.thinking import thought_marks
from gnusnode.inference.model.messages import ToolCall
from gnusnode.teaching.examples.asking import ChatReply, in_thread
from gnusnode.teaching.examples.example import (
    TOKEN_CAPS,
    Example,
    ExampleError,
    assistant_message,
    calls_of,
    compact,
    texts_of_answer,
    without,
)

COMPLETIONS = "/chat/completions"
RETRIES = 5
MAX_OUTAGES = 8  # requests in a row, each with its retries

_LONGEST_PAUSE_S = 8
_TIMEOUT = httpx2.Timeout(1800, connect=10)
# The key, the account, the model or the address is wrong, so the next request would fail too.
_FATAL_STATUSES = (*range(300, 400), 401, 402, 403, 404, 405, 407)
_FAILED = ("error", "network_error", "insufficient_system_resource")  # finish reasons
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, ExampleError)
_DISPENSABLE = (*TOKEN_CAPS, "temperature", "top_p", "top_k", "min_p", "seed")
_TOO_LONG = re.compile(r"context|exceed|too (large|long|many)", re.IGNORECASE)


class ServerError(GnusError):
    """The server cannot be reached, or cannot be used."""


class RequestFailed(ServerError):
    """The server is up, and gave this request no answer."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status
        self.is_outage = status in (408, 409, 429) or status >= 500


class _Sdk(openai.OpenAI):
    """Without the headers that it takes from OPENAI_* variables, which are meant for OpenAI."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        kind = "application/json"
        return {"Accept": kind, "Content-Type": kind, "User-Agent": self.user_agent}


class ChatClient:
    """A client of one server, which it is never redirected from. It is thread-safe."""

    def __init__(self, address: str, key: str | None = None, retries: int = RETRIES) -> None:
        """`address` is a URL or the path of a Unix socket."""
        self.address = address
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ServerError(f"The key for {address} has a character that no key has.")
        self._headers = {"Authorization": f"Bearer {key}" if key else openai.omit}
        try:
            url, http = _connection(address)
        except (httpx2.InvalidURL, ValueError, ImportError) as error:
            raise ServerError(f"Cannot use {address}, or the proxy for it: {error}") from None
        self._bases = _bases(url.path)
        self._sdk = _Sdk(
            api_key="in the headers",
            base_url=url.copy_with(raw_path=b"/"),
            default_query=dict(url.params),
            http_client=http,
            timeout=_TIMEOUT,
            max_retries=retries,
        )

    def close(self) -> None:
        self._sdk.close()

    def get(self, path: str) -> Any:
        """`path` is from the server's root, as for `post`."""
        with self._server_errors():
            return self._request(path).json()

    def post(self, path: str, body: Json) -> None:
        with self._server_errors():
            self._request(path, body)

    def models(self) -> dict[str, object]:
        """Each one's name and owner. A busy server is waited for, and an absent one is not."""
        with self._server_errors():
            try:
                listed = self._api("/models", max_retries=0).json()
            except openai.APIStatusError:
                listed = self._api("/models").json()
            models = listed if isinstance(listed, list) else listed.get("data") or ()
            named = ({"id": model} if isinstance(model, str) else model for model in models)
            return {model["id"]: model.get("owned_by") for model in named}

    def ask(self, body: Json) -> ChatReply:
        """Unstreamed, with the server's `timings`: reading a stream would take the model's CPU."""
        retried = 0
        while True:
            with self._server_errors():
                response = self._api(COMPLETIONS, without(body, "stream", "stream_options"))
            try:
                with self._server_errors():
                    reply = _read_reply(response.json(), body)
                return replace(reply, ms=1000 * response.elapsed.total_seconds())
            except RequestFailed as error:  # It came with a 200, which the SDK does not retry.
                if not error.is_outage or retried == self._sdk.max_retries:
                    raise
            time.sleep(_pause_s(response, retried))
            retried += 1

    def ask_streamed(self, body: Json) -> ChatReply:
        """To time a server that reports no timings."""

        def chunks() -> Iterator[Json]:
            streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
            yield from self._api(COMPLETIONS, streamed)

        with self._server_errors():
            return timed_stream(chunks())

    def _api(self, route: str, body: Json | None = None, **options: Any) -> Any:
        """Under the first base that has the route, which is the only base from then on."""
        misses = []
        for base in self._bases:
            try:
                response = self._request(base + route, body, **options)
            except openai.NotFoundError as miss:
                misses.append(miss)
            else:
                self._bases = [base]
                return response
        raise misses[0]

    def _request(self, path: str, body: Json | None = None, **more: Any) -> Any:
        options: Any = {"headers": self._headers, **more}
        if body is None:
            return self._sdk.get(path, cast_to=httpx2.Response, options=options)
        if body.get("stream"):
            chunks = openai.Stream[object]
            return self._sdk.post(
                path, cast_to=object, body=body, options=options, stream=True, stream_cls=chunks
            )
        return self._sdk.post(path, cast_to=httpx2.Response, body=body, options=options)

    @contextmanager
    def _server_errors(self) -> Iterator[None]:
        """Around a request, and the reading of its response."""
        try:
            yield
        except openai.APIStatusError as error:
            raise RequestFailed(f"{error.status_code} {_cause(error)}", error.status_code) from None
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            cause = str(error.__cause__ or "") or str(error)
            lacks_scheme = ":" in self.address and "//" not in self.address
            hint = " A URL starts with http://." if lacks_scheme else ""
            raise ServerError(f"No answer from {self.address}: {cause}.{hint}") from None
        except openai.APIError as error:  # within a stream
            raise RequestFailed(error.message) from None
        except _MALFORMED as error:
            message = f"{self.address} does not answer as OpenAI does: {error!r}."
            raise RequestFailed(message) from None


class ServerAsker:
    """An `Ask` that sends each request as it stands, but for what the server will not take."""

    def __init__(
        self, client: ChatClient, model: str | None = None, gnus: Json | None = None
    ) -> None:
        """`model` answers, else the request's if the server lists that, else its first.

        Only a gnusnode is sent `gnus`.
        """
        self._client, self._gnus = client, gnus or {}
        try:
            owners = client.models()
        except RequestFailed as error:
            if model is None:
                raise ServerError(f"{client.address} lists no models: {error}") from None
            owners = {}
        self._choices = [] if model else list(owners)
        self._refused: frozenset[str] = frozenset()
        self._outages_in_a_row = 0
        self.model = model or next(iter(owners), "")
        self.is_node = "gnusnode" in owners.values()

    @property
    def has_given_up(self) -> bool:
        return self._outages_in_a_row >= MAX_OUTAGES

    @property
    def notes(self) -> list[str]:
        return [f"The server refuses `{key}`, so it was not sent." for key in sorted(self._refused)]

    async def __call__(self, example: Example) -> ChatReply:
        if self.has_given_up:
            return ChatReply(outage=f"Not asked, after {MAX_OUTAGES} failures in a row.")
        try:
            reply = await in_thread(self.send, example.request)
        except RequestFailed as error:
            if error.status in _FATAL_STATUSES:
                raise ServerError(f"{self._client.address} answered {error}") from None
            cause = str(error)
            reply = ChatReply(outage=cause) if error.is_outage else ChatReply(refusal=cause)
        except ServerError as error:
            reply = ChatReply(outage=str(error))
        if not self.has_given_up:
            self._outages_in_a_row = self._outages_in_a_row + 1 if reply.outage else 0
        return reply

    def send(self, request: Json, *, streamed: bool = False) -> ChatReply:
        """A sampling field that the server refuses is left out, for good if that helps."""
        ask = self._client.ask_streamed if streamed else self._client.ask
        refused = self._refused
        while True:
            body = self._body(request, refused)
            try:
                reply = ask(body)
            except RequestFailed as error:
                blamed = _blamed_field(error, body)
                if blamed is None or self.is_node:
                    raise
                refused |= {blamed}
            else:
                self._refused |= refused
                return reply

    def _body(self, request: Json, refused: frozenset[str]) -> Json:
        if self.model and request.get("model") not in self._choices:
            request = request | {"model": self.model}
        if self.is_node:
            return request | {"gnus": (request.get("gnus") or {}) | self._gnus}
        for cap, other in (TOKEN_CAPS, TOKEN_CAPS[::-1]):
            if cap in refused and cap in request:
                request = {other: request[cap]} | request
        # Other servers may refuse keys that only we, or only fine-tuning files, have.
        messages = [without(message, "weight") for message in request["messages"]]
        return without(request, "gnus", *refused) | {"messages": messages}


def _connection(address: str) -> tuple[httpx2.URL, httpx2.Client]:
    """A client that is given a transport ignores the environment's proxies."""
    if not address.lower().startswith(("http://", "https://")):
        socket = httpx2.HTTPTransport(uds=address.removeprefix("unix:"))
        return httpx2.URL("http://localhost"), httpx2.Client(transport=socket)
    url = httpx2.URL(address)
    is_local = url.host == "localhost" or url.host.endswith(".localhost")
    with suppress(ValueError):
        ip = ipaddress.ip_address(url.host)
        is_local = ip.is_loopback or ip.is_unspecified
    return url, httpx2.Client(transport=httpx2.HTTPTransport() if is_local else None)


def _bases(path: str) -> list[str]:
    """Where the API may be, the likeliest first. Users may leave out `/v1`, and servers lack it."""
    path = path.rstrip("/")
    if path.endswith(COMPLETIONS):
        return [path.removesuffix(COMPLETIONS)]
    return [path, f"{path}/v1"] if re.search(r"/v\d", path) else [f"{path}/v1", path]


def _pause_s(response: httpx2.Response, retried: int) -> float:
    asked = response.headers.get("Retry-After", "")
    seconds = float(asked) if re.fullmatch(r"\d+\.?\d*", asked) else 0.5 * 2.0**retried
    return min(seconds, _LONGEST_PAUSE_S)


def _cause(error: openai.APIStatusError) -> str:
    if error.response.has_redirect_location:
        return f"It has moved to {error.response.headers['Location']}. Give that address."
    match error.body:
        case {"message": str(message), "param": str(param)} if param not in message:
            return f"{message} ({param})"
        case {"message": str(message)}:
            return message
    return error.response.text[:200]


def _blamed_field(error: RequestFailed, body: Json) -> str | None:
    if error.status not in (400, 422) or _TOO_LONG.search(str(error)):
        return None
    words = re.findall(r"\w+", str(error).lower())
    return next((word for word in words if word in _DISPENSABLE and word in body), None)


def _read_reply(response: Json, request: Json) -> ChatReply:
    if response.get("error"):  # some gateways send it with a 200
        raise RequestFailed(compact(response["error"])[:200])
    choice = response["choices"][0]
    message, finish = choice["message"], str(choice.get("finish_reason") or "stop")
    if finish in _FAILED:
        raise RequestFailed(f"The answer ended with `{finish}`.")
    if message.get("refusal"):
        raise RequestFailed(str(message["refusal"]), 422)
    text = _after_thought(_text(message), request)
    usage, gnus = response.get("usage") or {}, response.get("gnus") or {}
    used = gnus.get("specialist")
    return ChatReply(
        assistant_message(text, calls_of(message)),
        finish,
        gnus.get("confidence"),
        specialist=f"{used['name']} v{used['version']}" if used else None,
        decode_ms=(response.get("timings") or {}).get("predicted_ms"),
        tokens=usage.get("completion_tokens", 0),
        usage=usage,
        gnus=gnus,
    )


def _text(message: Json) -> str:
    return "".join(texts_of_answer(message.get("content") or None))


def _after_thought(text: str, request: Json) -> str:
    """The prompt may have opened the thought. A mark that the request has may be a quotation."""
    marks = thought_marks(text)
    if marks is None:
        return text
    thought, closed, rest = text.lstrip().partition(marks.closing)
    if thought.startswith(marks.opening):
        return _after_thought(rest.lstrip(), request)
    is_quoted = marks.opening in thought or marks.closing in compact(request)
    return rest.lstrip() if closed and not is_quoted else text


def timed_stream(chunks: Iterable[Json]) -> ChatReply:
    """Read a streamed answer. The clock starts here, so `chunks` must be lazy."""
    start = time.perf_counter()
    deltas, arrivals = [], []
    usage: Json = {}
    for chunk in chunks:
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"][:1]:
            if choice["delta"].get("content") or choice["delta"].get("tool_calls"):
                deltas.append(choice["delta"])
                arrivals.append(time.perf_counter())
    end = time.perf_counter()
    first = arrivals[0] if arrivals else end
    return ChatReply(
        _joined(deltas),
        ms=1000 * (end - start),
        decode_ms=1000 * (end - first),
        tokens=usage.get("completion_tokens", len(deltas)),
        usage=usage,
    )


def _joined(deltas: list[Json]) -> Json:
    calls: dict[int, ToolCall] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls") or ()):
        index, function = part.get("index", 0), part["function"]
        call = calls.get(index) or ToolCall("", function.get("name", ""), "")
        calls[index] = replace(call, arguments=call.arguments + (function.get("arguments") or ""))
    content = "".join(_text(delta) for delta in deltas)
    return assistant_message(_after_thought(content, {}), calls.values())
