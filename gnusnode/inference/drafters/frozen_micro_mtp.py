"""The frozen micro-MTP head (§24.10): a chain of guesses from the state of the last pass."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gnusnode.base.constants import DrafterName
from gnusnode.base.limits import LruDict
from gnusnode.inference.drafters.drafter import DraftContext, DraftRequest, Guess, Guesser
from gnusnode.inference.drafters.heads.head import Head
from gnusnode.inference.drafters.heads.inference import HeadSession
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.policy.decisions import MAX_NEURAL_DEPTH
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.types import Anchor, EdgeKind, GraphScope, VerifiedAnswer

MIN_SURVIVAL = 0.1  # where fewer guesses survive, asking the head costs more than it saves
RETRY = 8  # even there it is asked at one position in so many, so that a profile can recover

MAX_OPEN = 64  # requests whose guesses wait for the final answer
MAX_GUESSES = 96  # kept for one request
_PRIOR = 8  # pseudo-counts, half of them accepted
_REJECTED, _ACCEPTED = 0, 1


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
        rates = []
        for depth in range(MAX_NEURAL_DEPTH):
            followers = self._graph.recall(topic, _anchor(head.hash, depth))
            counts = {token: count for token, count, _ in followers}
            accepted, rejected = counts.get(_ACCEPTED, 0), counts.get(_REJECTED, 0)
            rates.append((accepted + _PRIOR / 2) / (accepted + rejected + _PRIOR))
        return rates

    def record(
        self, draft_request: DraftRequest, head: Head
    ) -> Callable[[DraftContext, int], None]:
        """A callback that records a request's guesses. They count once its answer is verified."""
        with self._lock:
            key = hash((draft_request.topic, draft_request.prompt))
            record = self._open.setdefault(key, _Record(head.hash))

        def guessed(path: DraftContext, token: int) -> None:
            if len(record.guesses) < MAX_GUESSES:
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
