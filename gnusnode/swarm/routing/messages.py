"""The frames of routing (protocols/routing.md), and the jobs and answers in them. No I/O.

A part of a job or an answer travels as it is, unless it has a name from a list that a later release
may extend. Its `Wire` class then reads any name. An unknown one is dropped if it cannot change the
answer, and raises `Unsupported` otherwise.
"""

import json
import math
import re
from dataclasses import astuple, dataclass, fields, replace
from typing import Annotated, TypeVar, get_args

import msgspec
from msgspec import Meta, structs

from gnusnode.base.constants import DRAFTERS, ROLES, VERIFIERS, Json, Speculation
from gnusnode.base.errors import Unavailable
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
    Answer,
    CallDelta,
    Delta,
    Job,
    Verdict,
)
from gnusnode.inference.engine.request import SamplingParams, Timings
from gnusnode.inference.model.messages import Tool, ToolCall
from gnusnode.inference.policy.outcome import DrafterStats
from gnusnode.swarm.protocol import wire
from gnusnode.swarm.protocol.network import StreamProtocol
from gnusnode.swarm.protocol.wire import Count, Name

T = TypeVar("T")

ROUTE = StreamProtocol(
    "route/2", max_bytes=2_000_000, max_streams=32, per_minute=3000, outlasts_reload=True
)
KEEP_ALIVE_S = 2.0
MAX_TOKENS = 32_768
MAX_TEXT = 500

Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Id = Annotated[str, Meta(max_length=128)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[int, Meta(ge=0, lt=2**32)]
SignedMs = Annotated[float, Meta(gt=-(2**32), lt=2**32)]


class Unsupported(Unavailable):
    """A job or an answer that this protocol cannot carry. No peer is penalized for it."""


class Wire(msgspec.Struct, frozen=True, omit_defaults=True):
    """Defaults are left out, since a peer may refuse nil for a key that is optional."""


class WireMessage(Wire, frozen=True):
    role: Name
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str = ""


class WireOptions(Wire, frozen=True):
    speculation: Name | None = None
    drafters: tuple[Name, ...] | None = None
    learn: bool = True
    role: Name | None = None
    verify: tuple[Name, ...] | None = None
    on_failure: Name = "report"
    specialist: Text | bool | None = None
    min_confidence: Probability | None = None


class WireJob(Wire, frozen=True):
    id: Id
    sampling: SamplingParams
    messages: tuple[WireMessage, ...] = ()
    prompt: str | tuple[int, ...] | None = None
    tools: Annotated[tuple[Tool, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: Name = "auto"
    named_tool: str | None = None
    parallel_tool_calls: bool | None = True
    schema: Json | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: Annotated[tuple[Stop, ...], Meta(max_length=MAX_STOPS)] = ()
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    prediction: str = ""
    stream: bool = False
    tenant: Id = "default"
    options: WireOptions = WireOptions()
    resume: Annotated[tuple[int, ...], Meta(max_length=MAX_TOKENS)] = ()
    model: str | None = None
    reasoning_effort: Name | None = None
    template_args: Json = msgspec.field(default_factory=dict)


@dataclass(frozen=True)
class RouteRequest:
    """The requester's only frame. It hangs up by closing the stream."""

    job: WireJob
    fingerprint: Name  # of the model that the requester chose this peer for

    def __post_init__(self) -> None:
        _check_job(self.job)


class WireToken(Wire, frozen=True):
    id: Annotated[int, Meta(ge=0, lt=2**31)]
    piece: bytes
    drafter: Name | None
    logprob: float | None = None
    top: Annotated[tuple[tuple[bytes, float], ...], Meta(max_length=MAX_TOP_LOGPROBS)] = ()

    def __post_init__(self) -> None:
        logprobs = [self.logprob or 0, *(logprob for _, logprob in self.top)]
        _require(all(map(math.isfinite, logprobs)), "a log-probability that is not finite")


class WireDelta(Wire, frozen=True):
    content: str
    calls: tuple[CallDelta, ...]
    tokens: tuple[WireToken, ...]
    reasoning: str = ""


class WireStats(Wire, frozen=True):
    tokens: Amount
    passes: Amount
    by_drafter: dict[Name, DrafterStats]
    by_position: Annotated[tuple[tuple[Amount, Amount], ...], Meta(max_length=64)]
    priced_ms: SignedMs
    plain_ms: SignedMs
    shared: Amount = 0


class WireSpecialist(Wire, frozen=True):
    name: Name
    version: Count
    hash: Name


class WireAlternative(Wire, frozen=True):
    field: Text
    value: Text
    confidence: Probability

    def __post_init__(self) -> None:
        _require(self.value[:1] not in "[{", "an alternative that is no label")
        msgspec.json.decode(self.value)  # The client is sent what it spells.


class WireAnswer(Wire, frozen=True):
    """An answer's figures. `content`, `calls` and `tokens` are empty: the deltas carried them."""

    content: str
    calls: tuple[ToolCall, ...]
    finish_reason: Name
    tokens: tuple[WireToken, ...]
    prompt_tokens: Amount
    cached_tokens: Amount
    prediction: tuple[Amount, Amount]
    timings: Timings
    account: WireStats
    shadow: WireStats | None
    role: Name
    family: Name
    verdicts: dict[Name, Verdict]
    repairs: Amount
    policy_hash: Name
    node: Name
    specialist: WireSpecialist | None = None
    confidence: Probability | None = None
    alternatives: tuple[WireAlternative, ...] = ()


@dataclass(frozen=True)
class Refusal:
    cause: Name  # busy, quota, unable or bad_request. Any other is read as unable
    message: Text
    code: Name | None = None  # of a bad request, for the client


@dataclass(frozen=True)
class RouteReply:
    """More of the answer, and perhaps its end. An empty one is a keep-alive."""

    deltas: tuple[WireDelta, ...] = ()
    done: WireAnswer | None = None
    refusal: Refusal | None = None

    def __post_init__(self) -> None:
        _require(self.done is None or self.refusal is None, "both done and refused")
        if self.done is not None:
            _check_answer(self.done)


def to_request(job: Job, fingerprint: str) -> RouteRequest:
    """Raises `Unsupported` unless the server would read the frame as this same job."""
    try:
        sent = msgspec.convert(job, WireJob, from_attributes=True)
        request = RouteRequest(sent, fingerprint)
        # Half a frame, to leave room for `resume`.
        unresumed = RouteRequest(structs.replace(sent, resume=()), fingerprint)
        wire.decode(wire.encode(unresumed), RouteRequest, ROUTE.max_bytes // 2)
    except (wire.BadPeer, msgspec.ValidationError, ValueError, OverflowError, RecursionError):
        raise Unsupported("The request is beyond the peer protocol's limits.") from None
    read = from_request(request)
    job = replace(job, options=replace(job.options, drafters=read.options.drafters, route=None))
    for field in fields(job):
        if getattr(job, field.name) != getattr(read, field.name):
            raise Unsupported(f"The peer protocol cannot carry this request's `{field.name}`.")
    return request


def from_request(request: RouteRequest) -> Job:
    job, options = request.job, request.job.options
    if len(job.messages) > MAX_MESSAGES:
        raise Unsupported(f"A job may have at most {MAX_MESSAGES} messages.")
    named = DRAFTERS if options.drafters is None else options.drafters
    drafters = tuple(name for name in DRAFTERS if name in named)
    options = structs.replace(
        options,
        speculation=options.speculation if options.speculation in get_args(Speculation) else None,
        drafters=None if drafters == DRAFTERS else drafters,  # all of them is the policy's choice
    )
    return _read(structs.replace(job, options=options), Job)


def to_delta(delta: Delta) -> WireDelta:
    return msgspec.convert(delta, WireDelta, from_attributes=True)


def from_delta(delta: WireDelta) -> Delta:
    tokens = tuple(
        each if each.drafter in DRAFTERS else structs.replace(each, drafter=None)
        for each in delta.tokens
    )
    return _read(structs.replace(delta, tokens=tokens), Delta)


def to_done(answer: Answer) -> WireAnswer:
    figures = replace(answer, content="", calls=(), tokens=())
    return msgspec.convert(figures, WireAnswer, from_attributes=True)


def from_done(done: WireAnswer) -> Answer:
    known = structs.replace(
        done,
        account=_of_known_drafters(done.account),
        shadow=done.shadow and _of_known_drafters(done.shadow),
        role=done.role if done.role in ROLES else "primary_draft",  # requesters ignore it
        verdicts={name: each for name, each in done.verdicts.items() if name in VERIFIERS},
    )
    return _read(known, Answer)


def _read(received: Wire, kind: type[T]) -> T:
    try:
        return msgspec.convert(received, kind, from_attributes=True)
    except msgspec.ValidationError as error:
        raise Unsupported(f"The peer protocol has a name that is unknown here: {error}.") from None


def _of_known_drafters(stats: WireStats) -> WireStats:
    known = {name: each for name, each in stats.by_drafter.items() if name in DRAFTERS}
    return structs.replace(stats, by_drafter=known)


def _check_job(job: WireJob) -> None:
    names = [tool.name for tool in job.tools]
    _require(bool(job.messages) != (job.prompt is not None), "both messages and prompt, or neither")
    _require(len(set(names)) == len(names), "repeated tools")
    _require(all(re.fullmatch(TOOL_NAME, name) for name in names), "a bad tool name")
    _require(job.tool_choice != "named" or job.named_tool in names, "an unknown named tool")
    _require(job.tool_choice != "required" or bool(names), "a call required, but no tools")
    _require(_in_range(job.sampling), "sampling out of range")
    try:
        parameters = [tool.parameters for tool in job.tools]
        json.dumps([job.schema, parameters, job.template_args], allow_nan=False)
    except (TypeError, RecursionError):
        raise ValueError("a schema that is not JSON") from None


def _in_range(sampling: SamplingParams) -> bool:
    return (
        0 <= sampling.temperature <= MAX_TEMPERATURE
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
        and sampling.top_k >= 0
        and abs(sampling.frequency_penalty) <= MAX_PENALTY
        and abs(sampling.presence_penalty) <= MAX_PENALTY
        and 0 < sampling.repeat_penalty <= MAX_REPEAT_PENALTY
        and -1 <= sampling.repeat_last_n < 2**31
        and len(sampling.logit_bias) <= MAX_BIASES
        and all(abs(bias) <= MAX_BIAS for _, bias in sampling.logit_bias)
    )


def _check_answer(answer: WireAnswer) -> None:
    """Its figures reach this node's responses and metrics."""
    _require(not (answer.content or answer.calls or answer.tokens), "text outside the deltas")
    _require(all(len(each.detail) <= MAX_TEXT for each in answer.verdicts.values()), "long detail")
    amounts = [*astuple(answer.timings), *(each.ms for each in answer.verdicts.values())]
    for account in filter(None, (answer.account, answer.shadow)):
        for stats in account.by_drafter.values():
            amounts += [stats.proposed, stats.scheduled, stats.accepted, abs(stats.saved_ms)]
    _require(all(0 <= amount < 2**32 for amount in amounts), "a figure out of range")


def _require(holds: bool, error: str) -> None:
    if not holds:
        raise ValueError(error)
