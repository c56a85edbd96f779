"""Runs an order's jobs, and writes their answers as one JSON object or as a stream of events."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gnusnode.api.http.errors import ErrorResponse
from gnusnode.api.openai import usage
from gnusnode.api.openai.choices import ChoiceFormatter
from gnusnode.api.openai.to_jobs import ParsedRequest
from gnusnode.chat.job import Answer, Answerer
from gnusnode.constants import Json
from gnusnode.errors import DeadlineExceeded, Unavailable

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class Deadlines:
    """Those of the requests under way, so that a node that is stopping can bring them forward."""

    def __init__(self) -> None:
        self.stopping = False
        self._scopes: set[trio.CancelScope] = set()

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        if self.stopping:
            raise Unavailable("The node is stopping.")
        with trio.move_on_after(seconds) as scope:
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)
        if scope.cancelled_caught and self.stopping:
            raise Unavailable("The node stopped before the answer was finished.")
        if scope.cancelled_caught:
            raise DeadlineExceeded(f"The answer was not finished within {seconds:g} s.")

    def stop_in(self, seconds: float) -> None:
        self.stopping = True
        for scope in self._scopes:
            scope.deadline = min(scope.deadline, trio.current_time() + seconds)


class CompletionResponse(Response):
    """The status waits for the first event, so that most errors still get their own."""

    def __init__(
        self,
        order: ParsedRequest,
        form: type[ChoiceFormatter],
        model: str,
        answerer: Answerer,
        deadlines: Deadlines,
        count: Callable[[Answer], None],
    ) -> None:
        self._order = order
        self._answerer = answerer
        self._deadlines = deadlines
        self._count = count
        self._choices = [form(order, index) for index in range(len(order.jobs))]
        self._answers: dict[int, Answer] = {}
        self._head = {
            "id": form.id_prefix + order.jobs[0].id,
            "object": form.chunk_object if order.stream else form.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._streaming = False
        self._turn = trio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._deadlines.within(self._order.deadline_s):
                async with trio.open_nursery() as nursery:
                    for index in range(len(self._choices)):
                        nursery.start_soon(self._answer, index, send)
        except Exception as error:
            if not self._streaming:
                raise
            fault = ErrorResponse.of(error)
            scope["state"]["status"] = fault.status
            await send({"type": "http.response.body", "body": _event(fault.body)})
            return
        if not self._order.stream:
            await Response(self._whole(), media_type="application/json")(scope, receive, send)
        else:
            await self._write(self._closing(), send, last=True)

    async def _answer(self, index: int, send: Send) -> None:
        async with self._answerer.answer(self._order.jobs[index]) as events:
            async for event in events:
                if isinstance(event, Answer):
                    self._answers[index] = event
                    self._count(event)
                elif self._order.stream:
                    await self._write([self._chunk(self._choices[index].chunk(event))], send)

    def _whole(self) -> bytes:
        choices = [choice.whole(self._answers[i]) for i, choice in enumerate(self._choices)]
        return to_json(self._head | {"choices": choices} | self._reports(with_usage=True))

    def _closing(self) -> list[Json]:
        chunks = [
            self._chunk(choice.closing(self._answers[index]))
            for index, choice in enumerate(self._choices)
        ]
        if self._order.include_usage:
            chunks.append(self._head | {"choices": []})
        chunks[-1] |= self._reports(with_usage=self._order.include_usage)
        return chunks

    def _reports(self, *, with_usage: bool) -> Json:
        answers = [self._answers[index] for index in range(len(self._choices))]
        counts = {"usage": usage.usage(self._order.jobs, answers)} if with_usage else {}
        return counts | usage.of(answers)

    def _chunk(self, choice: Json) -> Json:
        counts = {"usage": None} if self._order.include_usage else {}
        return self._head | {"choices": [choice]} | counts

    async def _write(self, chunks: list[Json], send: Send, *, last: bool = False) -> None:
        async with self._turn:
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
