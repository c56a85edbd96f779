"""The job that a specialist carries, so that a client need send only the user's text. No I/O."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from gnusnode.inference.chat.job import Job
from gnusnode.inference.model.messages import Message, Schema, Tool
from gnusnode.teaching.specialists.wording import Wording

JSON_MODE = {"type": "object"}
ASIDE_LENGTH = 1000  # characters; a longer system message says more than the date

T = TypeVar("T")


@dataclass(frozen=True)
class TaughtJob:
    """What the requests of a specialist's examples had, besides the conversation."""

    instructions: str | None = None
    schema: Schema | None = None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    one_call: bool = False

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> "TaughtJob":
        """What more than half of the examples have."""
        return cls(
            _usual_instructions(jobs),
            _usual([job.schema for job in jobs]),
            _usual([job.tools for job in jobs]) or (),
            bool(_usual([job.tool_choice in ("required", "named") for job in jobs])),
            bool(_usual([job.parallel_tool_calls is False for job in jobs])),
        )

    def complete(self, job: Job) -> Job:
        """The request with what it left out. What it brings wins."""
        if job.prompt is not None:
            return job
        if self.instructions and not _has_instructions(job, self.instructions):
            job = replace(job, messages=(Message("system", self.instructions), *job.messages))
        if job.tools or job.schema not in (None, JSON_MODE):
            return job
        if job.schema is None and job.tool_choice == "auto" and self.tools:
            job = replace(
                job,
                tools=self.tools,
                tool_choice="required" if self.must_call else "auto",
                parallel_tool_calls=False if self.one_call else job.parallel_tool_calls,
            )
        return job if self.schema is None else replace(job, schema=self.schema)


def _has_instructions(job: Job, taught: str) -> bool:
    """A system message that is empty, or that only tells the date, has none."""
    texts = [each.content for each in job.messages if each.role == "system"]
    return taught in texts or any(Wording.of(text[:ASIDE_LENGTH]).words for text in texts)


def _usual(values: Sequence[T]) -> T | None:
    texts = [repr(value) for value in values]  # A schema has no hash.
    [(commonest, count)] = Counter(texts).most_common(1)
    return values[texts.index(commonest)] if 2 * count > len(values) else None


def _usual_instructions(jobs: Sequence[Job]) -> str | None:
    """Without the date, if that changes from one example to the next."""
    firsts = [next((m.content for m in job.messages if m.role == "system"), "") for job in jobs]
    if (usual := _usual(firsts)) is not None:
        return usual or None
    timeless = {text: Wording.of(text).timeless for text in set(firsts)}
    return _usual([timeless[text] for text in firsts]) or None
