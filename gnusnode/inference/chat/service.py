"""The local `Answerer`: choose the role and the specialist, write, verify, repair."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial

import trio

from gnusnode.base.constants import Role
from gnusnode.base.errors import BadRequest, Busy, Forbidden
from gnusnode.base.tenants import Tenant
from gnusnode.inference.chat import repair
from gnusnode.inference.chat.attempt import Attempt, JobContext, attempt
from gnusnode.inference.chat.job import Answer, Delta, Job
from gnusnode.inference.chat.prompt.length import GrammarTrial
from gnusnode.inference.chat.prompt.scope import conversation_of
from gnusnode.inference.chat.roles import role_of, verifiers_of
from gnusnode.inference.chat.specialist import ChosenSpecialist, Specialists
from gnusnode.inference.chat.verification import (
    Answering,
    Judge,
    StreamHoldback,
    VerificationResult,
    VerifierRunner,
)
from gnusnode.inference.engine.engine import Engine
from gnusnode.inference.verifiers.settings import VerifySettings
from gnusnode.inference.verifiers.verifier import CheckResult


class ChatService:
    """Answers jobs with this node's engine."""

    def __init__(
        self,
        engine: Engine,
        tenants: Mapping[str, Tenant],
        settings: VerifySettings,
        node: str,
        *,
        specialists: Specialists | None = None,
        judge_model: Answering | None = None,
        judge_peer: Answering | None = None,
    ) -> None:
        """`verifier_elm` asks `judge_peer`, else `judge_model`, else this service itself."""
        self.engine = engine
        self.roles = settings.roles
        self.judge = Judge(judge_model or partial(self._answer, role="verifier"), judge_peer)
        self.verifier_runner = VerifierRunner(settings, self.judge)
        self._trial = GrammarTrial(self.verifier_runner.checker)
        self._specialists = specialists
        self._tenants = tenants
        self._retries = settings.retries
        self._node = node

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self.verifier_runner.run(task_status)

    def assign(self, job: Job) -> Job:
        return self._specialists.assign(job) if self._specialists else job

    def pin(self, job: Job) -> Job:
        """The job with the choice of specialist written in, so that a peer uses the same file."""
        chosen = self._choose(job)
        pinned = f"{chosen.id.name}@{chosen.id.hash}" if chosen else False
        return replace(job, model=None, options=replace(job.options, specialist=pinned))

    def _choose(self, job: Job) -> ChosenSpecialist | None:
        return self._specialists.choose(job) if self._specialists else None

    @asynccontextmanager
    async def answer(self, job: Job) -> AsyncIterator[AsyncIterator[Delta | Answer]]:
        specialist = self._choose(job)
        job = specialist.job if specialist else job
        if (role := role_of(job)) not in self.roles:
            raise BadRequest(
                f"This request has the role {role}, and this node serves only: "
                f"{', '.join(self.roles) or 'none'}. Name one of these, or route it to the swarm.",
                param="gnus.role",
                code="role_not_served",
            )
        async with self._answer(job, role, specialist) as events:
            yield events

    @asynccontextmanager
    async def _answer(
        self, job: Job, role: Role, specialist: ChosenSpecialist | None = None
    ) -> AsyncIterator[AsyncIterator[Delta | Answer]]:
        if job.tenant not in self._tenants:
            raise Forbidden(f"This node has no tenant {job.tenant!r}.", param="gnus.tenant")
        tenant = self._tenants[job.tenant]
        conversation = conversation_of(job, tenant)
        verifiers = verifiers_of(job, role)
        context = JobContext(tenant, role, verifiers, conversation, self._node, specialist)
        # A new version may be installed while the job runs.
        with self.engine.using(specialist.adapter if specialist else None):
            async with (
                attempt(self.engine, self._trial, job, context) as first,
                aclosing(self._events(job, context, first)) as events,
            ):
                yield events

    async def _events(
        self, job: Job, context: JobContext, first: Attempt
    ) -> AsyncGenerator[Delta | Answer, None]:
        if set(context.verifiers) - {"verifier_elm"}:
            await self.verifier_runner.checker.warm()
        holdback = StreamHoldback(job, context.verifiers)
        async with aclosing(first.deltas()) as deltas:
            if job.resume:
                holdback.skip(await anext(deltas))
            async for delta in deltas:
                if holdback.admits(delta):
                    yield delta
        written = first.answer()
        checked = await self.verifier_runner.review(job, written, context.verifiers)
        first.conclude(checked.passes)
        if job.options.on_failure == "repair":
            checked = await self._repair(job, context, checked)
        final = checked.settle(job)
        for delta in holdback.rest(written, final):
            yield delta
        yield final

    async def _repair(
        self, job: Job, context: JobContext, original: VerificationResult
    ) -> VerificationResult:
        """The first repair that passes, else the original. Either says how many were tried."""
        checked, repairs = original, 0
        if (failure := repair.repairable(checked)) is None:
            return original
        if mended := await repair.mend(job, checked.answer, failure, self.verifier_runner.checker):
            checked = await self.verifier_runner.review(job, mended, context.verifiers)
            repairs = 1
        for number in range(1, self._retries + 1):
            if (failure := repair.repairable(checked)) is None:
                break
            try:
                checked = await self._retry(job, context, checked.answer, failure, number)
            except (BadRequest, Busy):  # no room left in the context, or in the queue
                break
            repairs += 1
        best = original if checked.failures else checked
        return replace(best, answer=replace(best.answer, repairs=repairs))

    async def _retry(
        self, job: Job, context: JobContext, failed: Answer, failure: CheckResult, number: int
    ) -> VerificationResult:
        asked = repair.retry(job, failed, failure, number)
        anchors = (repair.correction(failure),)
        async with attempt(self.engine, self._trial, asked, context, anchors) as again:
            async for _ in again.deltas():
                pass
            checked = await self.verifier_runner.review(job, again.answer(), context.verifiers)
            again.conclude(checked.passes)  # the graph files no correction unless all have passed
        return checked
