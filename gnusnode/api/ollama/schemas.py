"""The shapes of Ollama's bodies. It ignores fields that it does not know, and so do these."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from gnusnode.api.bodies import WHOLE, Arguments, Items, Schema, StrictModel
from gnusnode.api.openai.schemas import (
    Dimensions,
    Effort,
    GnusOptions,
    Name,
    Samplers,
    Texts,
    ToolParam,
    TopLogprobs,
)
from gnusnode.chat.job import MAX_MESSAGES, MAX_TOOLS


def _as_schema(value: Any) -> Any:
    if not isinstance(value, dict) and value != "json":
        raise ValueError('Input should be "json" or a JSON Schema')
    return {"type": "object"} if value == "json" else value


def _as_effort(value: Any) -> Any:
    return {True: "medium", False: "none"}[value] if isinstance(value, bool) else value


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class Options(Samplers):
    """`options`. Those that size or place a model, such as `num_ctx`, are the operator's here."""

    num_predict: Annotated[int, Field(lt=2**31), WHOLE] | None = None
    mirostat: None = None
    tfs_z: None = None
    typical_p: None = None


class FunctionCall(StrictModel):
    """The `function` of an earlier tool call."""

    name: str
    arguments: Arguments = "{}"


class ToolCallParam(StrictModel):
    """An entry of a message's `tool_calls`."""

    id: str = ""
    function: FunctionCall


class MessageParam(StrictModel):
    """An entry of `messages`."""

    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_lowered)]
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

    @property
    def untagged_model(self) -> str:
        return self.model.removesuffix(":latest")


class BaseRequest(ModelRequest):
    """The fields that `/api/chat` and `/api/generate` share."""

    stream: bool = True
    format: Annotated[Schema, BeforeValidator(_as_schema)] | None = None
    think: Annotated[Effort, BeforeValidator(_as_effort)] | None = None
    options: Options = Options()
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    neutral: ClassVar = ModelRequest.neutral | {"format": ("",)}


class ChatRequest(BaseRequest):
    """The body of `/api/chat`."""

    messages: Items[MessageParam] = Field([], max_length=MAX_MESSAGES)
    tools: Items[ToolParam] = Field([], max_length=MAX_TOOLS)


class GenerateRequest(BaseRequest):
    """The body of `/api/generate`."""

    prompt: str = ""
    system: str = ""
    raw: bool = False
    context: Items[int] = Field([])
    suffix: None = None
    template: None = None
    images: None = None

    neutral: ClassVar = BaseRequest.neutral | {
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
