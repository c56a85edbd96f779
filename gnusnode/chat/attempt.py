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
    conversation: str  # a retry's prompt differs, but must not count as a second witness
    node: str


class Attempt:
    def __init__(
        self, assignment: JobContext, prepared: PreparedRequest, generation: GenerationStream
    ) -> None:
        self.conclude = generation.conclude
        self._assignment = assignment
        self._request = prepared.request
        self._generation = generation
        self._reader = prepared.reader()

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        async for piece in self._generation:
            yield Delta(*self._reader.feed(piece.text), piece.tokens)
        if held := self._reader.finish():
            yield Delta(held, (), ())

    def answer(self) -> Answer:
        """Once the deltas have ended. It has no verdicts yet."""
        completion, calls = self._generation.completion, tuple(self._reader.calls)
        return Answer(
            content=self._reader.content,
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
            role=self._assignment.role,
            family=self._request.topic.family,
            verdicts={},
            repairs=0,
            policy_hash=completion.policy_hash,
            node=self._assignment.node,
        )


@asynccontextmanager
async def attempt(
    engine: Engine, job: Job, assignment: JobContext, anchors: tuple[Anchor, ...] = ()
) -> AsyncIterator[Attempt]:
    role, verifier = assignment.role, next(iter(assignment.verifiers), None)
    anchors += tuple(anchors_for(job, role))
    prepared = await trio.to_thread.run_sync(
        partial(
            prepare,
            job,
            engine.model,
            assignment.tenant,
            role=role,
            verifier=verifier,
            anchors=anchors,
        )
    )
    request = replace(prepared.request, conversation=assignment.conversation)
    async with engine.generate(request) as generation:
        yield Attempt(assignment, prepared, generation)
