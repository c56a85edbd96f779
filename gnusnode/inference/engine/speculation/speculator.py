"""Setting up a request's drafting, as the policy and the request allow."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from gnusnode.base import failures
from gnusnode.base.constants import DrafterName
from gnusnode.inference.drafters.drafter import NEURAL, Drafter, DraftRequest, Guesser
from gnusnode.inference.drafters.schema_rule import GrammarState
from gnusnode.inference.engine.decoding.sampler import gumbel
from gnusnode.inference.engine.guide import Guide
from gnusnode.inference.engine.request import GenerationRequest
from gnusnode.inference.engine.speculation.draft_tree import DraftBuilder
from gnusnode.inference.engine.speculation.ensemble import DrafterEnsemble, DrafterTimer
from gnusnode.inference.policy.calibration import Calibration
from gnusnode.inference.policy.costs import CostCurve
from gnusnode.inference.policy.decisions import NO_GUESSES, Decisions, RequestFeatures
from gnusnode.inference.policy.service import PolicyService


def situation_of(request: GenerationRequest) -> RequestFeatures:
    return RequestFeatures(request.topic.role, request.topic.family, request.verifier)


@dataclass(frozen=True)
class Speculator:
    """The engine's entry to speculation: it makes a request's decisions and its draft builder."""

    drafters: Sequence[Drafter]
    policy_service: PolicyService
    calibration: Calibration
    costs: CostCurve
    stop_tokens: frozenset[int]
    vocab_size: int
    timer: DrafterTimer = field(default_factory=DrafterTimer)  # of live drafting

    def decide(self, request: GenerationRequest) -> Decisions:
        """A request that names its drafters overrides the policy, but not the operator's limits."""
        with failures.contain("the policy"):
            decisions = self.policy_service.decide(situation_of(request))
            if not request.picks_drafters:
                return decisions
            named = filter(request.allows, self.policy_service.allowed)
            return replace(decisions, drafters=frozenset(named))
        return NO_GUESSES

    def open(
        self,
        request: GenerationRequest,
        decisions: Decisions,
        rule: GrammarState | None,
        limit: int,
        *,
        learn: bool,
    ) -> DraftBuilder:
        """For live decoding. `rule` stands at the grammar's start, and is left there."""
        drafting = self.draft(request, decisions, rule, limit, self.timer, learn=learn)
        # A trace asks the heads that the policy has off too, and they need the hidden states.
        if not drafting.ensemble.neural and self.wants_trace(request):
            drafting.ensemble.neural = self.has_any(NEURAL, request, decisions)
        return drafting

    def wants_trace(self, request: GenerationRequest) -> bool:
        """A request that overrides the policy says nothing about it."""
        usual = request.speculation != "off" and not request.picks_drafters
        return request.learn and usual and self.policy_service.wants_trace()

    def has_any(
        self, names: Container[DrafterName], request: GenerationRequest, decisions: Decisions
    ) -> bool:
        """Whether one of these could draft for the request, be it on or off."""
        draft_request = _draft_request(request, decisions)
        return any(_open(one, draft_request) for one in self.drafters if one.name in names)

    def draft(
        self,
        request: GenerationRequest,
        decisions: Decisions,
        rule: GrammarState | None,
        limit: int,
        timer: DrafterTimer,
        *,
        learn: bool,
    ) -> DraftBuilder:
        guessers = self._guessers(request, decisions)
        timed = {name: timer.timed(name, guesser) for name, guesser in guessers.items()}
        sampled = request.sampling.temperature > 0
        topic = request.topic
        estimator = self.calibration.open(
            topic.family, topic.shared_family, sampled=sampled, learn=learn
        )
        rule = rule if request.allows("schema_rule") else None
        return DraftBuilder(
            request.prompt,
            DrafterEnsemble(timed, estimator, decisions, self.vocab_size),
            rule,
            decisions,
            self.stop_tokens,
            len(request.prompt) + limit,
            self.costs.head_floor,
        )

    def _guessers(
        self, request: GenerationRequest, decisions: Decisions
    ) -> dict[DrafterName, Guesser]:
        draft_request = _draft_request(request, decisions)
        guessers = {
            drafter.name: guesser
            for drafter in self.drafters
            if drafter.name in decisions.drafters and (guesser := _open(drafter, draft_request))
        }
        if request.guide and "context_lookup" in guessers:
            lookup = guessers["context_lookup"]
            guessers["context_lookup"] = _guided(request.guide, len(request.prompt), lookup)
        if "frozen_micro_mtp" in guessers and "tiny_causal_tree" in guessers:
            # They do one job, as a chain or as a tree.
            del guessers["frozen_micro_mtp" if decisions.branches > 1 else "tiny_causal_tree"]
        return guessers


def _draft_request(request: GenerationRequest, decisions: Decisions) -> DraftRequest:
    def noise(position: int, tokens: list[int]) -> list[float]:
        return [sampling.temperature * each for each in gumbel(sampling, position, tokens).tolist()]

    sampling = request.sampling
    known = noise if sampling.truncated else None
    return DraftRequest(request.topic, request.prompt, request.prediction, decisions, known)


def _guided(guide: Guide, start: int, lookup: Guesser) -> Guesser:
    """A proposal is made of the request, as the lookup's guess is, and is the better of the two."""
    return lambda path: guide.guess(path.tokens[start:]) or lookup(path)


def _open(drafter: Drafter, draft_request: DraftRequest) -> Guesser | None:
    with failures.contain(drafter.name):
        return drafter.open(draft_request)
    return None
