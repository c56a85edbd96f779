"""Runs the verifiers on a finished answer, and decides what the client gets of it, and when."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace

import trio

from gnusnode.base.constants import VERIFIERS, VerifierName
from gnusnode.base.errors import Busy, Unavailable, VerificationFailed
from gnusnode.inference.chat.job import (
    MAX_TOP_LOGPROBS,
    Answer,
    Delta,
    Job,
    JobOptions,
    Verdict,
    VerdictName,
    call_deltas,
)
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.messages import Message
from gnusnode.inference.verifiers.checker_process import CheckerProcess
from gnusnode.inference.verifiers.command_runner import CommandRunner
from gnusnode.inference.verifiers.compiler import Compiler
from gnusnode.inference.verifiers.schema import SchemaVerifier
from gnusnode.inference.verifiers.settings import VerifySettings
from gnusnode.inference.verifiers.tool_dry_run import ToolDryRun
from gnusnode.inference.verifiers.verifier import CheckResult, Verifier, VerifierInput
from gnusnode.inference.verifiers.verifier_elm import Odds, VerifierElm

Answering = Callable[[Job], AbstractAsyncContextManager[AsyncIterator[Delta | Answer]]]

_OPTIONS = JobOptions(
    speculation="off", learn=False, role="verifier", verify=(), route="swarm", specialist=False
)
MAX_DETAIL = 500


@dataclass(frozen=True)
class Judge:
    """Asks a model a question, and returns the likeliest first tokens of its answer."""

    model: Answering  # on this node
    peers: Answering | None = None  # asked first, if the operator chose so

    async def __call__(self, case: VerifierInput, question: tuple[Message, ...]) -> Odds:
        job = Job(
            secrets.token_hex(12),
            SamplingParams(),
            question,
            max_tokens=1,
            top_logprobs=MAX_TOP_LOGPROBS,
            tenant=case.tenant,
            options=_OPTIONS,
        )
        if self.peers is not None and not case.stay_home:
            with suppress(Busy, Unavailable):
                return await _first_token(self.peers, job)
        return await _first_token(self.model, job)


async def _first_token(answering: Answering, job: Job) -> Odds:
    async with answering(job) as events:
        tokens = [token async for event in events for token in event.tokens]
    return tokens[0].top if tokens else ()


@dataclass(frozen=True)
class VerificationResult:
    """An answer, and the checks that it failed."""

    answer: Answer  # with its verdicts
    failures: Mapping[VerdictName, CheckResult]

    @property
    def passes(self) -> dict[VerifierName, bool]:
        verdicts = self.answer.verdicts
        return {name: verdicts[name].ok for name in VERIFIERS if name in verdicts}

    def settle(self, job: Job) -> Answer:
        """What the client gets. Raises `VerificationFailed` if it asked for that."""
        for name, verdict in self.answer.verdicts.items():
            advisory = name in self.failures and self.failures[name].advisory
            if not (verdict.ok or advisory) and job.options.on_failure == "error":
                message = f"The answer failed the {name} verifier. {verdict.detail}"
                raise VerificationFailed(message, code="verification_failed")
        return self._without_failed_calls()

    def _without_failed_calls(self) -> Answer:
        """A client runs any call that it is handed, and shows or speaks any content."""
        answer = self.answer
        bad = frozenset[int]().union(*(failure.bad_calls for failure in self.failures.values()))
        if not bad:
            return answer
        return replace(
            answer,
            content="" if "confidence" in self.failures else answer.content,
            calls=tuple(call for index, call in enumerate(answer.calls) if index not in bad),
            withheld=tuple(answer.calls[index] for index in sorted(bad)),
        )


class VerifierRunner:
    """The verifiers of one node. `verifier_elm` is among them if there is a judge."""

    def __init__(self, settings: VerifySettings, judge: Judge | None = None) -> None:
        self.checker = CheckerProcess()
        commands, schema = CommandRunner(settings), SchemaVerifier(self.checker)
        self.verifiers: dict[VerifierName, Verifier] = {
            "schema": schema,
            "tool_dry_run": ToolDryRun(schema, commands, settings.dry_runs),
            "compiler": Compiler(self.checker, commands, settings.compilers),
        }
        if judge:
            self.verifiers["verifier_elm"] = VerifierElm(judge, settings.judge_threshold)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Owns the checker's process."""
        try:
            task_status.started()
            await trio.sleep_forever()
        finally:
            await self.checker.aclose()

    async def review(
        self, job: Job, answer: Answer, names: Sequence[VerifierName]
    ) -> VerificationResult:
        """Adds to the answer's verdicts. One that has failed already stays failed."""
        case = _verifier_input(job, answer)
        verdicts, failures = dict(answer.verdicts), dict[VerdictName, CheckResult]()
        for name in names:
            started = time.perf_counter()
            found = await self.verifiers[name](case)
            ms = (time.perf_counter() - started) * 1000
            if found is None and case.named:
                verdicts.setdefault(name, Verdict(True, "Nothing of this kind to check.", ms))
            elif found is not None:
                found = replace(found, detail=_shorten(found.detail))
                if name not in verdicts or verdicts[name].ok:
                    verdicts[name] = Verdict(found.ok, found.detail, ms)
                if not found.ok:
                    failures[name] = found
        if (least := job.options.min_confidence) is not None:
            sure = _check_confidence(answer, least)
            verdicts["confidence"] = Verdict(sure.ok, sure.detail, 0.0)
            if not sure.ok:
                failures["confidence"] = sure
        return VerificationResult(replace(answer, verdicts=verdicts), failures)


def _check_confidence(answer: Answer, least: float) -> CheckResult:
    """A failure has no `failure_kind`, since asking again would not make the answer surer."""
    if answer.confidence is None:
        detail = "It has no confidence: only a taught specialist's answers have one."
    else:
        detail = f"Its confidence is {answer.confidence:g}, and the request asks for {least:g}."
    ok = answer.confidence is not None and answer.confidence >= least
    return CheckResult(ok, detail, bad_calls=frozenset(() if ok else range(len(answer.calls))))


def _verifier_input(job: Job, answer: Answer) -> VerifierInput:
    raw = (Message("user", job.prompt),) if isinstance(job.prompt, str) else ()
    return VerifierInput(
        messages=job.messages or raw,
        content=answer.content,
        calls=answer.calls,
        schema=job.schema,
        tools=job.tools,
        tenant=job.tenant,
        named=job.options.verify is not None,
        stay_home=job.options.route == "local_only",
    )


def _shorten(detail: str) -> str:
    """Both ends, since a message often quotes a long value before it names the error."""
    detail = detail.encode(errors="replace").decode()
    half = MAX_DETAIL // 2
    return detail if len(detail) <= MAX_DETAIL else f"{detail[: half - 1]}…{detail[-half:]}"


class StreamHoldback:
    """A filter that holds deltas from the first tool call on, or all if the text may change.

    It also holds text that comes with no tokens, which ends an answer. So the tokens that have
    passed always say exactly what the client has, and another node can go on from them.
    """

    def __init__(self, job: Job, verifiers: Sequence[VerifierName]) -> None:
        self._streams = job.stream
        self._guards_calls = "tool_dry_run" in verifiers or "schema" in verifiers
        may_repair = bool(verifiers) and job.options.on_failure == "repair"
        may_withhold_all = bool(job.tools) and job.options.min_confidence is not None
        self._closed = may_repair or may_withhold_all
        self._held: list[Delta] = []
        self._characters = self._reasoning = self._tokens = 0  # that the client has

    def admits(self, delta: Delta) -> bool:
        """Whether to send the delta now. If not, `rest` makes up for it."""
        if not self._streams:
            return False
        self._closed |= bool(
            (delta.calls and self._guards_calls)
            or ((delta.content or delta.reasoning) and not delta.tokens)
        )
        if self._closed:
            self._held.append(delta)
        else:
            self.skip(delta)
        return not self._closed

    def skip(self, delta: Delta) -> None:
        """The client has this already."""
        self._characters += len(delta.content)
        self._reasoning += len(delta.reasoning)
        self._tokens += len(delta.tokens)

    def rest(self, written: Answer, final: Answer) -> list[Delta]:
        """The deltas that bring the client from what it has to the final answer."""
        if not self._streams or _words(written) == _words(final):
            return self._held
        content, reasoning = final.content[self._characters :], final.reasoning[self._reasoning :]
        text = Delta(content, call_deltas(final.calls), (), reasoning)
        return [text, Delta("", (), final.tokens[self._tokens :])]


def _words(answer: Answer) -> object:
    return answer.content, answer.calls, answer.tokens
