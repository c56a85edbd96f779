"""What answering needs of a specialist. Teaching keeps the specialists, and chooses among them."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from gnusnode.inference.chat.job import Alternative, Answer, CallDelta, Job, SpecialistId
from gnusnode.inference.chat.prompt.builder import PreparedRequest
from gnusnode.inference.engine.guide import Guide
from gnusnode.inference.model.forward import Adapter
from gnusnode.inference.model.loading import Model
from gnusnode.inference.model.messages import Omitted, Tool


class RatingGuide(Guide, Protocol):
    """An output head at work on one answer, with what it can say of that answer."""

    def confidence(self, answer: Answer, chance: float) -> float:
        """The answer's own `chance`, lowered as far as the examples show nothing like it."""

    def alternatives(self, answer: Answer, chance: float) -> tuple[Alternative, ...]:
        """Those of one field share no more than the answer's `chance` leaves."""


@dataclass(frozen=True)
class ChosenSpecialist:
    """A specialist, as it serves one job."""

    id: SpecialistId
    job: Job  # with the instructions as they were taught
    tools: tuple[Tool, ...]  # as they were taught, for the prompt and the grammar
    omitted: Omitted | None  # from this job's prompt
    adapter: Adapter | None
    confidence: Callable[[float], float] | None  # from an answer's log-probability
    open_guide: Callable[[Job, PreparedRequest, Model], RatingGuide] | None = None

    def attribute(self, answer: Answer, guide: RatingGuide | None) -> Answer:
        """The answer with the specialist's name, and a confidence if it has a curve or a head."""
        answer = replace(answer, specialist=self.id)
        if answer.logprob is None or not (self.confidence or guide):
            return answer
        is_cut_short = answer.finish_reason == "length"
        chance = 0.0 if is_cut_short else min((self.confidence or math.exp)(answer.logprob), 1.0)
        if guide:
            answer = replace(answer, alternatives=guide.alternatives(answer, chance))
            chance = guide.confidence(answer, chance)
        return replace(answer, confidence=round(chance, 4))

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
