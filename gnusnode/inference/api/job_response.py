"""Runs a request's jobs within its deadline, and sends their answers whole or as a stream."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import trio
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gnusnode.base.constants import Json
from gnusnode.base.errors import DeadlineExceeded, Unavailable
from gnusnode.inference.api.http.errors import ErrorResponse
from gnusnode.inference.api.openai.to_jobs import ParsedRequest
from gnusnode.inference.chat.job import Answer, Answerer, Delta, Job

EVENT_STREAM = "text/event-stream; charset=utf-8"
_JSON = "application/json"
_STREAM_HEADERS = [(b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]


class Writer(Protocol):
    """Writes one response in one API's form: either `whole`, or the parts of a stream."""

    stream_type: str

    def whole(self, answers: Sequence[Answer]) -> Iterable[bytes]: ...

    def opening(self) -> bytes: ...

    def delta(self, index: int, delta: Delta) -> bytes: ...

    def closing(self, answers: Sequence[Answer]) -> bytes: ...

    def failure(self, error: ErrorResponse) -> bytes:
        """The end of a stream that has begun and cannot go on."""


class Deadlines:
    """The deadlines of running requests, which a node that is stopping brings forward."""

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


class JobResponse(Response):
    """A response that runs its jobs. It starts with the first delta, so errors get a status."""

    def __init__(
        self,
        parsed: ParsedRequest,
        writer: Writer,
        answerer: Answerer,
        deadlines: Deadlines,
        count: Callable[[Job, Answer], None],
        count_failure: Callable[[], None],
    ) -> None:
        self._parsed = parsed
        self._writer = writer
        self._answerer = answerer
        self._deadlines = deadlines
        self._count = count
        self._count_failure = count_failure
        self._answers: dict[int, Answer] = {}
        self._all_accepted = trio.Event()
        self._streaming = False
        self._write_lock = trio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        indexes = range(len(self._parsed.jobs))
        try:
            with self._deadlines.within(self._parsed.deadline_s):
                async with trio.open_nursery() as nursery:
                    # One by one, since building a prompt and a grammar cannot be cancelled.
                    for index in indexes:
                        await nursery.start(self._answer, index, send)
                    self._all_accepted.set()
        except Exception as error:
            self._count_failure()
            if not self._streaming:
                raise
            failure = ErrorResponse.of(error)
            scope["state"]["status"] = failure.status
            await send({"type": "http.response.body", "body": self._writer.failure(failure)})
            return
        answers = [self._answers[index] for index in indexes]
        if self._parsed.stream:
            await self._begin(send)
            await send({"type": "http.response.body", "body": self._writer.closing(answers)})
        elif self._parsed.jobs[0].top_logprobs:  # they can take tens of megabytes
            await _send_in_parts(iter(self._writer.whole(answers)), send)
        else:
            whole = b"".join(self._writer.whole(answers))
            await Response(whole, media_type=_JSON)(scope, receive, send)

    async def _answer(self, index: int, send: Send, task_status: trio.TaskStatus[None]) -> None:
        job = self._parsed.jobs[index]
        async with self._answerer.answer(job) as events:
            task_status.started()
            async for event in events:
                if isinstance(event, Answer):
                    self._answers[index] = event
                    self._count(job, event)
                elif self._parsed.stream:
                    await self._send_delta(index, event, send)

    async def _send_delta(self, index: int, delta: Delta, send: Send) -> None:
        await self._all_accepted.wait()  # so that a later choice's refusal still gets its status
        async with self._write_lock:
            await self._begin(send)
            await _send_part(self._writer.delta(index, delta), send)

    async def _begin(self, send: Send) -> None:
        if not self._streaming:
            self._streaming = True
            await _send_head(self._writer.stream_type, send)
            await _send_part(self._writer.opening(), send)


def json_response(data: Json) -> Response:
    return Response(json_bytes(data), media_type=_JSON)


def json_bytes(data: Json) -> bytes:
    return to_json(data, inf_nan_mode="null")


def json_line(data: Json) -> bytes:
    # In ASCII, because some clients also break lines at Unicode's separators.
    return to_json(data, ensure_ascii=True, inf_nan_mode="null") + b"\n"


async def _send_in_parts(parts: Iterator[bytes], send: Send) -> None:
    """Each is made once the one before it has been sent."""
    await _send_head(_JSON, send)
    while part := await trio.to_thread.run_sync(next, parts, b""):
        await _send_part(part, send)
    await send({"type": "http.response.body"})


async def _send_head(content_type: str, send: Send) -> None:
    headers = [(b"content-type", content_type.encode()), *_STREAM_HEADERS]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def _send_part(body: bytes, send: Send) -> None:
    if body:
        await send({"type": "http.response.body", "body": body, "more_body": True})
