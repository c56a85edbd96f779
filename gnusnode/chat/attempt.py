"""One try at a job: run the model, and read what it writes as content and tool calls."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

import trio

from gnusnode.chat.job import Answer, Delta, Job
from gnusnode.chat.prompt.anchors import anchors_for
from gnusnode.chat.prompt.builder import PreparedRequest, prepare
from gnusnode.constants import Role, VerifierName
from gnusnode.engine.engine import Engine
from gnusnode.engine.stream import GenerationStream
from gnusnode.tenants import Tenant
from gnusnode.vtg.types import Anchor


@dataclass(frozen=True)
class JobContext:
    """What all tries at one job share."""

    tenant: Tenant
    role: Role
    verifiers: tuple[VerifierName, ...]
    conversation: str  # a retry's prompt differs, but must not count as a second conversation
    node: str


class Attempt:
    """A running generation, read as deltas and then as an answer."""

    def __init__(
        self, context: JobContext, prepared: PreparedRequest, generation: GenerationStream
    ) -> None:
        self.conclude = generation.conclude
        self._context = context
        self._request = prepared.request
        self._generation = generation
        self._parser = prepared.reader()

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        async for chunk in self._generation:
            yield Delta(*self._parser.feed(chunk.text), chunk.tokens)
        if held := self._parser.finish():
            yield Delta(held, (), ())

    def answer(self) -> Answer:
        """Once the deltas have ended. It has no verdicts yet."""
        completion, calls = self._generation.completion, tuple(self._parser.calls)
        return Answer(
            content=self._parser.content,
            calls=calls,
            finish_reason="tool_calls"
            if calls and completion.reason == "stop"
            else completion.reason,
            tokens=completion.tokens,
            prompt_tokens=len(self._request.prompt),
            cached_tokens=completion.cached_tokens,
            prediction=completion.prediction,
            timings=completion.timings,
            account=completion.account,
            shadow=completion.shadow,
            role=self._context.role,
            family=self._request.topic.family,
            verdicts={},
            repairs=0,
            policy_hash=completion.policy_hash,
            node=self._context.node,
        )


@asynccontextmanager
async def attempt(
    engine: Engine, job: Job, context: JobContext, anchors: tuple[Anchor, ...] = ()
) -> AsyncIterator[Attempt]:
    role, verifier = context.role, next(iter(context.verifiers), None)
    anchors += tuple(anchors_for(job, role))
    prepared = await trio.to_thread.run_sync(
        partial(
            prepare,
            job,
            engine.model,
            context.tenant,
            role=role,
            verifier=verifier,
            anchors=anchors,
        )
    )
    request = replace(prepared.request, conversation=context.conversation)
    async with engine.generate(request) as generation:
        yield Attempt(context, prepared, generation)
