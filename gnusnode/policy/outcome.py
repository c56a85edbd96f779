"""What speculation did for one request. Metrics, events and the policy all start from this."""

import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field

from gnusnode.constants import DRAFTERS, DrafterName, VerifierName
from gnusnode.policy.costs import CostCurve
from gnusnode.policy.decisions import RequestFeatures


@dataclass(frozen=True)
class DrafterStats:
    """Draft tokens at each stage (§24.13), and the time that they saved on the cost curve."""

    proposed: int = 0
    scheduled: int = 0
    accepted: int = 0
    saved_ms: float = 0.0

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
    """An accepted token saves a step, and a scheduled one costs a row."""
    return {
        name: DrafterStats(
            proposed[name],
            scheduled[name],
            accepted[name],
            accepted[name] * costs(1) - scheduled[name] * costs.row_ms,
        )
        for name in DRAFTERS
        if proposed[name]
    }


@dataclass(frozen=True)
class ClockedStats:
    """Decoding by the clock, of answers that had this node's model to themselves."""

    answers: int = 0
    tokens: int = 0
    decode_ms: float = 0.0
    priced_ms: float = 0.0  # the same passes on the cost curve
    plain_ms: float = 0.0
    peer_tokens: int = 0  # accepted guesses that only peers' edges made
    peer_ms: float = 0.0  # what all such guesses saved on the cost curve

    def __add__(self, other: "ClockedStats") -> "ClockedStats":
        return ClockedStats(*map(operator.add, astuple(self), astuple(other)))

    @property
    def speed(self) -> float:
        """Over plain decoding at the device's best pace: its cost curve's, or the present one."""
        slower = max(self.decode_ms, self.priced_ms)
        return self.plain_ms / slower if slower else 1.0

    @property
    def saved_ms(self) -> float:
        return max(self.speed - 1, 0) * self.decode_ms

    @property
    def swarm_saved_ms(self) -> float:
        """The share of `saved_ms` that peers' guesses have on the cost curve."""
        if not self.saved_ms:
            return 0.0
        return self.saved_ms * min(max(self.peer_ms / (self.plain_ms - self.priced_ms), 0), 1)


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
    clocked: ClockedStats = field(default=ClockedStats(), compare=False)  # never sent to peers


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
