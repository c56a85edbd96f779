"""The drafters that guess token by token with a causal head, from the state of the last pass.

The frozen micro-MTP head (§24.10) drafts a chain. The tiny causal tree (§24.9) offers its runner-up
too, and the scheduler includes that branch only if its expected gain exceeds the cost of its row.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gnusnode.base.limits import LruDict
from gnusnode.inference.drafters.drafter import DraftContext, DraftRequest, Guess, Guesser
from gnusnode.inference.drafters.heads.file_format import HeadKind
from gnusnode.inference.drafters.heads.head import Head
from gnusnode.inference.drafters.heads.inference import HeadSession, TokenProbability
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.policy.decisions import MAX_BRANCHES, MAX_NEURAL_DEPTH
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.types import Anchor, EdgeKind, GraphScope, VerifiedAnswer

MIN_SURVIVAL = 0.1  # where fewer guesses survive, asking the head costs more than it saves
RETRY = 8  # even there it is asked at one position in so many, so that a profile can recover

# A head's doubt is partly ignorance, which the noise cannot settle. Fitted on unseen answers.
NOISE_WEIGHT, USUAL_NOISE = 0.5, 1.0

MAX_OPEN = 64  # requests whose guesses wait for the final answer
MAX_GUESSES = 96  # kept for one request
_PRIOR = 8  # pseudo-counts, half of them accepted
_OPTIMISM = 64  # pseudo-counts, all accepted, when heads are compared
_REJECTED, _ACCEPTED = 0, 1


class CausalDrafter:
    """The chain or the tree. Its head keeps no state between branches."""

    def __init__(self, name: HeadKind, heads: HeadStore, survival: "SurvivalProfiles") -> None:
        self.name = name
        self._heads = heads
        self._survival = survival

    def open(self, draft_request: DraftRequest) -> Guesser | None:
        heads = [*filter(None, [self._heads.choose(self.name, draft_request), self._heads.shipped])]
        if not heads:
            return None
        head, start = self._survival.best(draft_request.topic, heads), len(draft_request.prompt)
        session, noise = HeadSession(head, start), draft_request.noise
        profile = self._survival.profile(draft_request.topic, head)
        record = self._survival.record(draft_request, head)

        def guess(path: DraftContext) -> Sequence[Guess]:
            depth = path.guesses
            if path.hidden is None or depth >= MAX_NEURAL_DEPTH:
                return ()
            if profile[depth] < MIN_SURVIVAL and path.committed % RETRY:
                return ()
            if not (choices := session.guess(path)):
                return ()
            if noise:
                tokens = [choice.token for choice in choices]
                choices = given_noise(choices, noise(len(path.tokens) - start, tokens))
            record(path, choices[0].token)
            return [
                Guess(token, head.calibrated(probability), depth + MAX_NEURAL_DEPTH * branch)
                for branch, (token, probability) in enumerate(choices[:MAX_BRANCHES])
            ]

        return guess


def given_noise(choices: list[TokenProbability], noise: list[float]) -> list[TokenProbability]:
    """The choices, likeliest first, once it is known what the draw adds to their logits."""
    others = max(1 - sum(choice.probability for choice in choices), 0)
    weights = [
        choice.probability * math.exp(NOISE_WEIGHT * (added - USUAL_NOISE))
        for choice, added in zip(choices, noise, strict=True)
    ]
    total = others + sum(weights)
    shifted = (TokenProbability(c.token, w / total) for c, w in zip(choices, weights, strict=True))
    return sorted(shifted, key=lambda choice: -choice.probability)


@dataclass(frozen=True)
class _Record:
    head: str
    guesses: list[tuple[int, int, list[int]]] = field(default_factory=list)  # depth, at, tokens


class SurvivalProfiles:
    """Prefix survival profiles (§24.7): a head's acceptance rate by draft depth, in a family.

    They are edges of the graph, so they decay with it, and reach peers that run the same head.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._open = LruDict[int, _Record](MAX_OPEN)
        self._lock = threading.Lock()

    def profile(self, topic: GraphScope, head: Head) -> list[float]:
        """For each depth, the chance that a guess is right if those before it are."""
        counts = (self._counts(topic, head, depth) for depth in range(MAX_NEURAL_DEPTH))
        return [(accepted + _PRIOR / 2) / (tried + _PRIOR) for accepted, tried in counts]

    def best(self, topic: GraphScope, heads: Sequence[Head]) -> Head:
        """The head whose first guesses this family accepts most often. Each gets its trial."""

        def optimistic_rate(head: Head) -> float:
            accepted, tried = self._counts(topic, head, 0)
            return (accepted + _OPTIMISM) / (tried + _OPTIMISM)

        return max(heads, key=optimistic_rate)

    def _counts(self, topic: GraphScope, head: Head, depth: int) -> tuple[float, float]:
        followers = self._graph.recall(topic, _anchor(head.hash, depth))
        counts = {token: count for token, count, _ in followers}
        return counts.get(_ACCEPTED, 0), counts.get(_ACCEPTED, 0) + counts.get(_REJECTED, 0)

    def record(
        self, draft_request: DraftRequest, head: Head
    ) -> Callable[[DraftContext, int], None]:
        """A callback that records a request's guesses. They count once its answer is verified."""
        with self._lock:
            key = hash((draft_request.topic, draft_request.prompt))
            record = self._open.setdefault(key, _Record(head.hash))

        def guessed(path: DraftContext, token: int) -> None:
            if len(record.guesses) < MAX_GUESSES and record.head == head.hash:
                draft = [*path.tokens[path.committed :], token]
                record.guesses.append((path.guesses, path.committed, draft))

        return guessed

    def learn(self, verified: VerifiedAnswer) -> None:
        with self._lock:
            record = self._open.pop(hash((verified.topic, verified.tokens[: verified.start])), None)
        if record is None:
            return
        for depth, at, draft in list(record.guesses):
            truth = list(verified.tokens[at : at + len(draft)])
            if truth[:-1] == draft[:-1]:
                outcome = _ACCEPTED if truth == draft else _REJECTED
                self._graph.note(verified, _anchor(record.head, depth), outcome)


def _anchor(head: str, depth: int) -> Anchor:
    return Anchor(EdgeKind.SURVIVAL_PROFILE, f"{head} {depth}")
