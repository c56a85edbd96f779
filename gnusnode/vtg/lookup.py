"""Blending what the levels of the graph say into chances for the next token.

Each level, most specific first, shares out part of the belief that is left, the more the oftener
its state was visited. Hearsay may make a level surer, but where this node has seen the state
itself, all hearsay together weighs less than that.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from gnusnode.vtg.local_edges import LocalEdges, TableKey
from gnusnode.vtg.peers.peer_edges import PeerEdges
from gnusnode.vtg.states import BoundLevel, StateHasher

BELOW_OWN = 0.9
# Levels that could move a chance by less than this are not read.
NEGLIGIBLE = 0.06


class TokenCandidate(NamedTuple):
    token: int
    chance: float
    view: BoundLevel  # the most specific that has an edge to the token
    heard: bool  # that edge is hearsay


class GraphLookup:
    """Looks up the positions of one answer. It takes no lock, and sees learning at once."""

    def __init__(
        self, states: StateHasher, own: LocalEdges, space: TableKey, peer_edges: PeerEdges
    ) -> None:
        self._states = states
        self._own = own
        self._table = own.table(space)
        self._peer_edges = peer_edges if len(peer_edges) else None

    def follow(self, tokens: Sequence[int], most: int) -> list[TokenCandidate]:
        """What may come after `tokens`, likeliest first."""
        chances: dict[int, float] = {}
        sources: dict[int, tuple[BoundLevel, bool]] = {}
        now, half_life, peer_edges = self._own.now, self._own.half_life, self._peer_edges
        states, left = self._states.before(tokens, len(tokens)), 1.0
        for state, view in zip(states, self._states.views, strict=True):
            rows = self._table.get(state)
            told, rumours = peer_edges.get(state) if peer_edges is not None else (0.0, ())
            if not rows and not told:
                continue
            seen = (rows[0][2] + rows[0][3]) * 2 ** ((rows[0][4] - now) / half_life) if rows else 0
            trusted = min(told, BELOW_OWN * seen) if seen else told
            if not seen + trusted:
                continue  # faded to nothing
            given = left * (seen + told) / (seen + told + view.doubt)
            unit, left = given / (seen + trusted), left - given
            for row in rows:
                token, share = row[1], unit * row[2] * 2 ** ((row[4] - now) / half_life)
                if token in chances:
                    chances[token] += share
                else:
                    chances[token], sources[token] = share, (view, False)
            for token, accepts in rumours:
                share = unit * accepts * trusted / told
                if token in chances:
                    chances[token] += share
                else:
                    chances[token], sources[token] = share, (view, True)
            if left < NEGLIGIBLE:
                break
        best = sorted(chances.items(), key=itemgetter(1), reverse=True)[:most]
        return [TokenCandidate(token, chance, *sources[token]) for token, chance in best]
