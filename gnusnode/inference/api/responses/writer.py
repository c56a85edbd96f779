"""A response of `/v1/responses`, whole or as a stream of named events."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, count

from gnusnode.base.constants import Json
from gnusnode.inference.api.http.errors import ErrorResponse
from gnusnode.inference.api.job_response import EVENT_STREAM, json_bytes, json_line
from gnusnode.inference.api.openai import usage
from gnusnode.inference.api.openai.schemas import Function
from gnusnode.inference.api.openai.writer import logprob_entries
from gnusnode.inference.api.responses.request import ResponsesRequest, ResponsesTool, qualified
from gnusnode.inference.chat.job import Answer, CallDelta, Delta, Job, call_deltas

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesWriter:
    """The `Writer` of `/v1/responses`. It shows the finished response to `keep`."""

    stream_type = EVENT_STREAM

    def __init__(
        self, body: ResponsesRequest, job: Job, model: str, keep: Callable[[Json], None]
    ) -> None:
        self._output = Output(body, job)
        self._keep = keep
        self._numbers = count()
        self._response: Json = {
            "id": f"resp_{job.id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": self._output.items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        } | _settings(body, job)

    def whole(self, answers: Sequence[Answer]) -> list[bytes]:
        (answer,) = answers
        tokens = answer.tokens[_reasoning_tokens(answer) :]
        delta = Delta(answer.content, call_deltas(answer.calls), tokens, answer.reasoning)
        for _ in chain(self._output.feed(delta), self._output.finish(answer)):
            pass  # only a stream needs the events
        return [json_bytes(self._finished(answer))]

    def opening(self) -> bytes:
        return self._events([self._state("created"), self._state("in_progress")])

    def delta(self, index: int, delta: Delta) -> bytes:
        return self._events(self._output.feed(delta))

    def closing(self, answers: Sequence[Answer]) -> bytes:
        (answer,) = answers
        last_item = self._events(self._output.finish(answer))
        return last_item + self._events([self._state(self._finished(answer)["status"])])

    def failure(self, error: ErrorResponse) -> bytes:
        details = error.body["error"]
        failure = {"code": "server_error", "message": details["message"]}
        self._response |= {"status": "failed", "error": failure}
        # The reference has the details in the event itself, and the clients raise on `error`.
        return self._events([details | error.body | {"type": "error"}, self._state("failed")])

    def _finished(self, answer: Answer) -> Json:
        self._response |= {"status": _status(answer), "usage": _usage(answer)} | usage.of([answer])
        if answer.ending in _INCOMPLETE:
            self._response["incomplete_details"] = {"reason": _INCOMPLETE[answer.ending]}
        self._keep(self._response)
        return self._response

    def _state(self, kind: str) -> Json:
        return {"type": f"response.{kind}", "response": self._response}

    def _events(self, events: Iterable[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n"
            % (event["type"].encode(), json_line(event | {"sequence_number": next(self._numbers)}))
            for event in events
        )


def _settings(body: ResponsesRequest, job: Job) -> Json:
    """What a response repeats of its request."""
    choice = body.tool_choice
    named = choice.model_dump(exclude_unset=True, exclude={"tools"})
    if choice.type == "allowed_tools":
        named |= {"mode": choice.mode}
        allowed = (tool.model_dump(exclude_unset=True) for tool in choice.tools)
        named["tools"] = [{"type": "function"} | tool for tool in allowed]
    text_format = body.text.format.model_dump(by_alias=True)
    return {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store,
        "metadata": body.metadata,
        "max_output_tokens": job.max_tokens,
        "temperature": job.sampling.temperature,
        "top_p": job.sampling.top_p,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": text_format if text_format["schema"] else {"type": text_format["type"]}},
        "tools": list(map(_echoed, body.tools)),
        "tool_choice": named if choice.type in ("function", "allowed_tools") else choice.type,
        "parallel_tool_calls": job.parallel_tool_calls is not False,
        "truncation": "disabled",
    }


def _echoed(tool: Function) -> Json:
    about = {"name": tool.name, "description": tool.description}
    if isinstance(tool, ResponsesTool) and tool.type == "namespace":
        return about | {"type": "namespace", "tools": list(map(_echoed, tool.tools))}
    return about | {"type": "function", "strict": True, "parameters": tool.parameters}


def _status(answer: Answer) -> str:
    return "incomplete" if answer.ending in _INCOMPLETE else "completed"


def _usage(answer: Answer) -> Json:
    return {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(answer.tokens),
        "output_tokens_details": {"reasoning_tokens": _reasoning_tokens(answer)},
        "total_tokens": answer.prompt_tokens + len(answer.tokens),
    }


def _reasoning_tokens(answer: Answer) -> int:
    """Those up to the end of the thought, which comes first."""
    thought = answer.reasoning.encode()
    end = b"".join(token.piece for token in answer.tokens).find(thought) + len(thought)
    starts = accumulate((len(token.piece) for token in answer.tokens), initial=0)
    return min(sum(start < end for start in starts), len(answer.tokens))


class Output:
    """A response's items, built from deltas, and the events that tell a client of each step.

    Only the last item can be open, and an event is to be sent as it is yielded.
    """

    def __init__(self, body: ResponsesRequest, job: Job) -> None:
        self.items: list[Json] = []
        self._namespaced = {
            qualified(namespace, function.name): {"namespace": namespace, "name": function.name}
            for namespace, function in body.functions()
            if namespace
        }
        self._job = job
        self._open: Json | None = None
        self._logprobs: list[Json] = []  # of tokens whose text has not come yet

    def feed(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._more_reasoning(delta.reasoning)
        if self._job.top_logprobs is not None:
            self._logprobs += logprob_entries(delta.tokens)
        if delta.content:
            yield from self._more_text(delta.content, self._logprobs)
        if delta.content or delta.reasoning:
            self._logprobs = []
        for call in delta.calls:
            yield from self._more_call(call)

    def finish(self, answer: Answer) -> Iterator[Json]:
        if all(item["type"] == "reasoning" for item in self.items) and answer.ending != "length":
            yield from self._more_text("", [])  # agents ask again until they get a message
        yield from self._close(_status(answer))

    def _more_reasoning(self, text: str) -> Iterator[Json]:
        if not self._is_open("reasoning"):
            yield from self._add("rs", {"type": "reasoning", "summary": [], "content": []})
            yield self._add_part({"type": "reasoning_text", "text": ""})
        self._part["text"] += text
        yield self._about_part("reasoning_text.delta", delta=text)

    def _more_text(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if not self._is_open("message"):
            yield from self._add("msg", {"type": "message", "role": "assistant", "content": []})
            yield self._add_part(
                {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            )
        self._part["text"] += text
        self._part["logprobs"] += logprobs
        yield self._about_part("output_text.delta", delta=text, logprobs=logprobs)

    def _more_call(self, call: CallDelta) -> Iterator[Json]:
        if call.id is not None:
            fields = {"call_id": call.id, "name": call.name, "arguments": ""}
            fields |= self._namespaced.get(call.name, {})
            yield from self._add("fc", {"type": "function_call"} | fields)
        if call.arguments:
            self.items[-1]["arguments"] += call.arguments
            yield self._about_item("function_call_arguments.delta", delta=call.arguments)

    def _is_open(self, kind: str) -> bool:
        return self._open is not None and self._open["type"] == kind

    def _add(self, prefix: str, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        item_id = f"{prefix}_{self._job.id}_{len(self.items)}"
        self._open = {"id": item_id, "status": "in_progress"} | item
        self.items.append(self._open)
        yield self._event("output_item.added", item=self._open)

    def _add_part(self, part: Json) -> Json:
        self.items[-1]["content"].append(part)
        return self._about_part("content_part.added", part=part)

    def _close(self, status: str) -> Iterator[Json]:
        item, self._open = self._open, None
        if item is None:
            return
        if item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": item["arguments"]}
            yield self._about_item("function_call_arguments.done", **fields)
        else:
            fields = {key: self._part[key] for key in ("text", "logprobs") if key in self._part}
            yield self._about_part(f"{self._part['type']}.done", **fields)
            yield self._about_part("content_part.done", part=self._part)
        item["status"] = status
        yield self._event("output_item.done", item=item)

    @property
    def _part(self) -> Json:
        part: Json = self.items[-1]["content"][0]
        return part

    def _about_part(self, kind: str, **fields: object) -> Json:
        return self._about_item(kind, content_index=0, **fields)

    def _about_item(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=self.items[-1]["id"], **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "output_index": len(self.items) - 1} | fields
