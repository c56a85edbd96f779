"""The shape of a body for `/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from gnusnode.api.bodies import Arguments, Items, Schema, StrictModel
from gnusnode.api.openai.schemas import (
    Effort,
    Function,
    Name,
    OpenAiRequest,
    TokenLimit,
    TopLogprobs,
    as_choice,
)
from gnusnode.chat.job import MAX_MESSAGES, MAX_TOOLS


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


def _as_choice(value: Any) -> Any:
    return as_choice(_not_hosted(value, ("auto", "required", "none", "function", "allowed_tools")))


class Part(StrictModel):
    """One part of an item's text."""

    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = ""
    refusal: str = ""


Parts = Annotated[Items[Part], BeforeValidator(_as_parts)]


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
    arguments: Arguments = "{}"
    output: Parts | None = None


FunctionTool = Annotated[Function, BeforeValidator(_not_hosted)]


class ToolChoice(StrictModel):
    """`tool_choice`, whose string forms become a `type`."""

    type: Literal["auto", "required", "none", "function", "allowed_tools"]
    name: Name | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)


class TextFormat(StrictModel):
    """`text.format`."""

    type: Literal["text", "json_object", "json_schema"]
    name: Name = "answer"
    given: Schema | None = Field(default=None, alias="schema")


class Text(StrictModel):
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
    text: Text = Text()
    tools: Items[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Schema = Field({})
    include: Items[str] = Field([])
    top_logprobs: TopLogprobs = 0
    metadata: Schema = Field({})

    # `max_tool_calls` counts hosted tools only. A prompt that is too long is refused, never cut.
    ignored = OpenAiRequest.ignored - {"store", "metadata"} | {"max_tool_calls", "truncation"}
    neutral: ClassVar = OpenAiRequest.neutral | {
        "background": (False,),
        "context_management": ([],),
    }
