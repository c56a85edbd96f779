"""Setting up a request's drafting, as the policy and the request allow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gnusnode.drafters.drafter import Brief, Drafter
from gnusnode.drafters.schema_rule import SchemaRule
from gnusnode.engine.draft import Drafting
from gnusnode.engine.panel import Panel
from gnusnode.engine.request import Request
from gnusnode.policy.calibration import Calibration
from gnusnode.policy.costs import CostCurve
from gnusnode.policy.decisions import Decisions, Situation
from gnusnode.policy.governor import Governor

# A network's guess is right about half the time, and asking for it costs a third of a row. So it
# pays only after guesses that are this many times likelier than a row needs to be.
NETWORK_MARGIN = 4.5


def situation_of(request: Request) -> Situation:
    return Situation(request.topic.role, request.topic.family, request.verifier)


@dataclass(frozen=True)
class Speculator:
    drafters: Sequence[Drafter]
    governor: Governor
    calibration: Calibration
    costs: CostCurve
    stop_tokens: frozenset[int]

    def decide(self, request: Request) -> Decisions:
        decisions = self.governor.decide(situation_of(request))
        return replace(decisions, drafters=decisions.drafters.intersection(request.drafters))

    def open(
        self,
        request: Request,
        decisions: Decisions,
        rule: SchemaRule | None,
        limit: int,
        *,
        learn: bool,
    ) -> Drafting:
        """`rule` stands at the grammar's start, and is left there."""
        brief = Brief(request.topic, request.prompt, request.prediction, decisions)
        guessers = {
            drafter.name: guesser
            for drafter in self.drafters
            if drafter.name in decisions.drafters and (guesser := drafter.open(brief))
        }
        if "frozen_micro_mtp" in guessers and "tiny_causal_tree" in guessers:
            # They do one job, as a chain or as a tree.
            del guessers["frozen_micro_mtp" if decisions.branches > 1 else "tiny_causal_tree"]
        sampled = request.sampling.temperature > 0
        estimator = self.calibration.open(request.topic.family, sampled=sampled, learn=learn)
        return Drafting(
            request.prompt,
            Panel(guessers, estimator, decisions),
            rule.copy() if rule and "schema_rule" in request.drafters else None,
            decisions,
            self.stop_tokens,
            len(request.prompt) + limit,
            NETWORK_MARGIN * self.costs.break_even,
        )
