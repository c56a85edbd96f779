"""The frames of routing, and what makes them well formed. See protocols/routing.md.

These classes are the wire format, and do not follow changes to the node's own `Job` and `Answer`.
Any name is well formed here. `translation.py` decides what to do with an unknown one.
A field whose default is `UNSET` came with `/gnus/route/2`, and is left out unless it is set.
"""

import json
import math
import re
from dataclasses import astuple, dataclass, replace
from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from gnusnode.chat.job import (
    MAX_BIAS,
    MAX_BIASES,
    MAX_PENALTY,
    MAX_REPEAT_PENALTY,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TEMPERATURE,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    TOOL_NAME,
)
from gnusnode.constants import Json
from gnusnode.swarm.protocol.network import StreamProtocol
from gnusnode.swarm.protocol.wire import Count, Name

ROUTE = StreamProtocol(
    "route/1",
    max_bytes=2_000_000,
    timeout_s=10,
    max_streams=32,
    per_minute=3000,
    outlasts_reload=True,
)
ROUTE_2 = replace(ROUTE, name="route/2")
KEEP_ALIVE_S = 2.0

MAX_TOKENS = 32_768
MAX_TEXT = 500

Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Probability = Annotated[float, Meta(ge=0, le=1)]

# The only names that may be sent. Release 0.1.0 penalizes any other, so these lists never grow.
DRAFTERS = (
    "schema_rule",
    "context_lookup",
    "vtg_lookup",
    "frozen_micro_mtp",
    "tiny_causal_tree",
    "micro_diffusion",
)
VERIFIERS = ("schema", "tool_dry_run", "compiler", "verifier_elm")
ROLES = (
    "formatter",
    "tool_support",
    "code",
    "primary_draft",
    "verifier",
    "grounding",
    "synthesizer",
)
SPECULATION_MODES = ("on", "off", "shadow")
FAILURE_MODES = ("report", "error", "repair")
ROUTES = ("local_only", "swarm")
MESSAGE_ROLES = ("system", "user", "assistant", "tool")
TOOL_CHOICES = ("auto", "required", "none", "named")
FINISH_REASONS = ("stop", "length", "tool_calls")


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0
    choice: int = 0
    repeat_penalty: Annotated[float, Meta(gt=0, le=MAX_REPEAT_PENALTY)] | UnsetType = UNSET
    repeat_last_n: Annotated[int, Meta(ge=-1, lt=2**31)] | UnsetType = UNSET


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ChatMessage:
    role: Name
    content: str
    tool_calls: tuple[Call, ...] = ()
    tool_call_id: str | None = None
    reasoning: str | UnsetType = UNSET


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    parameters: Json


@dataclass(frozen=True)
class Options:
    speculation: Name | None = None
    drafters: tuple[Name, ...] = DRAFTERS
    learn: bool = True
    role: Name | None = None
    verify: tuple[Name, ...] | None = None
    on_failure: Name = "report"
    route: Name | None = None
    specialist: Text | bool | UnsetType = UNSET
    min_confidence: Probability | UnsetType = UNSET


@dataclass(frozen=True)
class WireJob:
    id: str
    sampling: Sampling
    messages: tuple[ChatMessage, ...] = ()
    prompt: str | tuple[int, ...] | None = None
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: Name = "auto"
    named_tool: str | None = None
    parallel_tool_calls: bool | None = True
    schema: Json | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    top_logprobs: int | None = None
    prediction: str = ""
    stream: bool = False
    tenant: str = "default"
    options: Options = Options()
    resume: tuple[int, ...] = ()
    model: str | UnsetType = UNSET
    reasoning_effort: Name | UnsetType = UNSET
    template_args: Json | UnsetType = UNSET


@dataclass(frozen=True)
class Ask:
    """The requester's only frame. It hangs up by closing the stream."""

    job: WireJob
    fingerprint: Name  # of the model that the requester chose this peer for

    def __post_init__(self) -> None:
        _check_job(self.job)


@dataclass(frozen=True)
class WireToken:
    id: int
    piece: bytes
    drafter: Name | None
    logprob: float | None = None
    top: tuple[tuple[bytes, float], ...] = ()


@dataclass(frozen=True)
class CallPart:
    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class WireDelta:
    content: str
    calls: tuple[CallPart, ...]
    tokens: tuple[WireToken, ...]
    reasoning: str | UnsetType = UNSET


@dataclass(frozen=True)
class WireTimings:
    queue_ms: float
    prompt_ms: float
    decode_ms: float


@dataclass(frozen=True)
class WireDrafterStats:
    proposed: int = 0
    scheduled: int = 0
    accepted: int = 0
    saved_ms: float = 0.0


@dataclass(frozen=True)
class WireStats:
    tokens: int
    passes: int
    by_drafter: dict[Name, WireDrafterStats]
    by_position: tuple[tuple[int, int], ...]
    priced_ms: float
    plain_ms: float
    shared: int = 0


@dataclass(frozen=True)
class WireVerdict:
    ok: bool
    detail: str
    ms: float


@dataclass(frozen=True)
class WireSpecialist:
    name: Name
    version: Count
    hash: Name


@dataclass(frozen=True)
class Done:
    """An answer's figures. `content`, `calls` and `tokens` are empty: the deltas carried them."""

    content: str
    calls: tuple[Call, ...]
    finish_reason: Name
    tokens: tuple[WireToken, ...]
    prompt_tokens: int
    cached_tokens: int
    prediction: tuple[int, int]
    timings: WireTimings
    account: WireStats
    shadow: WireStats | None
    role: Name
    family: str
    verdicts: dict[Name, WireVerdict]
    repairs: int
    policy_hash: str
    node: str
    specialist: WireSpecialist | UnsetType = UNSET
    confidence: Probability | UnsetType = UNSET


@dataclass(frozen=True)
class Refusal:
    cause: Name  # busy, quota, unable or bad_request. Any other is read as unable
    message: Text
    code: Name | None = None  # of a bad request, for the client


@dataclass(frozen=True)
class Reply:
    """More of the answer, and perhaps its end. An empty one is a keep-alive."""

    deltas: tuple[WireDelta, ...] = ()
    done: Done | None = None
    refusal: Refusal | None = None

    def __post_init__(self) -> None:
        _require(self.done is None or self.refusal is None, "both done and refused")
        tokens = (token for delta in self.deltas for token in delta.tokens)
        _require(all(map(_valid_token, tokens)), "a token out of range")
        if self.done is not None:
            _check_answer(self.done)


def _check_job(job: WireJob) -> None:
    names = [tool.name for tool in job.tools]
    _require(bool(job.messages) != (job.prompt is not None), "both messages and prompt, or neither")
    _require(len(job.id) <= 128 and len(job.tenant) <= 128, "a long id or tenant")
    _require(
        len(names) <= MAX_TOOLS and len(set(names)) == len(names), "too many or repeated tools"
    )
    _require(all(re.fullmatch(TOOL_NAME, name) for name in names), "a bad tool name")
    _require(job.tool_choice != "named" or job.named_tool in names, "an unknown named tool")
    _require(job.tool_choice != "required" or bool(names), "a call required, but no tools")
    _require(job.max_tokens is None or job.max_tokens >= 1, "max_tokens below 1")
    _require(0 <= (job.top_logprobs or 0) <= MAX_TOP_LOGPROBS, "top_logprobs out of range")
    _require(len(job.stop) <= MAX_STOPS, "too many stop strings")
    _require(all(len(stop) <= MAX_STOP_LENGTH for stop in job.stop), "a long stop string")
    _require(len(job.resume) <= MAX_TOKENS, "resume too long")
    _require(_in_range(job.sampling), "sampling out of range")
    try:
        parameters = [tool.parameters for tool in job.tools]
        json.dumps([job.schema, parameters, job.template_args or None], allow_nan=False)
    except (TypeError, RecursionError):
        raise ValueError("a schema that is not JSON") from None


def _in_range(sampling: Sampling) -> bool:
    return (
        0 <= sampling.temperature <= MAX_TEMPERATURE
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
        and sampling.top_k >= 0
        and abs(sampling.frequency_penalty) <= MAX_PENALTY
        and abs(sampling.presence_penalty) <= MAX_PENALTY
        and len(sampling.logit_bias) <= MAX_BIASES
        and all(abs(bias) <= MAX_BIAS for _, bias in sampling.logit_bias)
    )


def _valid_token(token: WireToken) -> bool:
    logprobs = [token.logprob or 0, *(logprob for _, logprob in token.top)]
    return (
        0 <= token.id < 2**31
        and len(token.top) <= MAX_TOP_LOGPROBS
        and all(map(math.isfinite, logprobs))
    )


def _check_answer(answer: Done) -> None:
    """Its figures reach this node's responses and metrics."""
    _require(not (answer.content or answer.calls or answer.tokens), "text outside the deltas")
    labels = (answer.family, answer.policy_hash, answer.node)
    _require(all(re.fullmatch(r"[ -~]{0,128}", label) for label in labels), "a bad label")
    _require(all(len(each.detail) <= MAX_TEXT for each in answer.verdicts.values()), "long detail")
    amounts: list[float] = [answer.prompt_tokens, answer.cached_tokens, answer.repairs]
    amounts += answer.prediction
    amounts += [*astuple(answer.timings), *(each.ms for each in answer.verdicts.values())]
    for account in filter(None, (answer.account, answer.shadow)):
        _require(len(account.by_position) <= 64, "too many positions")
        amounts += [account.tokens, account.passes, abs(account.priced_ms), abs(account.plain_ms)]
        amounts += [account.shared, *(count for pair in account.by_position for count in pair)]
        for stats in account.by_drafter.values():
            amounts += [stats.proposed, stats.scheduled, stats.accepted, abs(stats.saved_ms)]
    _require(all(0 <= amount < 2**32 for amount in amounts), "a figure out of range")


def _require(holds: bool, error: str) -> None:
    if not holds:
        raise ValueError(error)
