"""What speculation did for one request. Metrics, events and the policy all start from this."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from gnusnode.base.constants import DRAFTERS, DrafterName, VerifierName
from gnusnode.inference.policy.costs import CostCurve
from gnusnode.inference.policy.decisions import RequestFeatures


@dataclass(frozen=True)
class DrafterStats:
    """Draft tokens at each stage (§24.13), and the time that they saved on the cost curve."""

    proposed: int = 0
    scheduled: int = 0
    accepted: int = 0
    saved_ms: float = 0.0

    @classmethod
    def priced(cls, proposed: int, scheduled: int, accepted: int, costs: CostCurve) -> Self:
        """An accepted token saves a step, and a scheduled one costs a row."""
        return cls(proposed, scheduled, accepted, accepted * costs(1) - scheduled * costs.row_ms)

    def __add__(self, other: "DrafterStats") -> "DrafterStats":
        return DrafterStats(
            self.proposed + other.proposed,
            self.scheduled + other.scheduled,
            self.accepted + other.accepted,
            self.saved_ms + other.saved_ms,
        )


def tallies(
    proposed: Counter[DrafterName],
    scheduled: Counter[DrafterName],
    accepted: Counter[DrafterName],
    costs: CostCurve,
) -> dict[DrafterName, DrafterStats]:
    return {
        name: DrafterStats.priced(proposed[name], scheduled[name], accepted[name], costs)
        for name in DRAFTERS
        if proposed[name]
    }


@dataclass(frozen=True)
class SpeculationStats:
    """The passes that one answer took, and their modelled cost beside plain decoding's."""

    tokens: int
    passes: int  # those that produced tokens, the prompt's included
    by_drafter: Mapping[DrafterName, DrafterStats]
    by_position: tuple[tuple[int, int], ...]  # (scheduled, accepted) for the 1st, 2nd... guess
    priced_ms: float  # each pass as if alone, on the cost curve, less the prompt's own cost
    plain_ms: float  # plain decoding of the same tokens, priced the same way
    shared: int = 0  # passes that carried other requests too, where fewer guesses pay
    # The guesses that only peers' edges made. None unless this node's model wrote the answer.
    from_peers: DrafterStats | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Outcome:
    """The report of one finished request: its speculation counts and its verifiers' verdicts."""

    tenant: str
    situation: RequestFeatures
    policy_hash: str
    account: SpeculationStats
    verdicts: Mapping[VerifierName, bool]
    offsets: Mapping[DrafterName, float]  # `Calibration.offset` for this family, as it now stands
    learn: bool  # if false, only metrics may use it: the request said so, or overrode the policy
    shared_family: str = ""  # the family's only name that may leave the node
