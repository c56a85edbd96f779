"""The shape of a request's body. Anything else is refused, by name."""

import codecs
import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from gnusnode.chat.job import (
    MAX_BIAS,
    MAX_BIASES,
    MAX_MESSAGES,
    MAX_PENALTY,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TEMPERATURE,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    TOOL_NAME,
)
from gnusnode.constants import DrafterName, Json, Role, Speculation, VerifierName
from gnusnode.errors import BadRequest

MAX_CHOICES = 16
MAX_SCHEMA_BYTES = 128_000
MAX_SCHEMA_DEPTH = 64

# Fields that cannot change an answer.
_IGNORED = frozenset(
    {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "cache_prompt"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "keep_alive"),
        *("id_slot", "timings_per_token"),
    }
)
# Features that this node lacks, each with the value at which it does nothing.
_NEUTRAL_VALUES: Json = {
    "best_of": 1,
    "chat_template_kwargs": {},
    "functions": [],
    "grammar": "",
    "ignore_eos": False,
    "mirostat": 0,
    "modalities": ["text"],
    "reasoning_effort": "none",
    "repeat_penalty": 1,
    "repetition_penalty": 1,
    "suffix": "",
    "typical_p": 1,
    "verbosity": "medium",
}


def read_json(body: bytes) -> Json:
    try:
        data = pydantic_core.from_json(
            body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(data, dict):
        raise BadRequest("The body must be a JSON object.", code="invalid_json")
    return data


def _bounded(schema: Json) -> Json:
    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"A schema may take {MAX_SCHEMA_BYTES} bytes at most")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return schema
    raise ValueError(f"A schema may nest {MAX_SCHEMA_DEPTH} deep at most")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    one_in_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if one_in_tokens else _as_list(value)


def _as_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class StrictModel(BaseModel):
    """A JSON object in which null means the same as leaving a field out."""

    model_config: ClassVar[ConfigDict] = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class ContentPart(StrictModel):
    """One part of a message's `content`."""

    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""


Content = Annotated[list[ContentPart], BeforeValidator(_as_parts)]
Schema = Annotated[Json, AfterValidator(_bounded)]


class FunctionCall(StrictModel):
    """The `function` of an earlier tool call."""

    name: str
    arguments: str = "{}"


class ToolCallParam(StrictModel):
    """An entry of a message's `tool_calls`."""

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class MessageParam(StrictModel):
    """An entry of `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    tool_calls: list[ToolCallParam] = []
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class Function(StrictModel):
    """The `function` of a tool."""

    name: str = Field(pattern=TOOL_NAME)
    description: str = ""
    parameters: Schema = {}


class ToolParam(StrictModel):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function


class AllowedTools(StrictModel):
    """`tool_choice.allowed_tools`."""

    mode: Literal["auto", "required"]
    tools: list[ToolParam]


class ToolChoice(StrictModel):
    """`tool_choice`, whose string forms become a `type`."""

    type: Literal["auto", "required", "none", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class NamedSchema(StrictModel):
    """`response_format.json_schema`."""

    given: Schema | None = Field(None, alias="schema")


class ResponseFormat(StrictModel):
    """`response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    given: Schema | None = Field(None, alias="schema")  # where llama-server also takes it


class Prediction(StrictModel):
    """`prediction`: text that the answer is likely to repeat."""

    type: Literal["content"] = "content"
    content: Content


class StreamOptions(StrictModel):
    """`stream_options`."""

    include_usage: bool = False


class GnusOptions(StrictModel, extra="forbid"):
    """A request's `gnus` object."""

    speculation: Speculation | None = None
    drafters: list[DrafterName] | None = None
    learn: bool = True
    role: Role | None = None
    verify: list[VerifierName] | None = None
    on_failure: Literal["report", "error", "repair"] = "report"
    tenant: str | None = None
    route: Literal["local_only", "swarm"] | None = None
    explain: bool = False
    deadline_s: float | None = Field(default=None, gt=0)


class BaseRequest(StrictModel, extra="forbid"):
    """The fields that chat and text completions share."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], BeforeValidator(_as_list)
    ] = Field([], max_length=MAX_STOPS)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=MAX_TEMPERATURE)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float = Field(0.0, ge=-MAX_PENALTY, le=MAX_PENALTY)
    presence_penalty: float = Field(0.0, ge=-MAX_PENALTY, le=MAX_PENALTY)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")],
        Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)],
    ] = Field({}, max_length=MAX_BIASES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    gnus: GnusOptions = GnusOptions()


class ChatRequest(BaseRequest):
    """The body of `/v1/chat/completions`."""

    messages: list[MessageParam] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[ToolParam] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool | None = None


class CompletionRequest(BaseRequest):
    """The body of `/v1/completions`."""

    prompt: Annotated[list[str] | list[list[int]], BeforeValidator(_as_prompts)]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False


B = TypeVar("B", bound=BaseRequest)


def read_body(shape: type[B], body: bytes) -> B:
    data = {
        key: value
        for key, value in read_json(body).items()
        if key not in _IGNORED and value != _NEUTRAL_VALUES.get(key)
    }
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False)[0]) from None


def _refusal(error: pydantic_core.ErrorDetails) -> BadRequest:
    # Pydantic also names the branch of a union that it tried, in brackets.
    steps = (f"[{s}]" if isinstance(s, int) else f".{s}" for s in error["loc"] if "[" not in str(s))
    param = "".join(steps).removeprefix(".")[:200]
    match error["type"]:
        case "extra_forbidden" | "none_required":
            message, code = f"This node does not support `{param}`.", "unsupported_parameter"
        case "missing":
            message, code = f"`{param}` is required.", "missing_required_parameter"
        case "model_type":
            message, code = f"`{param}` must be an object.", "invalid_type"
        case _:
            given = error["input"]
            shown = f", not {given!r}" if len(str(given)) <= 40 else ""
            cause = error["msg"].removeprefix("Value error, ")
            message, code = f"`{param}`: {cause}{shown}.", "invalid_value"
    return BadRequest(message, param=param, code=code)
