"""Ollama's bodies, and the chat or text completions that mean the same.

Ollama ignores fields that it does not know, and so do these shapes.
"""

import json
import struct
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest
from gnusnode.inference.api.bodies import WHOLE, Items, Schema, StrictModel
from gnusnode.inference.api.openai.schemas import (
    Dimensions,
    Effort,
    GnusOptions,
    Name,
    Samplers,
    Texts,
    ToolCallParam,
    ToolParam,
    TopLogprobs,
)
from gnusnode.inference.chat.job import MAX_MESSAGES, MAX_TOOLS

_NO_LIMIT = -1
# What Ollama reads into structs, in a body and in a tool's parameters. The rest are maps.
_STRUCTS = ("messages", "tools", "tool_calls", "function")
_KEYWORDS = ("type", "properties", "required", "description", "enum", "items", "anyOf", "$defs")
_KEYWORD_OF = {keyword.lower(): keyword for keyword in _KEYWORDS}


def _as_schema(value: Any) -> Any:
    if not isinstance(value, dict) and value != "json":
        raise ValueError('Input should be "json" or a JSON Schema')
    return {"type": "object"} if value == "json" else value


def _as_effort(value: Any) -> Any:
    return {True: "medium", False: "none"}[value] if isinstance(value, bool) else value


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _with_usual_case(node: Any) -> Any:
    """Go matches the fields of a struct in any case, and clients in C# send `Messages`."""
    if isinstance(node, list):
        return list(map(_with_usual_case, node))
    if not isinstance(node, dict):
        return node
    fields = {key.lower(): value for key, value in node.items()}
    fields.pop("type", None)  # every tool is a function, whatever it says
    if "parameters" in fields:
        fields["parameters"] = _with_usual_keywords(fields["parameters"])
    return fields | {key: _with_usual_case(fields[key]) for key in _STRUCTS if key in fields}


def _with_usual_keywords(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = {_KEYWORD_OF.get(key.lower(), key): value for key, value in schema.items()}
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _with_usual_keywords(p) for name, p in properties.items()}
    return schema


class OllamaOptions(Samplers):
    """`options`. Others are ignored: those that load a model, and samplers that this node lacks."""

    num_predict: Annotated[int, Field(lt=2**31), WHOLE] | None = None


class OllamaMessage(StrictModel):
    """An entry of `messages`."""

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"], BeforeValidator(_lowered)
    ]
    content: str = ""
    thinking: str = ""
    tool_calls: Items[ToolCallParam] = Field([], max_length=MAX_TOOLS)
    tool_name: str = Field("", validation_alias=AliasChoices("tool_name", "name"))
    tool_call_id: str = ""
    images: None = None

    neutral: ClassVar = {"images": ([],)}


class ModelRequest(StrictModel):
    """The body of `/api/show`, and what all other bodies have too."""

    model: Name = Field("", validation_alias=AliasChoices("model", "name"))
    gnus: GnusOptions = GnusOptions()

    neutral: ClassVar = {"model": ("",)}

    @model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, data: Any) -> Any:
        return _with_usual_case(data)

    @property
    def untagged_model(self) -> str:
        return self.model.removesuffix(":latest")


class OllamaRequest(ModelRequest):
    """The fields that `/api/chat` and `/api/generate` share."""

    stream: bool = True
    format: Annotated[Schema, BeforeValidator(_as_schema)] | None = None
    think: Annotated[Effort, BeforeValidator(_as_effort)] | None = None
    options: OllamaOptions = OllamaOptions()
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    neutral: ClassVar = ModelRequest.neutral | {"format": ("",)}


class OllamaChatRequest(OllamaRequest):
    """The body of `/api/chat`."""

    messages: Items[OllamaMessage] = Field([], max_length=MAX_MESSAGES)
    tools: Items[ToolParam] = Field([], max_length=MAX_TOOLS)


class GenerateRequest(OllamaRequest):
    """The body of `/api/generate`."""

    prompt: str = ""
    system: str = ""
    raw: bool = False
    context: Items[int] = Field([])
    suffix: None = None
    template: None = None
    images: None = None

    neutral: ClassVar = OllamaRequest.neutral | {
        "suffix": ("",),
        "template": ("",),
        "images": ([],),
    }


class EmbedRequest(ModelRequest):
    """The body of `/api/embed`, and with `prompt` that of the older `/api/embeddings`."""

    input: Texts = Field([], validation_alias=AliasChoices("input", "prompt"))
    truncate: bool = True
    dimensions: Dimensions | None = None

    neutral: ClassVar = ModelRequest.neutral | {"input": ("",), "prompt": ("",), "dimensions": (0,)}


def chat_body(body: OllamaChatRequest) -> Json:
    tools = [{"type": "function", "function": dict(tool.function)} for tool in body.tools]
    return _chat_fields(body) | {"messages": list(_messages(body.messages)), "tools": tools}


def generate_body(body: GenerateRequest) -> Json:
    system = [{"role": "system", "content": body.system}] if body.system else []
    return _chat_fields(body) | {"messages": system + turns_of(body)}


def turns_of(body: GenerateRequest) -> list[Json]:
    return [*_unpack_context(body.context), {"role": "user", "content": body.prompt}]


def raw_body(body: GenerateRequest, usual_limit: int) -> Json:
    if body.system or body.context:
        raise BadRequest("A `raw` prompt has no template to put `system` or `context` in.")
    logprobs = body.top_logprobs if body.logprobs else None
    return {"max_tokens": usual_limit, "prompt": body.prompt, "logprobs": logprobs} | _fields(body)


def _chat_fields(body: OllamaRequest) -> Json:
    scores = {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
    return _fields(body) | scores | {"reasoning_effort": body.think}


def _fields(body: OllamaRequest) -> Json:
    fields = body.options.model_dump(include=set(Samplers.model_fields), exclude_unset=True)
    if (limit := body.options.num_predict) is not None:
        fields["max_tokens"] = limit if limit > 0 else _NO_LIMIT
    if body.format is not None:
        named = {"name": "answer", "schema": body.format}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    gnus = body.gnus.model_dump(exclude_unset=True)
    return fields | {"model": body.untagged_model or None, "stream": body.stream, "gnus": gnus}


def _messages(messages: Sequence[OllamaMessage]) -> Iterator[Json]:
    """Calls need not have ids here. A result then belongs to the first open call of its tool."""
    open_calls: dict[str, str] = {}  # of the last turn that made any: the tool's name, by id
    for turn, message in enumerate(messages):
        fields: Json = {"role": message.role, "content": message.content}
        if message.thinking:
            fields["reasoning_content"] = message.thinking
        if message.tool_calls:
            calls: list[Json] = [
                {"id": call.id or f"call_{turn}_{index}", "function": dict(call.function)}
                for index, call in enumerate(message.tool_calls)
            ]
            fields["tool_calls"] = calls
            open_calls = {call["id"]: call["function"]["name"] for call in calls}
        if message.role == "tool":
            same_tool = (i for i, name in open_calls.items() if message.tool_name in (name, ""))
            fields["tool_call_id"] = call_id = message.tool_call_id or next(same_tool, None)
            open_calls.pop(call_id or "", None)
        yield fields


def pack_context(turns: Sequence[Json]) -> list[int]:
    """The `context` of `/api/generate`, which a client hands back to go on with a conversation.

    Ollama's integers are tokens. These are the turns as JSON, four characters to an integer, so
    that the node stores nothing, and they still hold when the model has changed.
    """
    text = json.dumps(turns).encode("ascii")
    return [word for (word,) in struct.iter_unpack("<i", text + b" " * (-len(text) % 4))]


def _unpack_context(context: Sequence[int]) -> list[Json]:
    try:
        turns = from_json(struct.pack(f"<{len(context)}i", *context) or b"[]")
    except (struct.error, ValueError):
        turns = None
    if not isinstance(turns, list):
        message = "`context` must be that of an earlier answer of a gnusnode. Or use /api/chat."
        raise BadRequest(message, param="context")
    return turns
