"""The graph drafter: what followed the same states in answers verified here or by peers (§24.5)."""

from collections.abc import Sequence

from gnusnode.drafters.drafter import Brief, Guess, Guesser, Path
from gnusnode.terms import DrafterName
from gnusnode.vtg.graph import Graph

CANDIDATES = 3  # the grammar may forbid the first


class VtgLookup:
    name: DrafterName = "vtg_lookup"

    def __init__(self, graph: Graph, vocab_size: int) -> None:
        self._graph = graph
        self._vocab_size = vocab_size  # a peer may name any number as a token

    def open(self, brief: Brief) -> Guesser:
        reader = self._graph.reader(brief.topic, len(brief.prompt))
        proposed, vocab_size = self._graph.proposed, self._vocab_size

        def guess(path: Path) -> Sequence[Guess]:
            candidates = reader.follow(path.tokens, CANDIDATES)
            if candidates:
                proposed[candidates[0].view.kind] += 1
            # Hearsay is calibrated apart, so that liars cannot spoil trust in the node's own edges.
            return [
                Guess(token, chance, 2 * view.level + heard)
                for token, chance, view, heard in candidates
                if token < vocab_size
            ]

        return guess
