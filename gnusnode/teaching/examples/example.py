"""A request and its right answer."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest, GnusError
from gnusnode.inference.api.bodies import read_body
from gnusnode.inference.api.openai import schemas
from gnusnode.inference.api.openai.to_jobs import RequestDefaults, parse_chat
from gnusnode.inference.chat.job import Job
from gnusnode.inference.model.messages import ToolCall, is_json

TOKEN_CAPS = ("max_tokens", "max_completion_tokens")
_TEXT_PARTS = ("text", "output_text")
_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")


class ExampleError(GnusError):
    """A file of examples, or one of its lines, cannot be used."""


@dataclass(frozen=True)
class Example:
    """A chat request, and what counts as a right answer to it, if its line says."""

    id: str
    family: str  # a heading for reports, and not the node's workload family
    request: Json  # a chat-completions body
    answer: Json | None = None  # an assistant message, as `assistant_message` writes it
    accept: list[Json] | None = None  # calls, each with the values that count for each argument
    expect: Json | None = None  # `tool` is the tool to call; other keys are fields of the answer
    model_labelled: str | None = None  # the model that wrote the answer, if no person did
    specialist: str | None = None  # whose example it is, if it was kept as feedback
    where: str = ""  # "FILE, line N", for messages

    @property
    def is_labelled(self) -> bool:
        return self.answer is not None or self.accept is not None or bool(self.expect)

    @property
    def tools(self) -> list[Json]:
        return [tool["function"] for tool in self.request.get("tools") or ()]

    @property
    def schema(self) -> Json | None:
        """What `response_format` asks of the content."""
        match self.request.get("response_format"):
            case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)}:
                return schema
            case {"type": "json_object"}:
                return {"type": "object"}
        return None

    @property
    def question(self) -> str:
        """The text of the last message."""
        return text_of(self.request["messages"][-1].get("content"))

    @property
    def content(self) -> str:
        return (self.answer or {}).get("content") or ""

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return calls_of(self.answer or {})

    def job(self, defaults: RequestDefaults) -> Job:
        """What the API would make of the request, unstreamed."""
        try:
            body = read_body(schemas.ChatRequest, json.dumps(self.request).encode())
            return replace(parse_chat(body, defaults).jobs[0], stream=False)
        except BadRequest as error:
            raise ExampleError(f"{self.where}: {error}") from None

    def turns(self) -> list["Example"]:
        """An example for each earlier assistant message whose `weight` is not 0, then this one.

        Only those with a label: a line may end with a masked turn, or with a tool's result.
        Where the request asks for JSON, an earlier turn in words is only part of the conversation.
        """
        messages = self.request["messages"]
        earlier = [
            Example(
                f"{self.id}#{index}",
                self.family,
                self.request | {"messages": messages[:index]},
                assistant_message(text_of(message.get("content")), calls_of(message)),
                where=self.where,
            )
            for index, message in enumerate(messages)
            if message.get("role") == "assistant"
            and message.get("weight") != 0
            and any(before.get("role") == "user" for before in messages[:index])
        ]
        if self.schema is not None:
            earlier = [turn for turn in earlier if turn.calls or is_json(turn.content)]
        return [*earlier, self] if self.is_labelled else earlier

    def instructed(self, instructions: str) -> "Example":
        """With this system prompt, unless it has one."""
        messages = self.request["messages"]
        if any(message.get("role") in ("system", "developer") for message in messages):
            return self
        system = {"role": "system", "content": instructions}
        return replace(self, request=self.request | {"messages": [system, *messages]})

    def greedy_by_default(self) -> "Example":
        """For measuring: a score from sampled answers would change from run to run."""
        temperature = self.request.get("temperature") or 0
        return replace(self, request=self.request | {"temperature": temperature})

    def last_turn_only(self) -> "Example":
        """With a `weight` of 0 on its earlier answers, which nobody has said are right."""
        messages = [
            {"weight": 0} | message if message.get("role") == "assistant" else message
            for message in self.request["messages"]
        ]
        return replace(self, request=self.request | {"messages": messages})

    def line(self) -> Json:
        """The line of a file that reads as this example."""
        fields = without(vars(self), "where")
        return {key: value for key, value in fields.items() if value is not None}


def assistant_message(content: str, calls: Iterable[ToolCall] = ()) -> Json:
    message: Json = {"role": "assistant", "content": content}
    if listed := [{"name": call.name, "arguments": call.arguments} for call in calls]:
        message["tool_calls"] = [{"type": "function", "function": call} for call in listed]
    return message


def calls_of(message: Json) -> tuple[ToolCall, ...]:
    """Some servers and files give the arguments as an object, and not as JSON text."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call["function"]
        arguments = function.get("arguments", {})
        text = arguments if isinstance(arguments, str) else compact(arguments)
        calls.append(ToolCall(call.get("id") or "", function["name"], text))
    return tuple(calls)


def text_of(content: object) -> str:
    """A message's content, which may be a list of parts, or a JSON answer written out."""
    match content:
        case None:
            return ""
        case str():
            return content
        case [{"type": "text", "text": str()}, *_]:
            return "\n".join(str(p.get("text", "")) for p in content if isinstance(p, dict))
    return compact(content)


def texts_of_answer(content: Any) -> list[str]:
    """The texts in an assistant's content, without its thinking parts."""
    match content:
        case [{"type": kind}, *_] if kind in (*_TEXT_PARTS, *_THOUGHT_PARTS, "refusal"):
            check_parts(content)
            return [part["text"] for part in content if _is_text(part) and not part.get("thought")]
    return [text_of(content)]


def check_parts(content: object) -> None:
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if _is_text(part) and not isinstance(part.get("text"), str):
            raise ExampleError(f"`content[{index}]` is a text part with no `text`.")


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS


def without(fields: Json, *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def compact(value: object) -> str:
    """JSON on one line, with its letters unescaped."""
    return json.dumps(value, ensure_ascii=False)


def by_family(examples: Iterable[Example]) -> dict[str, list[Example]]:
    families: dict[str, list[Example]] = {}
    for example in examples:
        families.setdefault(example.family, []).append(example)
    return families


def first_of_each(examples: Iterable[Example], limit: int | None) -> list[Example]:
    return [example for family in by_family(examples).values() for example in family[:limit]]
