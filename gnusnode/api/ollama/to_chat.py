"""From Ollama's bodies to the chat or text completions that mean the same."""

from collections.abc import Iterator, Sequence

from gnusnode.api.ollama import context, schemas
from gnusnode.api.openai.schemas import Samplers
from gnusnode.constants import Json
from gnusnode.errors import BadRequest

_NO_LIMIT = -1


def chat_body(body: schemas.ChatRequest) -> Json:
    tools = [{"type": "function", "function": dict(tool.function)} for tool in body.tools]
    return _chat_fields(body) | {"messages": list(_messages(body.messages)), "tools": tools}


def generate_body(body: schemas.GenerateRequest) -> Json:
    system = [{"role": "system", "content": body.system}] if body.system else []
    return _chat_fields(body) | {"messages": system + turns_of(body)}


def turns_of(body: schemas.GenerateRequest) -> list[Json]:
    return [*context.unpack(body.context), {"role": "user", "content": body.prompt}]


def raw_body(body: schemas.GenerateRequest, usual_limit: int) -> Json:
    if body.system or body.context:
        raise BadRequest("A `raw` prompt has no template to put `system` or `context` in.")
    logprobs = body.top_logprobs if body.logprobs else None
    return {"max_tokens": usual_limit, "prompt": body.prompt, "logprobs": logprobs} | _fields(body)


def _chat_fields(body: schemas.BaseRequest) -> Json:
    scores = {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
    return _fields(body) | scores | {"reasoning_effort": body.think}


def _fields(body: schemas.BaseRequest) -> Json:
    fields = body.options.model_dump(include=set(Samplers.model_fields), exclude_unset=True)
    if (limit := body.options.num_predict) is not None:
        fields["max_tokens"] = limit if limit > 0 else _NO_LIMIT
    if body.format is not None:
        named = {"name": "answer", "schema": body.format}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    gnus = body.gnus.model_dump(exclude_unset=True)
    return fields | {"model": body.untagged_model or None, "stream": body.stream, "gnus": gnus}


def _messages(messages: Sequence[schemas.MessageParam]) -> Iterator[Json]:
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
