"""What speculation has done for this node's clients since it started, by workload family."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gnusnode.api.openai.usage import StatsTotal
from gnusnode.chat.job import Answer
from gnusnode.constants import Json
from gnusnode.limits import LruDict
from gnusnode.policy.outcome import ClockedStats

MAX_FAMILIES = 32


@dataclass
class _Sums:
    answers: int = 0
    verifier_ms: float = 0.0
    served: StatsTotal = field(default_factory=StatsTotal)
    shadow: StatsTotal = field(default_factory=StatsTotal)
    clocked: ClockedStats = field(default_factory=ClockedStats)

    @classmethod
    def of(cls, answer: Answer) -> "_Sums":
        verifier_ms = sum(verdict.ms for verdict in answer.verdicts.values())
        shadow = StatsTotal.of(filter(None, [answer.shadow]))
        return cls(1, verifier_ms, StatsTotal.of([answer.account]), shadow, answer.account.clocked)

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(
            self.answers + other.answers,
            self.verifier_ms + other.verifier_ms,
            StatsTotal.of([self.served, other.served]),
            StatsTotal.of([self.shadow, other.shadow]),
            self.clocked + other.clocked,
        )

    def describe(self) -> Json:
        return {
            "answers": self.answers,
            "tokens": self.served.tokens,
            **self.served.describe(),
            "verifier_ms": round(self.verifier_ms, 3),
            "shadow": self.shadow.describe("predicted_ms") if self.shadow.passes else None,
            "clock": _describe_clock(self.clocked),
        }


def _describe_clock(clocked: ClockedStats) -> Json:
    return {
        "answers": clocked.answers,
        "tokens": clocked.tokens,
        "decode_ms": round(clocked.decode_ms, 3),
        "speed": round(clocked.speed, 3),
        "saved_ms": round(clocked.saved_ms, 3),
        "swarm_saved_ms": round(clocked.swarm_saved_ms, 3),
        "swarm_tokens": clocked.peer_tokens,
    }


class FamilyStats:
    """Sums over the answers of each tenant, and of its recent families."""

    def __init__(self) -> None:
        self._tenants: dict[str, _Sums] = {}
        self._families = LruDict[tuple[str, str, str], _Sums](MAX_FAMILIES)

    def add(self, tenant: str, answer: Answer) -> None:
        key, sums = (tenant, answer.family, answer.role), _Sums.of(answer)
        self._families[key] = self._families.get(key, _Sums()) + sums
        self._tenants[tenant] = self._tenants.get(tenant, _Sums()) + sums

    def describe(self, visible: Callable[[str], bool]) -> Json:
        busiest_first = sorted(self._families.items(), key=lambda item: -item[1].answers)
        families = [
            {"family": family, "role": role} | sums.describe()
            for (tenant, family, role), sums in busiest_first
            if visible(tenant)
        ]
        total = sum((sums for tenant, sums in self._tenants.items() if visible(tenant)), _Sums())
        return total.describe() | {"families": families}
