"""Between the node's jobs and answers, and the frames of routing. No I/O.

Fields are copied by name. A field that the wire lacks is left out on the way there and takes its
default on the way back, so a job that sets one fails the round trip and is not routed.

Names outside the protocol's lists get the same treatment in both directions. One that cannot
change the answer is dropped, and any other raises `Unsupported`.
"""

from collections.abc import Collection, Iterable
from dataclasses import MISSING, Field, fields, is_dataclass, replace
from typing import Any, TypeVar

import msgspec

from gnusnode.chat.job import MAX_MESSAGES, Answer, Delta, Job, JobOptions
from gnusnode.errors import Unavailable
from gnusnode.swarm.protocol import wire
from gnusnode.swarm.routing import messages
from gnusnode.swarm.routing.messages import Ask, Done, Options, WireDelta, WireJob, WireStats

T = TypeVar("T")

_SECOND_VERSION = {
    field.name
    for kind in vars(messages).values()
    if is_dataclass(kind)
    for field in fields(kind)
    if field.default is msgspec.UNSET
}


class Unsupported(Unavailable):
    """A job or an answer that this protocol cannot carry. No peer is penalized for it."""


def to_ask(job: Job, fingerprint: str, *, first_version: bool = False) -> Ask:
    """Raises `Unsupported` unless the server would read the frame as this same job."""
    if first_version:
        job = _as_released(job)
    picked = job.options.drafters
    named = [name for name in messages.DRAFTERS if picked is None or name in picked]
    try:
        options = _known_hints(_copy(job.options, Options, drafters=named))
        ask = Ask(_copy(job, WireJob, first_version, options=options), fingerprint)
        # Half a frame, to leave room for `resume`.
        unresumed = replace(ask, job=replace(ask.job, resume=()))
        wire.decode(wire.encode(unresumed), Ask, messages.ROUTE.max_bytes // 2)
    except (wire.BadPeer, msgspec.ValidationError, ValueError, OverflowError, RecursionError):
        raise Unsupported("The request is beyond the peer protocol's limits.") from None
    read = from_ask(ask)
    hints = {name: getattr(read.options, name) for name in ("speculation", "drafters", "route")}
    job = replace(job, options=replace(job.options, **hints))
    for name in (field.name for field in fields(job)):
        if getattr(job, name) != getattr(read, name):
            raise Unsupported(f"The peer's protocol cannot carry this request's `{name}`.")
    return ask


def answered_as_released(job: Job, model_thinks: bool) -> bool:
    """Whether release 0.1.0 builds the job's prompt and reads its answer as this one does."""
    uses_tools = job.tools or any(each.role == "tool" or each.tool_calls for each in job.messages)
    continues = job.messages and job.messages[-1].role == "assistant"
    return not (model_thinks or uses_tools or continues or job.schema is not None)


def _as_released(job: Job) -> Job:
    """Release 0.1.0 has only the bare model, and by default makes one call."""
    options = replace(job.options, specialist=job.options.specialist or None)
    return replace(
        job, model=None, parallel_tool_calls=bool(job.parallel_tool_calls), options=options
    )


def from_ask(ask: Ask) -> Job:
    job, options = ask.job, ask.job.options
    _require_known("role", [options.role] if options.role is not None else [], messages.ROLES)
    _require_known("verifier", options.verify or (), messages.VERIFIERS)
    _require_known("on_failure", [options.on_failure], messages.FAILURE_MODES)
    _require_known("tool_choice", [job.tool_choice], messages.TOOL_CHOICES)
    _require_known("message role", (each.role for each in job.messages), messages.MESSAGE_ROLES)
    if len(job.messages) > MAX_MESSAGES:
        raise Unsupported(f"A job may have at most {MAX_MESSAGES} messages.")
    options = _known_hints(options)
    # The wire cannot tell "all six" from "the policy's choice", which is by far the commoner.
    named = None if set(options.drafters) == set(messages.DRAFTERS) else options.drafters
    return _copy(job, Job, options=_copy(options, JobOptions, drafters=named))


def to_delta(delta: Delta) -> WireDelta:
    return _known_delta(_copy(delta, WireDelta))


def from_delta(delta: WireDelta) -> Delta:
    return _copy(_known_delta(delta), Delta)


def to_done(answer: Answer) -> Done:
    return _known_done(_copy(replace(answer, content="", reasoning="", calls=(), tokens=()), Done))


def from_done(done: Done) -> Answer:
    return _copy(_known_done(done), Answer)


def _copy(source: Any, kind: type[T], first_version: bool = False, **changes: Any) -> T:
    return msgspec.convert(
        _plain(replace(source, **changes), first_version), kind, from_attributes=True
    )


def _plain(value: Any, first_version: bool) -> Any:
    """Dataclasses as dicts. A field of version 2 is left out if it has its default."""
    if isinstance(value, tuple):
        return [_plain(item, first_version) for item in value]
    if not is_dataclass(value):
        return value
    items = ((field, getattr(value, field.name)) for field in fields(value))
    return {
        field.name: _plain(item, first_version)
        for field, item in items
        if field.name not in _SECOND_VERSION or not (first_version or item == _default(field))
    }


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise Unsupported(f"The peer protocol has no {what} named {name!r}.")


def _known_hints(options: Options) -> Options:
    """Speculation changes only an answer's speed, and a server ignores `route`."""
    speculation = options.speculation
    return replace(
        options,
        speculation=speculation if speculation in messages.SPECULATION_MODES else None,
        drafters=tuple(name for name in options.drafters if name in messages.DRAFTERS),
        route=options.route if options.route in messages.ROUTES else None,
    )


def _known_delta(delta: WireDelta) -> WireDelta:
    known = (None, *messages.DRAFTERS)
    tokens = (
        each if each.drafter in known else replace(each, drafter=None) for each in delta.tokens
    )
    return replace(delta, tokens=tuple(tokens))


def _known_done(done: Done) -> Done:
    _require_known("finish_reason", [done.finish_reason], messages.FINISH_REASONS)
    return replace(
        done,
        account=_known_stats(done.account),
        shadow=done.shadow and _known_stats(done.shadow),
        role=done.role if done.role in messages.ROLES else "primary_draft",  # requesters ignore it
        verdicts=_only(messages.VERIFIERS, done.verdicts),
    )


def _known_stats(stats: WireStats) -> WireStats:
    return replace(stats, by_drafter=_only(messages.DRAFTERS, stats.by_drafter))


def _only(names: Collection[str], by_name: dict[str, T]) -> dict[str, T]:
    return {name: value for name, value in by_name.items() if name in names}
