"""Runs a request's jobs, and writes their answers as one JSON object or as a stream of events."""

import time
from collections.abc import Callable

import trio
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gnusnode.api.http.deadlines import Deadlines
from gnusnode.api.http.errors import ErrorResponse
from gnusnode.api.openai import usage
from gnusnode.api.openai.choices import ChoiceFormatter
from gnusnode.api.openai.to_jobs import ParsedRequest
from gnusnode.chat.job import Answer, Answerer, Job
from gnusnode.constants import Json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class CompletionResponse(Response):
    """A response that runs its jobs. It starts with the first event, so errors get a status."""

    def __init__(
        self,
        parsed: ParsedRequest,
        formatter: type[ChoiceFormatter],
        model: str,
        answerer: Answerer,
        deadlines: Deadlines,
        count: Callable[[Job, Answer], None],
    ) -> None:
        self._parsed = parsed
        self._answerer = answerer
        self._deadlines = deadlines
        self._count = count
        self._choices = [formatter(parsed, index) for index in range(len(parsed.jobs))]
        self._answers: dict[int, Answer] = {}
        self._head = {
            "id": formatter.id_prefix + parsed.jobs[0].id,
            "object": formatter.chunk_object if parsed.stream else formatter.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._streaming = False
        self._write_lock = trio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._deadlines.within(self._parsed.deadline_s):
                async with trio.open_nursery() as nursery:
                    for index in range(len(self._choices)):
                        nursery.start_soon(self._answer, index, send)
        except Exception as error:
            if not self._streaming:
                raise
            failure = ErrorResponse.of(error)
            scope["state"]["status"] = failure.status
            await send({"type": "http.response.body", "body": _event(failure.body)})
            return
        if not self._parsed.stream:
            await Response(self._whole(), media_type="application/json")(scope, receive, send)
        else:
            await self._write(self._closing(), send, last=True)

    async def _answer(self, index: int, send: Send) -> None:
        job = self._parsed.jobs[index]
        async with self._answerer.answer(job) as events:
            async for event in events:
                if isinstance(event, Answer):
                    self._answers[index] = event
                    self._count(job, event)
                elif self._parsed.stream:
                    await self._write([self._chunk(self._choices[index].chunk(event))], send)

    def _whole(self) -> bytes:
        choices = [choice.whole(self._answers[i]) for i, choice in enumerate(self._choices)]
        return to_json(self._head | {"choices": choices} | self._reports(with_usage=True))

    def _closing(self) -> list[Json]:
        chunks = [
            self._chunk(choice.closing(self._answers[index]))
            for index, choice in enumerate(self._choices)
        ]
        if self._parsed.include_usage:
            chunks.append(self._head | {"choices": []})
        chunks[-1] |= self._reports(with_usage=self._parsed.include_usage)
        return chunks

    def _reports(self, *, with_usage: bool) -> Json:
        answers = [self._answers[index] for index in range(len(self._choices))]
        counts = {"usage": usage.usage(self._parsed.jobs, answers)} if with_usage else {}
        return counts | usage.of(answers)

    def _chunk(self, choice: Json) -> Json:
        counts = {"usage": None} if self._parsed.include_usage else {}
        return self._head | {"choices": [choice]} | counts

    async def _write(self, chunks: list[Json], send: Send, *, last: bool = False) -> None:
        async with self._write_lock:
            if not self._streaming:
                self._streaming = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
                chunks = [self._chunk(c) for one in self._choices for c in one.opening()] + chunks
            body = b"".join(map(_event, chunks)) + b"data: [DONE]\n\n" * last
            await send({"type": "http.response.body", "body": body, "more_body": not last})


def _event(data: Json) -> bytes:
    # In ASCII, because some clients also break lines at Unicode's separators.
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"
