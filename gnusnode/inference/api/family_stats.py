"""What speculation has done: for one response, and for each tenant and family since the start."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gnusnode.base.constants import DrafterName, Json
from gnusnode.base.limits import LruDict
from gnusnode.inference.chat.job import Answer
from gnusnode.inference.policy.outcome import DrafterStats, SpeculationStats

MAX_FAMILIES = 32

_NO_DRAFTS = DrafterStats()


@dataclass(frozen=True)
class AnswerSum:
    """The counts and times of some answers. `SpeculationStats` explains most of them."""

    answers: int = 0
    tokens: int = 0
    passes: int = 0
    priced_ms: float = 0.0
    plain_ms: float = 0.0
    decode_ms: float = 0.0
    verifier_ms: float = 0.0
    from_peers: DrafterStats = _NO_DRAFTS
    by_drafter: Mapping[DrafterName, DrafterStats] = field(default_factory=dict)

    @classmethod
    def of(cls, answer: Answer, stats: SpeculationStats | None) -> "AnswerSum":
        """`stats` is the answer's account, or its shadow if it has one."""
        if stats is None:
            return cls()
        return cls(
            answers=1,
            tokens=stats.tokens,
            passes=stats.passes,
            priced_ms=stats.priced_ms,
            plain_ms=stats.plain_ms,
            decode_ms=answer.timings.decode_ms,
            verifier_ms=sum(verdict.ms for verdict in answer.verdicts.values()),
            from_peers=stats.from_peers or _NO_DRAFTS,
            by_drafter=stats.by_drafter,
        )

    @classmethod
    def clocked(cls, answer: Answer) -> "AnswerSum":
        """The clock says something only of an answer that had this node's model to itself."""
        alone = answer.account.from_peers is not None and not answer.account.shared
        return cls.of(answer, answer.account if alone else None)

    def __add__(self, other: "AnswerSum") -> "AnswerSum":
        by_drafter = dict(self.by_drafter)
        for drafter, drafts in other.by_drafter.items():
            by_drafter[drafter] = by_drafter.get(drafter, _NO_DRAFTS) + drafts
        amounts = vars(self).keys() - {"by_drafter"}
        sums = {name: getattr(self, name) + getattr(other, name) for name in amounts}
        return AnswerSum(**sums, by_drafter=by_drafter)

    def describe_drafts(self, cost: str = "priced_ms") -> Json:
        every = sum(self.by_drafter.values(), _NO_DRAFTS)
        return {
            "passes": self.passes,
            "drafted": every.scheduled,
            "accepted": every.accepted,
            "by_drafter": {
                name: {
                    "drafted": drafts.scheduled,
                    "accepted": drafts.accepted,
                    "saved_ms": round(drafts.saved_ms, 3),
                }
                for name, drafts in self.by_drafter.items()
                if drafts.scheduled
            },
            cost: round(self.priced_ms, 3),
            "plain_ms": round(self.plain_ms, 3),
        }

    def describe_clock(self) -> Json:
        """Against plain decoding at the device's best pace: its cost curve's, or the present."""
        slower = max(self.decode_ms, self.priced_ms)
        speed = self.plain_ms / slower if slower else 1.0
        saved_ms = max(speed - 1, 0) * self.decode_ms
        peers_share = self.from_peers.saved_ms / (self.plain_ms - self.priced_ms) if saved_ms else 0
        return {
            "answers": self.answers,
            "tokens": self.tokens,
            "decode_ms": round(self.decode_ms, 3),
            "speed": round(speed, 3),
            "saved_ms": round(saved_ms, 3),
            "swarm_saved_ms": round(saved_ms * min(max(peers_share, 0), 1), 3),
            "swarm_tokens": self.from_peers.accepted,
        }


Sums = tuple[AnswerSum, ...]  # as served, in shadow mode, and by the clock
_NO_ANSWERS: Sums = (AnswerSum(),) * 3


class FamilyStats:
    """Sums over the answers of each tenant, and of its recent families."""

    def __init__(self) -> None:
        self._tenants: dict[str, Sums] = {}
        self._families = LruDict[tuple[str, str, str], Sums](MAX_FAMILIES)

    def add(self, tenant: str, answer: Answer) -> None:
        served, shadow = AnswerSum.of(answer, answer.account), AnswerSum.of(answer, answer.shadow)
        sums = served, shadow, AnswerSum.clocked(answer)
        key = tenant, answer.family, answer.role
        self._families[key] = _total(self._families.get(key, _NO_ANSWERS), sums)
        self._tenants[tenant] = _total(self._tenants.get(tenant, _NO_ANSWERS), sums)

    def describe(self, visible: Callable[[str], bool]) -> Json:
        families: list[Json] = [
            {"family": family, "role": role} | _describe(*sums)
            for (tenant, family, role), sums in self._families.items()
            if visible(tenant)
        ]
        families.sort(key=lambda family: -family["answers"])
        tenants = [sums for tenant, sums in self._tenants.items() if visible(tenant)]
        return _describe(*_total(_NO_ANSWERS, *tenants)) | {"families": families}


def _total(*each: Sums) -> Sums:
    return tuple(sum(column, AnswerSum()) for column in zip(*each, strict=True))


def _describe(served: AnswerSum, shadow: AnswerSum, clocked: AnswerSum) -> Json:
    return {
        "answers": served.answers,
        "tokens": served.tokens,
        **served.describe_drafts(),
        "verifier_ms": round(served.verifier_ms, 3),
        "shadow": shadow.describe_drafts("predicted_ms") if shadow.passes else None,
        "clock": clocked.describe_clock(),
    }
