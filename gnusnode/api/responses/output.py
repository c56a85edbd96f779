"""A response's `output`, built from deltas, and the events that tell a client of each step."""

from collections.abc import Iterator

from gnusnode.api.openai.choices import logprob_entries
from gnusnode.chat.job import CallDelta, Delta, Job
from gnusnode.constants import Json


class Output:
    """The items so far. Only the last can be open, and an event is to be sent as it is yielded."""

    def __init__(self, job: Job) -> None:
        self.items: list[Json] = []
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

    def finish(self, status: str) -> Iterator[Json]:
        if all(item["type"] == "reasoning" for item in self.items) and status == "completed":
            yield from self._more_text("", [])  # agents ask again until they get a message
        yield from self._close(status)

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
