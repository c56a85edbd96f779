"""Next-token probabilities, interpolated over the graph's levels.

Each level, most specific first, takes visits / (visits + prior) of the probability that is left,
and divides it among its state's edges by their accepts. Peers' visits add to a level's share. But
in dividing it they count for at most 0.9 of this node's local visits, if it has any.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

from gnusnode.inference.vtg.local_edges import LocalEdges, TableKey
from gnusnode.inference.vtg.peers.peer_edges import PeerEdges
from gnusnode.inference.vtg.states import BoundLevel, HomeStates, SharedStates
from gnusnode.inference.vtg.table import Row

PEER_SHARE = 0.9
# Levels that could move a chance by less than this are not read.
NEGLIGIBLE = 0.06

_UNVISITED: Iterator[list[Row]] = repeat([])
_UNHEARD: Iterator[tuple[float, list[tuple[int, float]]]] = repeat((0.0, []))


class TokenCandidate(NamedTuple):
    """A possible next token, and where the graph found it."""

    token: int
    chance: float
    level: BoundLevel  # the most specific that has an edge to the token
    from_peer: bool  # at that level
    only_peers: bool  # at every level that was read


class GraphLookup:
    """The lookups for one answer. It takes no lock, and sees learning at once."""

    def __init__(
        self,
        states: HomeStates,
        local: LocalEdges,
        key: TableKey,
        peers: tuple[SharedStates, PeerEdges] | None,
    ) -> None:
        self._states = states
        self._local = local
        self._table = local.table(key)
        self._peers = peers

    def follow(self, tokens: Sequence[int], most: int) -> list[TokenCandidate]:
        """What may come after `tokens`, likeliest first."""
        visited, heard = _UNVISITED, _UNHEARD  # Where there are no edges, nothing is hashed.
        if self._table:
            visited = map(self._table.get, self._states.before(tokens, len(tokens)))
        if self._peers:
            states, peer_edges = self._peers
            heard = map(peer_edges.get, states.before(tokens, len(tokens)))
        elif visited is _UNVISITED:
            return []
        chances: dict[int, float] = {}
        sources: dict[int, tuple[BoundLevel, bool]] = {}
        own: set[int] = set()
        now, half_life, left = self._local.now, self._local.half_life, 1.0
        levels = zip(self._states.levels, visited, heard, strict=False)
        for level, rows, (peer_visits, peer_rows) in levels:
            if not rows and not peer_visits:
                continue
            visits = 0
            if rows:
                visits = (rows[0][2] + rows[0][3]) * 2 ** ((rows[0][4] - now) / half_life)
            capped = min(peer_visits, PEER_SHARE * visits) if visits else peer_visits
            if not visits + capped:
                continue  # decayed to nothing
            mass = left * (visits + peer_visits) / (visits + peer_visits + level.prior)
            unit, left = mass / (visits + capped), left - mass
            for row in rows:
                token, share = row[1], unit * row[2] * 2 ** ((row[4] - now) / half_life)
                own.add(token)
                chances[token] = chances.get(token, 0) + share
                sources.setdefault(token, (level, False))
            for token, accepts in peer_rows:
                chances[token] = chances.get(token, 0) + unit * accepts * capped / peer_visits
                sources.setdefault(token, (level, True))
            if left < NEGLIGIBLE:
                break
        best = sorted(chances.items(), key=itemgetter(1), reverse=True)[:most]
        return [
            TokenCandidate(token, chance, *sources[token], token not in own)
            for token, chance in best
        ]
