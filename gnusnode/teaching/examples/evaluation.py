"""Asks every example, judges the answers, and counts."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gnusnode.inference.model.progress import Progress, unreported
from gnusnode.teaching.examples.asking import Ask, ChatReply, ask_all
from gnusnode.teaching.examples.example import Example
from gnusnode.teaching.examples.judge import Field, Judgement, judge

SURE = 0.9  # a confidence
FITS = 0.5  # the confidence below which an answer means that no label fits
_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Share:
    """How many of some answers are right."""

    right: int
    total: int

    @classmethod
    def of(cls, rights: Iterable[bool]) -> "Share":
        counts = Counter(rights)
        return cls(counts[True], counts.total())

    @property
    def value(self) -> float:
        return self.right / self.total if self.total else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which holds for few answers and near 0 or 1."""
        right, total = self.right, self.total
        if not total:
            return 0.0, 1.0
        centre = (right + _Z**2 / 2) / (total + _Z**2)
        half = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
        return max(centre - half, 0.0), min(centre + half, 1.0)


@dataclass(frozen=True)
class Result:
    """One example's reply, and its judgement."""

    example: Example
    reply: ChatReply
    judgement: Judgement | None  # None if there is no answer

    @classmethod
    def of(cls, example: Example, reply: ChatReply) -> "Result":
        is_answered = reply.refusal is None and reply.outage is None
        return cls(example, reply, judge(example, reply.message) if is_answered else None)

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.judgement.fields if self.judgement else ()

    @property
    def right(self) -> bool:
        return self.judgement is not None and self.judgement.right


@dataclass(frozen=True)
class Evaluation:
    """The results of an evaluation, in the order of its examples."""

    results: tuple[Result, ...]

    @property
    def right(self) -> Share:
        """Of the requests that met no outage."""
        return Share.of(result.right for result in self.results if not result.reply.outage)

    @property
    def outages(self) -> list[str]:
        return [result.reply.outage for result in self.results if result.reply.outage]

    def by_family(self) -> dict[str, "Evaluation"]:
        families: dict[str, list[Result]] = {}
        for result in self.results:
            families.setdefault(result.example.family, []).append(result)
        return {family: Evaluation(tuple(results)) for family, results in families.items()}

    def fields(self) -> dict[str, Share]:
        """The fields that are most often wrong come first."""
        rights: dict[str, list[bool]] = {}
        for field in self._fields():
            rights.setdefault(field.name, []).append(field.right)
        worst_first = sorted(rights, key=lambda name: -rights[name].count(False))
        return {name: Share.of(rights[name]) for name in worst_first}

    def confusions(self) -> list[tuple[Field, int]]:
        """Each mistake and how often it was made, the commonest first."""
        return Counter(field for field in self._fields() if not field.right).most_common()

    def specialists(self) -> dict[str, int]:
        """How many answers each one gave."""
        return Counter(name for result in self.results if (name := result.reply.specialist))

    def surer_half(self) -> Share:
        """Of the answers that have a confidence."""
        rated = sorted(self._rated(), key=lambda pair: -pair[0])
        return Share.of(right for _, right in rated[: math.ceil(len(rated) / 2)])

    def sure(self) -> Share:
        return Share.of(right for confidence, right in self._rated() if confidence >= SURE)

    def with_none_fitting(self, others: Sequence[ChatReply]) -> Share:
        """Together with `others`, which are right if they are unsure, as these are not."""
        fitting = [right and confidence >= FITS for confidence, right in self._rated()]
        unfit = [reply.confidence < FITS for reply in others if reply.confidence is not None]
        return Share.of(fitting + unfit)

    def latency_ms(self, share: float) -> float | None:
        """The time within which this share of the answered requests were whole."""
        times = sorted(result.reply.ms for result in self.results if result.judgement)
        return times[math.ceil(share * len(times)) - 1] if times else None

    def _fields(self) -> list[Field]:
        return [field for result in self.results for field in result.fields]

    def _rated(self) -> list[tuple[float, bool]]:
        return [(c, r.right) for r in self.results if (c := r.reply.confidence) is not None]


async def evaluate(
    ask: Ask,
    examples: Sequence[Example],
    progress: Progress = unreported,
    *,
    stage: str = "Asking",
    clients: int = 1,
) -> Evaluation:
    """The examples must be labelled. A request that is refused counts as wrong."""
    replies = await ask_all(ask, examples, progress, stage, clients)
    return Evaluation(tuple(map(Result.of, examples, replies)))
