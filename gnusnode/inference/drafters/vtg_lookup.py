"""The graph drafter: what followed the same states in answers verified here or by peers (§24.5).

The graph knows which values a field takes, but not which one this request is about. The question
often names it, so a candidate that it mentions, in any spelling, is favoured.
"""

from collections.abc import Sequence
from operator import itemgetter

from gnusnode.base.constants import DrafterName
from gnusnode.inference.drafters.context_lookup import TokenNormalizer
from gnusnode.inference.drafters.drafter import DraftContext, DraftRequest, Guess, Guesser
from gnusnode.inference.model.tokenizer import Tokenizer
from gnusnode.inference.vtg.graph import Graph

WEIGHED, OFFERED = 6, 3  # candidates; the grammar may forbid the first
QUESTION_TOKENS = 128
# What a candidate's odds are multiplied by if the question mentions it, and those of the tokens
# that the graph does not know, which it may mention as well.
MENTIONED, UNKNOWN = 4.0, 1.5


class VtgLookup:
    """The drafter that looks up the next token in the graph."""

    name: DrafterName = "vtg_lookup"

    def __init__(self, graph: Graph, tokenizer: Tokenizer) -> None:
        self._graph = graph
        self._tokenizer = tokenizer
        self._spellings = TokenNormalizer(tokenizer.piece)

    def open(self, draft_request: DraftRequest) -> Guesser:
        reader = self._graph.reader(draft_request.topic, len(draft_request.prompt))
        words, spellings = self._words_asked(draft_request.prompt), self._spellings
        proposed, size = self._graph.proposed, self._tokenizer.size

        def guess(path: DraftContext) -> Sequence[Guess]:
            weighed, known, favoured = [], 0.0, 0.0
            for token, chance, view, from_peer, only_peers in reader.follow(path.tokens, WEIGHED):
                if token < size:  # a peer may name any number
                    mentioned = spellings[token] in words
                    known, favoured = known + chance, favoured + chance * mentioned
                    # Peer edges are calibrated separately, so bad ones cannot discredit our own.
                    evidence = 4 * view.level + 2 * mentioned + from_peer
                    odds = chance * MENTIONED if mentioned else chance
                    weighed.append((odds, token, evidence, view.kind, only_peers))
            if not weighed:
                return ()
            total = 1.0
            if favoured:
                weighed.sort(key=itemgetter(0), reverse=True)
                total += (MENTIONED - 1) * favoured + (UNKNOWN - 1) * max(1 - known, 0)
            proposed[weighed[0][3]] += 1
            return [
                Guess(token, min(odds / total, 1.0), case, from_peers=only_peers)
                for odds, token, case, _, only_peers in weighed[:OFFERED]
            ]

        return guess

    def _words_asked(self, prompt: Sequence[int]) -> set[str]:
        """The words of the last turn, which lies between the last two end tokens."""
        tail, tokenizer = prompt[-QUESTION_TOKENS:], self._tokenizer
        ends = [at for at, token in enumerate(tail) if token in tokenizer.ends]
        turn = tail[ends[-2] :] if len(ends) > 1 else tail
        return {self._spellings[t] for t in turn if tokenizer.piece(t).strip().isalpha()}
