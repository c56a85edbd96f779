"""Fill patterns (§24.7): what a family's answers usually put in each hole of their skeleton."""

from collections.abc import Sequence

from gnusnode.drafters.heads.inference import TokenProbability
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.types import Anchor, EdgeKind, GraphScope, VerifiedAnswer

MAX_HOLES = 64  # learned from one answer
_SKELETON = 4  # tokens that name a hole, such as a key and its colon


class FillPatterns:
    """The graph's record of the first token that usually follows each run of forced tokens."""

    def __init__(self, graph: Graph, vocab_size: int) -> None:
        self._graph = graph
        self._vocab_size = vocab_size  # a peer may name any number as a token

    def usual(self, topic: GraphScope, cue: Sequence[int]) -> TokenProbability | None:
        for token, accepts, rejects in self._graph.recall(topic, _anchor(topic, cue)):
            if token < self._vocab_size:
                return TokenProbability(token, accepts / (accepts + rejects + 1))
        return None

    def learn(self, verified: VerifiedAnswer) -> None:
        tokens, forced = verified.tokens, verified.forced
        holes = sorted(at + 1 for at in forced if at + 1 not in forced and at + 1 < len(tokens))
        for at in holes[:MAX_HOLES]:
            self._graph.note(verified, _anchor(verified.topic, tokens[:at]), tokens[at])


def _anchor(topic: GraphScope, before: Sequence[int]) -> Anchor:
    return Anchor(EdgeKind.FILL_PATTERN, f"{topic.family} {list(before[-_SKELETON:])}")
