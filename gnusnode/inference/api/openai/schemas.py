"""The shape of a request's body. Anything else is refused, by name."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from gnusnode.base.constants import DrafterName, Role, Speculation, VerifierName
from gnusnode.inference.api.bodies import WHOLE, Arguments, Items, Schema, StrictModel, as_list
from gnusnode.inference.chat.job import (
    MAX_BIAS,
    MAX_BIASES,
    MAX_MESSAGES,
    MAX_PENALTY,
    MAX_REPEAT_PENALTY,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TEMPERATURE,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    TOOL_NAME,
)

MAX_CHOICES = 16
MAX_NAME = 512
MAX_TEXTS = 2048


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    one_in_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if one_in_tokens else as_list(value)


def as_choice(value: Any) -> Any:
    if isinstance(value, str):
        return {"type": "required" if value == "any" else value}  # Mistral's word for it
    return value


def _not_zero(value: int) -> int:
    if value == 0:
        raise ValueError("Input should be at least 1, or -1 for no limit")
    return value


def _as_texts(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "Input should be text, since token ids differ from model to model. "
            "In LangChain, pass check_embedding_ctx_length=False"
        )
    return as_list(value)


Name = Annotated[str, Field(max_length=MAX_NAME)]
Stops = Annotated[
    Items[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(as_list),
]
# Below 0, as at llama-server and Ollama, only the context ends an answer.
TokenLimit = Annotated[int, Field(ge=-2, lt=2**31), WHOLE, AfterValidator(_not_zero)]
Window = Annotated[int, Field(ge=-1, lt=2**31), WHOLE]
Penalty = Annotated[float, Field(ge=-MAX_PENALTY, le=MAX_PENALTY)]
RepeatPenalty = Annotated[float, Field(ge=1 / MAX_REPEAT_PENALTY, le=MAX_REPEAT_PENALTY)]
Share = Annotated[float, Field(ge=0, le=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Texts = Annotated[Items[str], Field(max_length=MAX_TEXTS), BeforeValidator(_as_texts)]
Dimensions = Annotated[int, Field(ge=1), WHOLE]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ContentPart(StrictModel):
    """One part of a message's `content`."""

    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = Annotated[Items[ContentPart], BeforeValidator(_as_parts)]


class FunctionCall(StrictModel):
    """The `function` of an earlier tool call."""

    name: str
    arguments: Arguments = "{}"


class ToolCallParam(StrictModel):
    """An entry of a message's `tool_calls`."""

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class MessageParam(StrictModel):
    """An entry of `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Items[ToolCallParam] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class Function(StrictModel):
    """The `function` of a tool."""

    name: str = Field(pattern=TOOL_NAME)
    description: str = ""
    parameters: Schema = Field({})


class ToolParam(StrictModel):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function


class AllowedTools(StrictModel):
    """`tool_choice.allowed_tools`."""

    mode: Literal["auto", "required"]
    tools: Items[ToolParam] = Field(max_length=MAX_TOOLS)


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
    drafters: Items[DrafterName] | None = None
    learn: bool = True
    role: Role | None = None
    verify: Items[VerifierName] | None = None
    on_failure: Literal["report", "error", "repair"] = "report"
    tenant: Name | None = None
    route: Literal["local_only", "swarm"] | None = None
    explain: bool = False
    deadline_s: float | None = Field(default=None, gt=0)
    specialist: Annotated[str, Field(min_length=1, max_length=MAX_NAME)] | bool | None = None
    min_confidence: Share | None = None


class Samplers(StrictModel):
    """How tokens are chosen. These fields have the same names in every API."""

    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), WHOLE] | None = None
    temperature: float | None = Field(default=None, ge=0, le=MAX_TEMPERATURE)
    top_p: Share | None = None
    top_k: Window | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repeat_penalty: RepeatPenalty | None = None
    repeat_last_n: Window | None = None
    stop: Stops = Field(default=[])

    # Each of these tunes a sampler that `neutral` requires to be off.
    ignored = frozenset(
        {
            *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base"),
            *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        }
    )
    neutral: ClassVar = {
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "min_keep": (0, 1),
        "mirostat": (0,),
        "tfs_z": (1,),
        "top_a": (0,),
        "top_n_sigma": (-1, 0),
        "typical_p": (1,),
        "xtc_probability": (0,),
    }


class OpenAiRequest(Samplers, extra="forbid"):
    """The fields of every OpenAI route that generates."""

    model: Name | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    gnus: GnusOptions = GnusOptions()

    ignored = Samplers.ignored | {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "verbosity"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "keep_alive"),
        *("cache_prompt", "id_slot", "n_keep", "n_cache_reuse", "timings_per_token"),
        "return_progress",
    }


class BaseRequest(OpenAiRequest):
    """The fields that chat and text completions share."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), WHOLE] = 1
    max_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None  # llama-server's name for it
    repetition_penalty: RepeatPenalty | None = None  # vLLM's, which looks back over everything
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")],
        Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)],
    ] = Field({}, max_length=MAX_BIASES)
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None

    neutral: ClassVar = Samplers.neutral | {
        "add_generation_prompt": (True,),
        "best_of": (1,),
        "function_call": ("auto", "none"),
        "functions": ([],),
        "grammar": ("",),
        "ignore_eos": (False,),
        "length_penalty": (1,),
        "logit_bias": ([],),
        "min_tokens": (0,),
        "modalities": (["text"],),
        "n_probs": (0,),
        "reasoning_format": ("auto", "deepseek"),
        "skip_special_tokens": (True,),
        "suffix": ("",),
        "use_beam_search": (False,),
    }


class ChatRequest(BaseRequest):
    """The body of `/v1/chat/completions`."""

    messages: Items[MessageParam] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Items[ToolParam] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Schema = Field({})

    neutral: ClassVar = BaseRequest.neutral | {"echo": (False,)}


class CompletionRequest(BaseRequest):
    """The body of `/v1/completions`."""

    prompt: Annotated[Items[str] | Items[Items[int]], BeforeValidator(_as_prompts)]
    logprobs: TopLogprobs | None = None
    echo: bool = False

    # No template is applied here.
    ignored = BaseRequest.ignored | {"chat_template_kwargs", "reasoning_effort"}


class EmbeddingRequest(StrictModel, extra="forbid"):
    """The body of `/v1/embeddings`."""

    model: Name | None = None
    input: Texts = Field(min_length=1)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Dimensions | None = None
    gnus: GnusOptions = GnusOptions()

    ignored = frozenset({"user"})
