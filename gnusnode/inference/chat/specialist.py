"""What answering needs of a specialist. Teaching keeps the specialists, and chooses among them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from gnusnode.inference.chat.job import Answer, Job, SpecialistId
from gnusnode.inference.model.forward import Adapter
from gnusnode.inference.model.messages import Omitted


@dataclass(frozen=True)
class ChosenSpecialist:
    """A specialist, as it serves one job."""

    id: SpecialistId
    job: Job  # in the form that it was taught
    omitted: Omitted | None  # from this job's prompt
    adapter: Adapter | None
    confidence: Callable[[float], float] | None  # from an answer's log-probability

    def attribute(self, answer: Answer) -> Answer:
        """The answer with the specialist's name, and its confidence if that was calibrated."""
        confidence = None
        if self.confidence and answer.logprob is not None:
            whole = answer.finish_reason != "length"
            confidence = self.confidence(answer.logprob) if whole else 0.0
        return replace(answer, specialist=self.id, confidence=confidence)


class Specialists(Protocol):
    """Both methods raise a `RequestError` for a job whose specialist cannot be served."""

    def assign(self, job: Job) -> Job:
        """A client's job, with its specialist's name and whatever that one carries written in."""

    def choose(self, job: Job) -> ChosenSpecialist | None:
        """None leaves the job to the bare model."""
