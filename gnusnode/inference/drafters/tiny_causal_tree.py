"""The tiny causal tree (§24.9): two candidates at each place, given the path that leads there.

The head keeps no state between branches. The engine grows the tree likeliest first, and the
scheduler includes a branch only if its expected gain exceeds the cost of its row.
"""

from collections.abc import Sequence

from gnusnode.base.constants import DrafterName
from gnusnode.inference.drafters.drafter import DraftContext, DraftRequest, Guess, Guesser
from gnusnode.inference.drafters.heads.inference import HeadSession
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.policy.decisions import MAX_BRANCHES, MAX_NEURAL_DEPTH


class TinyCausalTree:
    """The drafter that guesses a binary tree of tokens with a causal head."""

    name: DrafterName = "tiny_causal_tree"

    def __init__(self, heads: HeadStore) -> None:
        self._heads = heads

    def open(self, draft_request: DraftRequest) -> Guesser | None:
        if not (head := self._heads.choose("tiny_causal_tree", draft_request)):
            return None
        session = HeadSession(head, len(draft_request.prompt))

        def guess(path: DraftContext) -> Sequence[Guess]:
            if path.hidden is None or path.guesses >= MAX_NEURAL_DEPTH:
                return ()
            return [
                Guess(token, head.calibrated(probability), MAX_BRANCHES * path.guesses + branch)
                for branch, (token, probability) in enumerate(session.guess(path))
            ]

        return guess
