"""A chat or text completion, as one JSON object or as a stream of chunks."""

import codecs
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from gnusnode.base.constants import Json
from gnusnode.inference.api.http.errors import ErrorResponse
from gnusnode.inference.api.job_response import EVENT_STREAM, json_bytes, json_line
from gnusnode.inference.api.openai import usage
from gnusnode.inference.api.openai.to_jobs import ParsedRequest
from gnusnode.inference.chat.job import Answer, CallDelta, Delta
from gnusnode.inference.engine.request import Token

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


class ChoiceFormatter(ABC):
    """Writes one choice of a response."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, parsed: ParsedRequest, index: int) -> None:
        self._parsed = parsed
        self._index = index
        self._job = parsed.jobs[index]
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    @abstractmethod
    def whole(self, answer: Answer) -> Json: ...

    @abstractmethod
    def opening(self) -> list[Json]:
        """Chunks that come before any of the answer."""

    @abstractmethod
    def chunk(self, delta: Delta, finish_reason: str | None = None) -> Json: ...

    def closing(self, answer: Answer) -> Json:
        return self.chunk(Delta("", (), ()), answer.ending)

    @abstractmethod
    def _logprobs(self, tokens: Sequence[Token]) -> Json: ...

    def _choice(self, fields: Json, tokens: Sequence[Token], finish_reason: str | None) -> Json:
        visible = [token for token in tokens if token.piece]
        scored = self._job.top_logprobs is not None and (visible or not self._parsed.stream)
        choice = {
            "index": self._index,
            **fields,
            "logprobs": self._logprobs(visible) if scored else None,
            "finish_reason": finish_reason,
        }
        if self._parsed.explain:
            choice["tokens"] = [
                {"id": t.id, "text": self._characters.decode(t.piece), "drafter": t.drafter}
                for t in tokens
            ]
        return choice


class ChatFormatter(ChoiceFormatter):
    """A choice of `/v1/chat/completions`."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.content, "refusal": None}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message["content"] = answer.content or None
            message["tool_calls"] = [_call(c.id, c.name, c.arguments) for c in answer.calls]
        return self._choice({"message": message}, answer.tokens, answer.ending)

    def opening(self) -> list[Json]:
        content = None if self._job.tools else ""
        return [self._choice({"delta": {"role": "assistant", "content": content}}, (), None)]

    def chunk(self, delta: Delta, finish_reason: str | None = None) -> Json:
        fields: Json = {"content": delta.content} if delta.content else {}
        if delta.reasoning:
            fields["reasoning_content"] = delta.reasoning
        if delta.calls:
            fields["tool_calls"] = [_call_delta(call) for call in delta.calls]
        return self._choice({"delta": fields}, delta.tokens, finish_reason)

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        return {"content": logprob_entries(tokens), "refusal": None}


class TextFormatter(ChoiceFormatter):
    """A choice of `/v1/completions`."""

    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, parsed: ParsedRequest, index: int) -> None:
        super().__init__(parsed, index)
        prompt = self._job.prompt if isinstance(self._job.prompt, str) else ""
        self._echo = prompt if parsed.echo else ""
        self._offset = len(prompt)

    def whole(self, answer: Answer) -> Json:
        text = self._echo + answer.content
        return self._choice({"text": text}, answer.tokens, answer.ending)

    def opening(self) -> list[Json]:
        return [self._choice({"text": self._echo}, (), None)] if self._echo else []

    def chunk(self, delta: Delta, finish_reason: str | None = None) -> Json:
        return self._choice({"text": delta.content}, delta.tokens, finish_reason)

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in token.piece)  # characters begun
        return {
            "tokens": [_spelling(token.piece) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": ({_spelling(p): _finite(x) for p, x in token.top} for token in tokens),
            "text_offset": offsets,
        }


def logprob_entries(tokens: Iterable[Token]) -> Iterator[Json]:
    """Made as they are written out, since together they take many times the memory of their JSON.

    A token with no piece is the answer's end, or text of the node's own, and is left out.
    """
    return (
        _entry(token.piece, token.logprob) | {"top_logprobs": [_entry(*top) for top in token.top]}
        for token in tokens
        if token.piece
    )


def _call(call_id: str, name: str | None, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_delta(call: CallDelta) -> Json:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    return {"index": call.index} | _call(call.id, call.name, call.arguments)


def _entry(piece: bytes, logprob: float | None) -> Json:
    return {"token": _spelling(piece), "logprob": _finite(logprob), "bytes": list(piece)}


def _spelling(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _finite(logprob: float | None) -> float:
    return max(float(logprob or 0.0), _IMPOSSIBLE)


class CompletionWriter:
    """The `Writer` of chat and text completions."""

    stream_type = EVENT_STREAM

    def __init__(self, parsed: ParsedRequest, formatter: type[ChoiceFormatter], model: str) -> None:
        self._parsed = parsed
        self._choices = [formatter(parsed, index) for index in range(len(parsed.jobs))]
        self._head = {
            "id": formatter.id_prefix + parsed.jobs[0].id,
            "object": formatter.chunk_object if parsed.stream else formatter.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, answers: Sequence[Answer]) -> Iterator[bytes]:
        yield json_bytes(self._head).removesuffix(b"}") + b',"choices":['
        for index, (choice, answer) in enumerate(zip(self._choices, answers, strict=True)):
            yield (b"," if index else b"") + json_bytes(choice.whole(answer))
        yield b"]," + json_bytes(self._reports(answers, with_usage=True)).removeprefix(b"{")

    def opening(self) -> bytes:
        return b"".join(_event(self._chunk(c)) for one in self._choices for c in one.opening())

    def delta(self, index: int, delta: Delta) -> bytes:
        return _event(self._chunk(self._choices[index].chunk(delta)))

    def closing(self, answers: Sequence[Answer]) -> bytes:
        pairs = zip(self._choices, answers, strict=True)
        chunks = [self._chunk(choice.closing(answer)) for choice, answer in pairs]
        if self._parsed.include_usage:
            chunks.append(self._head | {"choices": []})
        chunks[-1] |= self._reports(answers, with_usage=self._parsed.include_usage)
        return b"".join(map(_event, chunks)) + b"data: [DONE]\n\n"

    def failure(self, error: ErrorResponse) -> bytes:
        return _event(error.body)

    def _reports(self, answers: Sequence[Answer], *, with_usage: bool) -> Json:
        counts = {"usage": usage.usage(self._parsed.jobs, answers)} if with_usage else {}
        return counts | usage.of(answers)

    def _chunk(self, choice: Json) -> Json:
        counts = {"usage": None} if self._parsed.include_usage else {}
        return self._head | {"choices": [choice]} | counts


def _event(data: Json) -> bytes:
    return b"data: " + json_line(data) + b"\n"
