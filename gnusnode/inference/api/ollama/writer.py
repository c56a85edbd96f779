"""An answer as Ollama gives it: one JSON object, or a stream of them, one to a line."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from gnusnode.base.constants import Json
from gnusnode.inference.api.http.errors import ErrorResponse
from gnusnode.inference.api.job_response import json_bytes, json_line
from gnusnode.inference.api.ollama.request import (
    GenerateRequest,
    OllamaChatRequest,
    OllamaRequest,
    pack_context,
    turns_of,
)
from gnusnode.inference.api.openai import usage
from gnusnode.inference.api.openai.writer import logprob_entries
from gnusnode.inference.chat.job import Answer, Delta
from gnusnode.inference.engine.request import Token
from gnusnode.inference.model.messages import ToolCall

_NS_PER_MS = 1_000_000


class OllamaWriter:
    """The `Writer` of `/api/chat` and `/api/generate`."""

    stream_type = "application/x-ndjson"

    def __init__(self, body: OllamaRequest, model: str) -> None:
        self._body = body
        self._model = body.model or model
        self._started_ns = time.monotonic_ns()

    def loaded(self) -> Json:
        """The reply to a request with no prompt, by which a client has Ollama load a model."""
        return self._reply() | {"done": True, "done_reason": "load"}

    def whole(self, answers: Sequence[Answer]) -> list[bytes]:
        (answer,) = answers
        reply = self._reply(answer.content, answer.reasoning, answer.calls, answer.tokens)
        return [json_bytes(reply | self._ending(answer))]

    def opening(self) -> bytes:
        return b""

    def delta(self, index: int, delta: Delta) -> bytes:
        reply = self._reply(delta.content, delta.reasoning, (), delta.tokens)
        return json_line(reply) if delta.content or delta.reasoning or "logprobs" in reply else b""

    def closing(self, answers: Sequence[Answer]) -> bytes:
        """Arguments are objects here, so calls are sent only when they are complete."""
        (answer,) = answers
        calls = json_line(self._reply(calls=answer.calls)) if answer.calls else b""
        return calls + json_line(self._reply() | self._ending(answer))

    def failure(self, error: ErrorResponse) -> bytes:
        return json_line(error.brief_body)

    def _reply(
        self,
        text: str = "",
        thought: str = "",
        calls: Sequence[ToolCall] = (),
        tokens: Sequence[Token] = (),
    ) -> Json:
        reply: Json = {"model": self._model, "created_at": timestamp(time.time())}
        thinking = {"thinking": thought} if thought else {}
        if isinstance(self._body, OllamaChatRequest):
            reply["message"] = {"role": "assistant", "content": text} | thinking
            if complete := list(_complete(calls)):
                reply["message"]["tool_calls"] = complete
        else:
            reply |= {"response": text} | thinking
        if self._body.logprobs and (entries := list(logprob_entries(tokens))):
            reply["logprobs"] = entries
        return reply | {"done": False}

    def _ending(self, answer: Answer) -> Json:
        ending = {
            "done": True,
            "done_reason": "stop" if answer.ending == "tool_calls" else answer.ending,
            "total_duration": time.monotonic_ns() - self._started_ns,
            "load_duration": 0,
            "prompt_eval_count": answer.prompt_tokens,
            "prompt_eval_duration": int(answer.timings.prompt_ms * _NS_PER_MS),
            "eval_count": len(answer.tokens),
            "eval_duration": int(answer.timings.decode_ms * _NS_PER_MS),
            "gnus": usage.of([answer])["gnus"],
        }
        if isinstance(self._body, GenerateRequest) and not self._body.raw:
            reply = {"role": "assistant", "content": answer.content}
            ending["context"] = pack_context([*turns_of(self._body), reply])
        return ending


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _complete(calls: Sequence[ToolCall]) -> Iterator[Json]:
    for index, call in enumerate(calls):
        with suppress(ValueError, RecursionError):  # the limit on tokens cut it off
            function = {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}
            yield {"id": call.id, "function": function}
