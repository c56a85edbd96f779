"""The two ways to repair an answer: mend its JSON, or ask again with the verifier's message."""

from dataclasses import replace

from gnusnode.inference.chat.job import Answer, Job
from gnusnode.inference.chat.verification import VerificationResult
from gnusnode.inference.model.messages import Message
from gnusnode.inference.verifiers.checker_process import CheckerProcess
from gnusnode.inference.verifiers.compiler import find_blocks
from gnusnode.inference.verifiers.verifier import CheckResult
from gnusnode.inference.vtg.types import Anchor, EdgeKind

RETRY_TEMPERATURE = 0.7  # at least, once the first retry has failed too


def repairable(checked: VerificationResult) -> CheckResult | None:
    """The first failure that is the answer's, not the verifier's."""
    return next((failure for failure in checked.failures.values() if failure.failure_kind), None)


async def mend(
    job: Job, answer: Answer, failure: CheckResult, checker: CheckerProcess
) -> Answer | None:
    """The answer with its JSON mended, if that was the failure.

    Never a tool call: closing the quote on half a path would make a valid call that nobody meant.
    """
    if failure.failure_kind != "json syntax":
        return None
    texts = [block.code for block in find_blocks(answer.content) if block.language == "json"]
    if job.schema is not None or not texts:
        texts = [answer.content]
    content = answer.content
    for text in map(str.strip, texts):
        if not (await checker.check("json", text)).ok and (mended := await checker.mend(text)):
            content = content.replace(text, mended, 1)
    return None if content == answer.content else replace(answer, content=content, verdicts={})


def retry(job: Job, answer: Answer, failure: CheckResult, attempt: int) -> Job:
    """The job again, with the verifier's message. A raw prompt is only sampled again.

    The failed answer is left out, because a small model that is shown its mistake copies it.
    """
    sampling = replace(job.sampling, seed=job.sampling.seed + attempt)
    if attempt > 1 or not job.messages:
        sampling = replace(sampling, temperature=max(sampling.temperature, RETRY_TEMPERATURE))
    cut = " It was too long, so be brief." if answer.finish_reason == "length" else ""
    note = f"(An earlier answer failed a check. {failure.detail}{cut})"
    messages = _with_note(job.messages, note) if job.messages else ()
    return replace(job, messages=messages, sampling=sampling, stream=False, resume=())


def _with_note(messages: tuple[Message, ...], note: str) -> tuple[Message, ...]:
    """Before the question, since a small model answers whatever it has read last."""
    *earlier, last = messages
    if last.role != "user":
        return (*messages, Message("user", note))
    return (*earlier, replace(last, content=f"{note}\n\n{last.content}"))


def correction(failure: CheckResult) -> Anchor:
    """The anchor under which a retry that passes is stored, as a draft for the next one."""
    return Anchor(EdgeKind.VERIFIER_CORRECTION, failure.failure_kind)
