"""The frozen micro-MTP head (§24.10): a chain of guesses from the state of the last pass."""

from collections.abc import Sequence

from gnusnode.constants import DrafterName
from gnusnode.drafters.drafter import DraftContext, DraftRequest, Guess, Guesser
from gnusnode.drafters.heads.inference import HeadSession
from gnusnode.drafters.heads.store import HeadStore
from gnusnode.drafters.heads.survival_profiles import SurvivalProfiles
from gnusnode.policy.decisions import MAX_NEURAL_DEPTH
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.types import VerifiedAnswer

MIN_SURVIVAL = 0.1  # where fewer guesses survive, asking the head costs more than it saves
RETRY = 8  # even there it is asked at one position in so many, so that a profile can recover


class FrozenMicroMtp:
    """The drafter that guesses a chain of tokens with a causal head."""

    name: DrafterName = "frozen_micro_mtp"

    def __init__(self, heads: HeadStore, graph: Graph) -> None:
        self._heads = heads
        self._survival = SurvivalProfiles(graph)

    def open(self, draft_request: DraftRequest) -> Guesser | None:
        if not (head := self._heads.choose("frozen_micro_mtp", draft_request)):
            return None
        session = HeadSession(head, len(draft_request.prompt))
        profile = self._survival.profile(draft_request.topic, head)
        record = self._survival.record(draft_request, head)

        def guess(path: DraftContext) -> Sequence[Guess]:
            depth = path.guesses
            if path.hidden is None or depth >= MAX_NEURAL_DEPTH:
                return ()
            if profile[depth] < MIN_SURVIVAL and path.committed % RETRY:
                return ()
            choices = session.guess(path)
            if choices:
                record(path, choices[0].token)
            return [
                Guess(token, head.calibrated(probability), depth) for token, probability in choices
            ]

        return guess

    def learn(self, verified: VerifiedAnswer) -> None:
        self._survival.learn(verified)
