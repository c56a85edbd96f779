"""From a body for `/v1/responses` to the chat completion that means the same."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from pydantic_core import from_json

from gnusnode.api.bodies import validate
from gnusnode.api.http.middleware import MAX_BODY_BYTES
from gnusnode.api.openai.schemas import Function, Samplers
from gnusnode.api.responses.schemas import Item, Part, ResponsesRequest, TextFormat, ToolChoice
from gnusnode.constants import Json
from gnusnode.errors import BadRequest

_SAME_IN_CHAT = {
    *Samplers.model_fields,
    *("model", "stream", "gnus", "parallel_tool_calls", "chat_template_kwargs"),
}
_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
    "item_reference": ("id",),
}


def chat_body(body: ResponsesRequest, conversation: list[Json]) -> Json:
    if not conversation and not body.instructions:
        raise BadRequest("`input` is required.", param="input", code="missing_required_parameter")
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    return body.model_dump(include=_SAME_IN_CHAT, exclude_unset=True) | {
        "messages": system + conversation,
        "max_tokens": body.max_output_tokens,
        "response_format": _response_format(body.text.format),
        "tools": [_tool(function) for function in body.tools],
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
            function = {"name": item.name, "arguments": item.arguments}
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


def _text(parts: Sequence[Part] | None) -> str:
    return "\n".join(part.text or part.refusal for part in parts or ())


def _response_format(form: TextFormat) -> Json:
    if form.type != "json_schema":
        return {"type": form.type}
    if form.given is None:
        raise BadRequest("`text.format.schema` is required.", param="text.format.schema")
    return {"type": form.type, "json_schema": {"name": form.name, "schema": form.given}}


def _tool(function: Function) -> Json:
    return {"type": "function", "function": dict(function)}


def _tool_choice(choice: ToolChoice) -> Json | str:
    if choice.type == "allowed_tools":
        allowed = {"mode": choice.mode, "tools": [_tool(function) for function in choice.tools]}
        return {"type": choice.type, "allowed_tools": allowed}
    if choice.type != "function":
        return choice.type
    if choice.name is None:
        raise BadRequest("`tool_choice.name` is required.", param="tool_choice.name")
    return {"type": choice.type, "function": {"name": choice.name}}
