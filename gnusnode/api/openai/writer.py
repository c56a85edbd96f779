"""A completion, as one JSON object or as a stream of events."""

import time
from collections.abc import Sequence

from gnusnode.api.http.errors import ErrorResponse
from gnusnode.api.job_response import EVENT_STREAM, json_line
from gnusnode.api.openai import usage
from gnusnode.api.openai.choices import ChoiceFormatter
from gnusnode.api.openai.to_jobs import ParsedRequest
from gnusnode.chat.job import Answer, Delta
from gnusnode.constants import Json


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

    def whole(self, answers: Sequence[Answer]) -> Json:
        choices = [one.whole(answer) for one, answer in zip(self._choices, answers, strict=True)]
        return self._head | {"choices": choices} | self._reports(answers, with_usage=True)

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
