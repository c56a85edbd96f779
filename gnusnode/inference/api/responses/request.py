"""A body for `/v1/responses`, and the chat completion that means the same."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field
from pydantic_core import from_json

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest
from gnusnode.inference.api.bodies import Arguments, Items, Schema, StrictModel, validate
from gnusnode.inference.api.http.middleware import MAX_BODY_BYTES
from gnusnode.inference.api.openai.schemas import (
    Effort,
    Function,
    Name,
    OpenAiRequest,
    Samplers,
    TokenLimit,
    TopLogprobs,
    as_choice,
)
from gnusnode.inference.chat.job import MAX_MESSAGES, MAX_TOOLS

_SAME_IN_CHAT = {
    *Samplers.model_fields,
    *("model", "stream", "gnus", "parallel_tool_calls", "chat_template_kwargs"),
}
_NEW_TURN = {"role": "assistant", "content": ""}
_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
    "item_reference": ("id",),
}


def _as_parts(value: Any) -> Any:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _not_hosted(tool: Any, own: tuple[str, ...] = ("function",)) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type")) not in (None, *own):
        raise ValueError(
            f"This node has no hosted or built-in tools, such as {str(kind)[:40]}. It calls only "
            "tools of the type `function`, which the client runs"
        )
    return tool


def _function_or_namespace(tool: Any) -> Any:
    return _not_hosted(tool, ("function", "namespace"))


def _as_choice(value: Any) -> Any:
    return as_choice(_not_hosted(value, ("auto", "required", "none", "function", "allowed_tools")))


class ItemPart(StrictModel):
    """One part of an item's text."""

    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Parts = Annotated[Items[ItemPart], BeforeValidator(_as_parts)]


class Item(StrictModel):
    """An entry of `input`. Its `type` says which of the other fields it has."""

    type: Literal[
        "message", "function_call", "function_call_output", "reasoning", "item_reference"
    ] = "message"
    id: Name | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str = ""
    arguments: Arguments = "{}"
    output: Parts | None = None


FunctionTool = Annotated[Function, BeforeValidator(_not_hosted)]


class ResponsesTool(Function):
    """An entry of `tools`: a function, or a namespace of them."""

    type: Literal["function", "namespace"] = "function"
    tools: Items[FunctionTool] = Field([], max_length=MAX_TOOLS)


class AllowedTool(StrictModel):
    """An entry of `tool_choice.tools`."""

    name: Name
    namespace: str = ""


class ResponsesToolChoice(StrictModel):
    """`tool_choice`, whose string forms become a `type`."""

    type: Literal["auto", "required", "none", "function", "allowed_tools"]
    name: Name | None = None
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[AllowedTool, BeforeValidator(_not_hosted)]] = Field(
        default=[], max_length=MAX_TOOLS
    )


class TextFormat(StrictModel):
    """`text.format`."""

    type: Literal["text", "json_object", "json_schema"]
    name: Name = "answer"
    given: Schema | None = Field(default=None, alias="schema")


class TextOptions(StrictModel):
    """`text`."""

    format: TextFormat = TextFormat(type="text")


class Reasoning(StrictModel):
    """`reasoning`. A thought is returned whole, so no summary is made."""

    effort: Effort | None = None


class ResponsesRequest(OpenAiRequest):
    """The body of `/v1/responses`."""

    input: Annotated[Items[Item], BeforeValidator(_as_items)] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool = True
    max_output_tokens: TokenLimit | None = None
    text: TextOptions = TextOptions()
    tools: Items[Annotated[ResponsesTool, BeforeValidator(_function_or_namespace)]] = Field(
        [], max_length=MAX_TOOLS
    )
    tool_choice: Annotated[ResponsesToolChoice, BeforeValidator(_as_choice)] = ResponsesToolChoice(
        type="auto"
    )
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Schema = Field({})
    include: Items[str] = Field([])
    top_logprobs: TopLogprobs = 0
    metadata: Schema = Field({})

    # `max_tool_calls` counts hosted tools only. A prompt that is too long is refused, never cut.
    ignored = OpenAiRequest.ignored - {"store", "metadata"} | {
        "max_tool_calls",
        "truncation",
        "client_metadata",
    }
    neutral: ClassVar = OpenAiRequest.neutral | {
        "background": (False,),
        "context_management": ([],),
    }

    def functions(self) -> Iterator[tuple[str, Function]]:
        """Each function, after its namespace or the empty string."""
        for tool in self.tools:
            if tool.type == "function":
                yield "", tool
            else:
                yield from ((tool.name, function) for function in tool.tools)


def qualified(namespace: str, name: str | None) -> str | None:
    """A function's name in a chat, which has no namespaces."""
    return f"{namespace}.{name}" if namespace else name


def chat_body(body: ResponsesRequest, conversation: list[Json]) -> Json:
    if not conversation and not body.instructions:
        raise BadRequest("`input` is required.", param="input", code="missing_required_parameter")
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if conversation and conversation[-1]["role"] == "assistant":
        conversation = [*conversation, _NEW_TURN]  # or a chat would continue that message
    return body.model_dump(include=_SAME_IN_CHAT, exclude_unset=True) | {
        "messages": system + conversation,
        "max_tokens": body.max_output_tokens,
        "response_format": _response_format(body.text.format),
        "tools": [_tool(function, namespace) for namespace, function in body.functions()],
        "tool_choice": _tool_choice(body.tool_choice),
        "reasoning_effort": body.reasoning.effort,
        "logprobs": body.top_logprobs > 0 or "message.output_text.logprobs" in body.include,
        "top_logprobs": body.top_logprobs,
    }


def resolved(items: Sequence[Item], stored_item: Callable[[str], bytes]) -> Iterator[Item]:
    """The items, checked, with each reference replaced by the item that it names."""
    referenced = 0
    for index, item in enumerate(items):
        kind = "item_reference" if item.model_fields_set == {"id"} else item.type
        for name in _REQUIRED[kind]:
            if getattr(item, name) is None:
                param = f"input[{index}].{name}"
                raise BadRequest(f"`{param}` is required.", param=param)
        if kind != "item_reference":
            yield item
            continue
        referenced += len(stored := stored_item(item.id or ""))
        if referenced > MAX_BODY_BYTES:
            message = f"The items that `input` refers to may take {MAX_BODY_BYTES} bytes at most."
            raise BadRequest(message, param="input")
        yield validate(Item, from_json(stored))


def messages_of(items: Iterable[Item]) -> list[Json]:
    """A thought, a text and calls are items of their own here, and one message in a chat."""
    messages: list[Json] = []
    for item in items:
        if item.type == "function_call":
            function = {"name": qualified(item.namespace, item.name), "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            _assistant_turn(messages).setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            result = {"tool_call_id": item.call_id, "content": _text(item.output)}
            messages.append({"role": "tool"} | result)
        elif item.type == "reasoning":
            if thought := _text(item.content):  # another server's may be encrypted
                messages.append({"role": "assistant", "reasoning_content": thought})
        elif item.role == "assistant":
            _assistant_turn(messages, lacking="content")["content"] = _text(item.content)
        else:
            messages.append({"role": item.role, "content": _text(item.content)})
    return messages


def _assistant_turn(messages: list[Json], lacking: str | None = None) -> Json:
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _text(parts: Sequence[ItemPart] | None) -> str:
    return "\n".join(part.text for part in parts or ())


def _response_format(form: TextFormat) -> Json:
    if form.type != "json_schema":
        return {"type": form.type}
    if form.given is None:
        raise BadRequest("`text.format.schema` is required.", param="text.format.schema")
    return {"type": form.type, "json_schema": {"name": form.name, "schema": form.given}}


def _tool(function: Function, namespace: str) -> Json:
    return {
        "type": "function",
        "function": dict(function, name=qualified(namespace, function.name)),
    }


def _tool_choice(choice: ResponsesToolChoice) -> Json | str:
    if choice.type == "allowed_tools":
        allowed = {"mode": choice.mode, "tools": [_chosen(each) for each in choice.tools]}
        return {"type": choice.type, "allowed_tools": allowed}
    if choice.type != "function":
        return choice.type
    if choice.name is None:
        raise BadRequest("`tool_choice.name` is required.", param="tool_choice.name")
    return _chosen(choice)


def _chosen(tool: AllowedTool | ResponsesToolChoice) -> Json:
    return {"type": "function", "function": {"name": qualified(tool.namespace, tool.name)}}
