"""The two ways to repair an answer: mend its JSON, or ask again with the verifier's message."""

from dataclasses import replace

from gnusnode.engine.job import Answer, Job
from gnusnode.engine.review import Review
from gnusnode.model.messages import Message
from gnusnode.verifiers.blocks import find_blocks
from gnusnode.verifiers.checker import Checker
from gnusnode.verifiers.verifier import Finding
from gnusnode.vtg.lesson import Anchor, Kind

# A small model that is shown its own mistake tends to copy it, and greedy decoding always would.
RETRY_TEMPERATURE = 0.7


def repairable(review: Review) -> Finding | None:
    """The first fault that is the answer's, not the verifier's."""
    return next((fault for fault in review.faults.values() if fault.complaint), None)


async def mend(job: Job, answer: Answer, fault: Finding, checker: Checker) -> Answer | None:
    """The answer with its JSON mended, if that was the fault.

    Never a tool call: closing the quote on half a path would make a valid call that nobody meant.
    """
    if fault.complaint != "json syntax":
        return None
    texts = [block.code for block in find_blocks(answer.content) if block.language == "json"]
    if job.schema is not None or not texts:
        texts = [answer.content]
    content = answer.content
    for text in map(str.strip, texts):
        if not (await checker.check("json", text)).ok and (mended := await checker.mend(text)):
            content = content.replace(text, mended, 1)
    return None if content == answer.content else replace(answer, content=content, verdicts={})


def retry(job: Job, answer: Answer, fault: Finding, attempt: int) -> Job:
    """The job again, with the complaint. A raw prompt has no place for one: it is only redrawn."""
    sampling = replace(job.sampling, seed=job.sampling.seed + attempt)
    if attempt > 1 or not job.messages:
        sampling = replace(sampling, temperature=max(sampling.temperature, RETRY_TEMPERATURE))
    messages = job.messages
    if messages:
        cut = " It was cut short, so be brief." if answer.finish_reason == "length" else ""
        request = f"That answer failed a check. {fault.detail}{cut} Write a corrected answer."
        messages += (Message("assistant", answer.content, answer.calls), Message("user", request))
    return replace(job, messages=messages, sampling=sampling, stream=False, resume=())


def correction(fault: Finding) -> Anchor:
    """Under which the graph files a retry that passes, as a draft for the next such retry."""
    return Anchor(Kind.VERIFIER_CORRECTION, fault.complaint)
