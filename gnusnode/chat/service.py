"""The local `Answerer`: infer the role, write, verify, repair, and let the engine learn."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import trio

from gnusnode.chat.attempt import Attempt, JobContext, attempt
from gnusnode.chat.job import Answer, Delta, Job
from gnusnode.chat.prompt.builder import conversation_of
from gnusnode.chat.roles import role_of, verifiers_of
from gnusnode.chat.verification import repair
from gnusnode.chat.verification.holdback import StreamHoldback
from gnusnode.chat.verification.judge import Judge
from gnusnode.chat.verification.runner import VerificationResult, VerifierRunner
from gnusnode.constants import Role
from gnusnode.engine.engine import Engine
from gnusnode.errors import BadRequest, Busy, Forbidden
from gnusnode.tenants import Tenant
from gnusnode.verifiers.settings import VerifySettings
from gnusnode.verifiers.verifier import CheckResult
from gnusnode.verifiers.verifier_elm import VerifierElm


class ChatService:
    def __init__(
        self, engine: Engine, tenants: Mapping[str, Tenant], settings: VerifySettings, node: str
    ) -> None:
        self.roles = settings.roles
        self.judge = Judge(lambda job: self._answer(job, "verifier"))  # whichever roles it serves
        self.verifier_runner = VerifierRunner(settings)
        self.verifier_runner.verifiers["verifier_elm"] = VerifierElm(
            self.judge, settings.judge_threshold
        )
        self.engine = engine
        self.tenants = tenants
        self._retries = settings.retries
        self.node = node

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self.verifier_runner.run(task_status)

    @asynccontextmanager
    async def answer(self, job: Job) -> AsyncIterator[AsyncIterator[Delta | Answer]]:
        if (role := role_of(job)) not in self.roles:
            raise BadRequest(
                f"This request has the role {role}, and this node serves only: "
                f"{', '.join(self.roles) or 'none'}. Name one of these, or route it to the swarm.",
                param="gnus.role",
                code="role_not_served",
            )
        async with self._answer(job, role) as events:
            yield events

    @asynccontextmanager
    async def _answer(self, job: Job, role: Role) -> AsyncIterator[AsyncIterator[Delta | Answer]]:
        if job.tenant not in self.tenants:
            raise Forbidden(f"This node has no tenant {job.tenant!r}.", param="gnus.tenant")
        tenant = self.tenants[job.tenant]
        conversation = conversation_of(job, tenant)
        assignment = JobContext(tenant, role, verifiers_of(job, role), conversation, self.node)
        async with (
            attempt(self.engine, job, assignment) as first,
            aclosing(self._events(job, assignment, first)) as events,
        ):
            yield events

    async def _events(
        self, job: Job, assignment: JobContext, first: Attempt
    ) -> AsyncGenerator[Delta | Answer, None]:
        if set(assignment.verifiers) - {"verifier_elm"}:
            await self.verifier_runner.checker.warm()
        gate = StreamHoldback(job, assignment.verifiers)
        async with aclosing(first.deltas()) as deltas:
            if job.resume:
                gate.skip(await anext(deltas))
            async for delta in deltas:
                if gate.admits(delta):
                    yield delta
        written = first.answer()
        review = await self.verifier_runner.review(job, written, assignment.verifiers)
        first.conclude(review.passes)
        if job.options.on_failure == "repair":
            review = await self._repair(job, assignment, review)
        final = review.settle(job)
        for delta in gate.rest(written, final):
            yield delta
        yield final

    async def _repair(
        self, job: Job, assignment: JobContext, original: VerificationResult
    ) -> VerificationResult:
        """The first repair that passes, else the original. Either says how many were tried."""
        review, repairs = original, 0
        if (fault := repair.repairable(review)) is None:
            return original
        if mended := await repair.mend(job, review.answer, fault, self.verifier_runner.checker):
            review, repairs = (
                await self.verifier_runner.review(job, mended, assignment.verifiers),
                1,
            )
        for number in range(1, self._retries + 1):
            if (fault := repair.repairable(review)) is None:
                break
            try:
                review = await self._retry(job, assignment, review.answer, fault, number)
            except (BadRequest, Busy):  # no room left in the context, or in the queue
                break
            repairs += 1
        best = original if review.faults else review
        return replace(best, answer=replace(best.answer, repairs=repairs))

    async def _retry(
        self, job: Job, assignment: JobContext, failed: Answer, fault: CheckResult, number: int
    ) -> VerificationResult:
        asked = repair.retry(job, failed, fault, number)
        async with attempt(self.engine, asked, assignment, (repair.correction(fault),)) as again:
            async for _ in again.deltas():
                pass
            review = await self.verifier_runner.review(job, again.answer(), assignment.verifiers)
            again.conclude(review.passes)  # the graph files no correction unless all have passed
        return review
