"""What travels on `/gnus/route/1`, and what makes it well formed. See protocols/routing.md."""

import json
import math
import re
from dataclasses import astuple, dataclass
from typing import Annotated, Literal

from msgspec import Meta

from gnusnode.chat.job import Answer, Delta, Job
from gnusnode.engine.request import SamplingParams, Token
from gnusnode.swarm.protocol.network import StreamProtocol
from gnusnode.swarm.protocol.wire import Name

ROUTE = StreamProtocol(
    "route/1", max_bytes=2_000_000, timeout_s=10, max_streams=32, per_minute=3000
)
KEEP_ALIVE_S = 2.0

MAX_TOKENS = 32_768
MAX_TOP = 20
MAX_TEXT = 500


@dataclass(frozen=True)
class Ask:
    """The requester's only frame. It hangs up by closing the stream."""

    job: Job
    fingerprint: Name  # of the model that the requester chose this peer for

    def __post_init__(self) -> None:
        _check_job(self.job)


@dataclass(frozen=True)
class Refusal:
    cause: Literal["busy", "quota", "unable", "bad_request"]
    message: Annotated[str, Meta(max_length=MAX_TEXT)]
    code: Name | None = None  # of a bad request, for the client


@dataclass(frozen=True)
class Reply:
    """More of the answer, and perhaps its end. Empty, it says that the peer is still at work."""

    deltas: tuple[Delta, ...] = ()
    done: Answer | None = None  # without content, calls and tokens: those are the deltas'
    refusal: Refusal | None = None

    def __post_init__(self) -> None:
        _require(self.done is None or self.refusal is None, "both done and refused")
        tokens = (token for delta in self.deltas for token in delta.tokens)
        _require(all(map(_sound, tokens)), "a token out of range")
        if self.done is not None:
            _check_answer(self.done)


def _check_job(job: Job) -> None:
    names = [tool.name for tool in job.tools]
    _require(bool(job.messages) != (job.prompt is not None), "both messages and prompt, or neither")
    _require(len(job.id) <= 128 and len(job.tenant) <= 128, "a long id or tenant")
    _require(len(names) <= 128 and len(set(names)) == len(names), "too many tools, or twins")
    _require(all(re.fullmatch(r"[\w.:/-]{1,128}", name) for name in names), "a bad tool name")
    _require(job.tool_choice != "named" or job.named_tool in names, "an unknown named tool")
    _require(job.tool_choice != "required" or bool(names), "a call required, but no tools")
    _require(job.max_tokens is None or job.max_tokens >= 1, "max_tokens below 1")
    _require(0 <= (job.top_logprobs or 0) <= MAX_TOP, "top_logprobs out of range")
    _require(len(job.stop) <= 16 and all(len(stop) <= 256 for stop in job.stop), "stop too long")
    _require(len(job.resume) <= MAX_TOKENS, "resume too long")
    _require(_in_range(job.sampling), "sampling out of range")
    try:
        json.dumps([job.schema, [tool.parameters for tool in job.tools]], allow_nan=False)
    except (TypeError, RecursionError):
        raise ValueError("a schema that is not JSON") from None


def _in_range(sampling: SamplingParams) -> bool:
    return (
        0 <= sampling.temperature <= 2
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
        and sampling.top_k >= 0
        and abs(sampling.frequency_penalty) <= 2
        and abs(sampling.presence_penalty) <= 2
        and len(sampling.logit_bias) <= 1024
        and all(abs(bias) <= 100 for _, bias in sampling.logit_bias)
    )


def _sound(token: Token) -> bool:
    logprobs = [token.logprob or 0, *(logprob for _, logprob in token.top)]
    return 0 <= token.id < 2**31 and len(token.top) <= MAX_TOP and all(map(math.isfinite, logprobs))


def _check_answer(answer: Answer) -> None:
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
        for tally in account.by_drafter.values():
            amounts += [tally.proposed, tally.scheduled, tally.accepted, abs(tally.saved_ms)]
    _require(all(0 <= amount < 2**32 for amount in amounts), "a figure out of range")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
