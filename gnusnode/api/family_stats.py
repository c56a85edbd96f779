"""What speculation has done for this node's clients since it started, by workload family."""

from dataclasses import dataclass, field

from gnusnode.api.openai.usage import StatsTotal
from gnusnode.chat.job import Answer
from gnusnode.constants import Json

MAX_FAMILIES = 32


@dataclass
class _Sums:
    answers: int = 0
    verifier_ms: float = 0.0
    served: StatsTotal = field(default_factory=StatsTotal)
    shadow: StatsTotal = field(default_factory=StatsTotal)

    def add(self, answer: Answer) -> None:
        self.answers += 1
        self.verifier_ms += sum(verdict.ms for verdict in answer.verdicts.values())
        self.served.add(answer.account)
        if answer.shadow:
            self.shadow.add(answer.shadow)

    def describe(self) -> Json:
        return {
            "answers": self.answers,
            "tokens": self.served.tokens,
            **self.served.describe(),
            "verifier_ms": round(self.verifier_ms, 3),
            "shadow": self.shadow.describe("predicted_ms") if self.shadow.passes else None,
        }


class FamilyStats:
    def __init__(self) -> None:
        self._all = _Sums()
        self._families: dict[tuple[str, str], _Sums] = {}  # the latest used comes last

    def add(self, answer: Answer) -> None:
        key = answer.family, answer.role
        self._families[key] = family = self._families.pop(key, None) or _Sums()
        if len(self._families) > MAX_FAMILIES:
            del self._families[next(iter(self._families))]
        family.add(answer)
        self._all.add(answer)

    def describe(self) -> Json:
        families = [
            {"family": family, "role": role} | sums.describe()
            for (family, role), sums in sorted(self._families.items(), key=lambda i: -i[1].answers)
        ]
        return self._all.describe() | {"families": families}
