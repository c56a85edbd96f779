"""One try at a job: run the model, and read what it writes as reasoning, content and tool calls.

Some answers take two generations. If the first only repeats calls that have been answered, or only
says that no tool is needed, the second is made without those tools. The client sees one answer.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

import trio

from gnusnode.base.constants import Json, Role, VerifierName
from gnusnode.base.tenants import Tenant
from gnusnode.inference.chat.job import Answer, CallDelta, Delta, Job
from gnusnode.inference.chat.prompt.answer_reader import joined
from gnusnode.inference.chat.prompt.builder import PreparedRequest, prepare
from gnusnode.inference.chat.prompt.length import GrammarTrial
from gnusnode.inference.chat.prompt.scope import anchors_for
from gnusnode.inference.chat.specialist import ChosenSpecialist, RatingGuide
from gnusnode.inference.engine.engine import Engine
from gnusnode.inference.engine.request import GenerationStream, Verdicts
from gnusnode.inference.model.messages import ToolCall
from gnusnode.inference.vtg.types import Anchor

Started = tuple[PreparedRequest, GenerationStream, RatingGuide | None]
# Starts a generation without the named tools, from the tokens that the client already has.
Start = Callable[[frozenset[str], tuple[int, ...]], Awaitable[Started]]


@dataclass(frozen=True)
class JobContext:
    """What all tries at one job share."""

    tenant: Tenant
    role: Role
    verifiers: tuple[VerifierName, ...]
    conversation: str  # a retry's prompt differs, but must not count as a second conversation
    node: str
    specialist: ChosenSpecialist | None = None  # that answers in place of the bare model


class Attempt:
    """A running generation, read as deltas and then as an answer."""

    def __init__(
        self,
        job: Job,
        context: JobContext,
        started: Started,
        start: Start,
    ) -> None:
        self._job = job
        self._context = context
        self._prepared, self._generation, self._guide = started
        self._start = start
        self._sent: list[Delta] = []
        self._held: list[Delta] = []  # that a second generation would replace
        self._lost_ms = 0.0  # in a first generation that was replaced

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        async for delta in self._read():
            yield delta
        if withheld := self._tools_to_withhold():
            timings = self._generation.completion.timings
            self._lost_ms = timings.queue_ms + timings.prompt_ms + timings.decode_ms
            resume = tuple(token.id for token in joined(self._sent).tokens)
            self._prepared, self._generation, self._guide = await self._start(withheld, resume)
            async for delta in self._read(already_sent=bool(resume)):
                yield delta
        elif self._held:
            rest = joined(self._held)
            yield self._send([replace(rest, calls=self._new_calls(rest.calls) or rest.calls)])

    def answer(self) -> Answer:
        """Once the deltas have ended. It has no verdicts yet."""
        completion, whole = self._generation.completion, joined(self._sent)
        request, timings = self._prepared.request, completion.timings
        called = whole.calls and completion.reason == "stop"
        answer = Answer(
            content=whole.content,
            reasoning=whole.reasoning,
            calls=tuple(map(_as_call, whole.calls)),
            finish_reason="tool_calls" if called else completion.reason,
            tokens=whole.tokens,
            prompt_tokens=len(request.prompt),
            cached_tokens=completion.cached_tokens,
            prediction=completion.prediction,
            timings=replace(timings, prompt_ms=timings.prompt_ms + self._lost_ms),
            account=completion.account,
            shadow=completion.shadow,
            role=self._context.role,
            family=request.topic.family,
            verdicts={},
            repairs=0,
            policy_hash=completion.policy_hash,
            node=self._context.node,
            logprob=completion.logprob,
        )
        specialist = self._context.specialist
        return specialist.attribute(answer, self._guide) if specialist else answer

    def conclude(self, verdicts: Verdicts) -> None:
        self._generation.conclude(verdicts)

    async def _read(self, *, already_sent: bool = False) -> AsyncGenerator[Delta, None]:
        """The deltas that are sure to stand. A resumed generation starts with what was given."""
        reader, self._held = self._prepared.reader(), []
        resumed = bool(self._prepared.request.resume)
        async for chunk in self._generation:
            deltas = [reader.read(token) for token in chunk.tokens]
            if not (resumed and already_sent):
                self._held += deltas
                if sure := len(self._held) if resumed else self._sure_to_stand():
                    sure_deltas, self._held = self._held[:sure], self._held[sure:]
                    yield self._send(sure_deltas)
            resumed = False
        if (last := reader.finish()).content or last.reasoning:
            self._held, sure_deltas = [], [*self._held, last]
            yield self._send(sure_deltas)

    def _sure_to_stand(self) -> int:
        """How many of the held deltas no second generation can replace."""
        if self._prepared.answered:
            words = (i for i, delta in enumerate(self._held, 1) if delta.content or delta.reasoning)
            calls = (i for i, delta in enumerate(self._held) if delta.calls)
            return min(max(words, default=0), next(calls, len(self._held)))
        undecided = self._prepared.constraints.ends_at_lead and not self._sent
        return 0 if undecided and not any(delta.calls for delta in self._held) else len(self._held)

    def _tools_to_withhold(self) -> frozenset[str]:
        """None, unless this generation is to be replaced."""
        constraints, calls = self._prepared.constraints, joined(self._held).calls
        declined = constraints.ends_at_lead and not self._sent and not calls
        if not declined and (not calls or self._new_calls(calls)):
            return frozenset()
        if not constraints.must_call:
            return frozenset(tool.name for tool in self._job.tools)
        repeated = frozenset(call.name or "" for call in calls)
        return repeated if constraints.parameters.keys() - repeated else frozenset()

    def _new_calls(self, calls: Iterable[CallDelta]) -> tuple[CallDelta, ...]:
        new = (call for call in calls if not _repeats(_as_call(call), self._prepared.answered))
        return tuple(replace(call, index=index) for index, call in enumerate(new))

    def _send(self, deltas: list[Delta]) -> Delta:
        delta, specialist = joined(deltas), self._context.specialist
        if specialist and delta.calls and specialist.tools != specialist.job.tools:
            so_far = {call.index: call for call in joined([*self._sent, delta]).calls}
            calls = tuple(specialist.padded(part, so_far[part.index]) for part in delta.calls)
            delta = replace(delta, calls=calls)
        self._sent.append(delta)
        return delta


def _as_call(whole: CallDelta) -> ToolCall:
    return ToolCall(whole.id or "", whole.name or "", whole.arguments)


def _repeats(call: ToolCall, earlier: Iterable[ToolCall]) -> bool:
    """Whether the call is one of these, however its arguments are ordered or spaced."""
    arguments = _given(call)
    return any(each.name == call.name and _given(each) == arguments for each in earlier)


def _given(call: ToolCall) -> Json:
    return {name: value for name, value in call.parsed_arguments().items() if value is not None}


@asynccontextmanager
async def attempt(
    engine: Engine,
    trial: GrammarTrial,
    job: Job,
    context: JobContext,
    anchors: tuple[Anchor, ...] = (),
) -> AsyncIterator[Attempt]:
    specialist = context.specialist
    if specialist:
        job = replace(job, tools=specialist.tools)
    build = partial(
        prepare,
        model=engine.model,
        tenant=context.tenant,
        role=context.role,
        conversation=context.conversation,
        verifier=next(iter(context.verifiers), None),
        anchors=anchors + anchors_for(job, context.role),
        omit=specialist.omitted if specialist else None,
    )

    async def start(withheld: frozenset[str], resume: tuple[int, ...]) -> Started:
        prepared = await trio.to_thread.run_sync(
            partial(build, replace(job, resume=resume), withheld=withheld)
        )
        await trial.check(job, prepared.request.grammar)
        request, guide = prepared.request, None
        if specialist and specialist.open_guide:
            guide = await trio.to_thread.run_sync(
                specialist.open_guide, job, prepared, engine.model
            )
        if specialist:
            topic = replace(request.topic, specialist=specialist.id.hash)
            request = replace(
                request, topic=topic, adapter=specialist.adapter, guide=guide, score=True
            )
        return prepared, await generations.enter_async_context(engine.generate(request)), guide

    async with AsyncExitStack() as generations:
        yield Attempt(job, context, await start(frozenset(), job.resume), start)
