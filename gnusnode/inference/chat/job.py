"""What a client asks and what it gets, free of HTTP and of any one model's tokens."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

from gnusnode.base.constants import (
    DEFAULT_TENANT,
    DrafterName,
    Json,
    Role,
    Speculation,
    VerifierName,
)
from gnusnode.inference.engine.request import SamplingParams, Timings, Token
from gnusnode.inference.model.messages import Message, Schema, Tool, ToolCall
from gnusnode.inference.policy.outcome import SpeculationStats

# Limits on a job, whether it comes from a client or from a peer.
MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
MAX_BIAS = 100
MAX_PENALTY = 2
MAX_REPEAT_PENALTY = 10
MAX_TEMPERATURE = 2
MAX_TOP_LOGPROBS = 20
TOOL_NAME = r"^[\w.:/-]{1,128}$"

VerdictName = Literal[VerifierName, "confidence"]


@dataclass(frozen=True)
class JobOptions:
    """A request's `gnus` object. None leaves the choice to the node."""

    speculation: Speculation | None = None
    drafters: frozenset[DrafterName] | None = None
    learn: bool = True
    role: Role | None = None
    verify: tuple[VerifierName, ...] | None = None
    on_failure: Literal["report", "error", "repair"] = "report"
    route: Literal["local_only", "swarm"] | None = None
    specialist: str | bool | None = None  # NAME or NAME@HASH; false for the bare model
    min_confidence: float | None = None


@dataclass(frozen=True)
class Job:
    """One choice of one request."""

    id: str  # random; tool calls take their ids from it
    sampling: SamplingParams
    messages: tuple[Message, ...] = ()
    prompt: str | tuple[int, ...] | None = None  # instead of messages, with no template
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "required", "none", "named"] = "auto"
    named_tool: str | None = None
    parallel_tool_calls: bool | None = True  # None: several, if the model has its own format
    schema: Schema | None = None  # of the content; {"type": "object"} for JSON mode
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    top_logprobs: int | None = None  # None reports no log-probabilities at all
    prediction: str = ""
    stream: bool = False
    tenant: str = DEFAULT_TENANT
    options: JobOptions = field(default_factory=JobOptions)
    resume: tuple[int, ...] = ()  # tokens of the answer that the client already has
    model: str | None = None  # as the client named it, which may be a specialist
    reasoning_effort: str | None = None
    template_args: Json = field(default_factory=dict)  # more variables for the chat template

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def characters(self) -> int:
        """Of the prompt, or of the messages' contents."""
        return len(self.prompt or "") + sum(len(message.content) for message in self.messages)


@dataclass(frozen=True)
class CallDelta:
    """More of one tool call."""

    index: int
    arguments: str
    id: str | None = None  # with the name, on a call's first delta only
    name: str | None = None


@dataclass(frozen=True)
class Delta:
    """More of the answer. Joined, the deltas equal the `Answer`."""

    content: str
    calls: tuple[CallDelta, ...]
    tokens: tuple[Token, ...]
    reasoning: str = ""


@dataclass(frozen=True)
class SpecialistId:
    """The specialist that wrote an answer."""

    name: str
    version: int
    hash: str


@dataclass(frozen=True)
class Alternative:
    """A value that one of an answer's labels could have had."""

    field: str
    value: str  # JSON text
    confidence: float


@dataclass(frozen=True)
class Verdict:
    """What one verifier found."""

    ok: bool
    detail: str
    ms: float


@dataclass(frozen=True)
class Answer:
    """The whole result of a job."""

    content: str
    calls: tuple[ToolCall, ...]
    finish_reason: Literal["stop", "length", "tool_calls"]
    tokens: tuple[Token, ...]
    prompt_tokens: int
    cached_tokens: int
    prediction: tuple[int, int]  # the client's predicted tokens: (accepted, rejected)
    timings: Timings
    account: SpeculationStats
    shadow: SpeculationStats | None  # in shadow mode, what speculation would have done
    role: Role
    family: str
    verdicts: Mapping[VerdictName, Verdict]
    repairs: int
    policy_hash: str
    node: str
    reasoning: str = ""
    logprob: float | None = None  # of the whole answer, if a specialist wrote it
    specialist: SpecialistId | None = None
    confidence: float | None = None  # the chance that the whole answer is right
    alternatives: tuple[Alternative, ...] = ()  # likeliest first, within each field
    withheld: tuple[ToolCall, ...] = ()  # calls that failed a check on this node

    @property
    def ending(self) -> Literal["stop", "length", "tool_calls", "content_filter"]:
        """`finish_reason` as clients get it: `content_filter` if every call was withheld."""
        withheld = self.finish_reason == "tool_calls" and not self.calls
        return "content_filter" if withheld else self.finish_reason


def call_deltas(calls: Iterable[ToolCall]) -> tuple[CallDelta, ...]:
    return tuple(CallDelta(i, call.arguments, call.id, call.name) for i, call in enumerate(calls))


class Answerer(Protocol):
    """The local engine, or a router that may choose a peer instead."""

    def answer(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Delta | Answer]]:
        """Deltas if the job streams, then one answer. Leaving the block drops the work.

        A `RequestError` that can be known at once is raised on entry, before any delta.
        """
