"""What answering needs of a specialist. Teaching keeps the specialists, and chooses among them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from gnusnode.inference.chat.job import Answer, CallDelta, Job, SpecialistId
from gnusnode.inference.model.forward import Adapter
from gnusnode.inference.model.messages import Omitted, Tool


@dataclass(frozen=True)
class ChosenSpecialist:
    """A specialist, as it serves one job."""

    id: SpecialistId
    job: Job  # with the instructions as they were taught
    tools: tuple[Tool, ...]  # as they were taught, for the prompt and the grammar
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

    def padded(self, part: CallDelta, so_far: CallDelta) -> CallDelta:
        """A call's last part, with null for each argument that strict mode wants and it lacks.

        Made to write such an argument, a specialist that was taught to leave it out invents one.
        """
        head, brace, tail = part.arguments.rpartition("}")
        try:
            given = json.loads(so_far.arguments if brace else "")
        except ValueError:  # It goes on.
            return part
        tool = next(each for each in self.job.tools if each.name == so_far.name)
        missing = [name for name in tool.parameters.get("required") or () if name not in given]
        nulls = "".join(f",{json.dumps(name, ensure_ascii=False)}:null" for name in missing)
        return replace(part, arguments=head + (nulls if given else nulls[1:]) + brace + tail)


class Specialists(Protocol):
    """Both methods raise a `RequestError` for a job whose specialist cannot be served."""

    def assign(self, job: Job) -> Job:
        """A client's job, with its specialist's name and whatever that one carries written in."""

    def choose(self, job: Job) -> ChosenSpecialist | None:
        """None leaves the job to the bare model."""
