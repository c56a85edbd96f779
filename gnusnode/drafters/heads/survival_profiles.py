"""Prefix survival profiles (§24.7): a head's acceptance rate by draft depth, in a family.

They are edges of the graph, so they decay with it, and reach peers that run the same head.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from gnusnode.drafters.drafter import DraftContext, DraftRequest
from gnusnode.drafters.heads.head import Head
from gnusnode.limits import LruDict
from gnusnode.policy.decisions import MAX_NEURAL_DEPTH
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.types import Anchor, EdgeKind, GraphScope, VerifiedAnswer

MAX_OPEN = 64  # requests whose guesses wait for the final answer
MAX_GUESSES = 96  # kept for one request
_PRIOR = 8  # pseudo-counts, half of them accepted
_REJECTED, _ACCEPTED = 0, 1


@dataclass(frozen=True)
class _Record:
    head: str
    guesses: list[tuple[int, int, list[int]]] = field(default_factory=list)  # depth, at, tokens


class SurvivalProfiles:
    """A recorder of heads' guesses, and a reader of the acceptance rates that they give."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._open = LruDict[int, _Record](MAX_OPEN)
        self._lock = threading.Lock()

    def profile(self, topic: GraphScope, head: Head) -> list[float]:
        """For each depth, the chance that a guess is right if those before it are."""
        rates = []
        for depth in range(MAX_NEURAL_DEPTH):
            followers = self._graph.recall(topic, _anchor(topic, head.hash, depth))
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
                self._graph.note(verified, _anchor(verified.topic, record.head, depth), outcome)


def _anchor(topic: GraphScope, head: str, depth: int) -> Anchor:
    return Anchor(EdgeKind.SURVIVAL_PROFILE, f"{topic.family} {head} {depth}")
