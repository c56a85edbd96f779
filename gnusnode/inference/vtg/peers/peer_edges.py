"""What peers verified, merged for lookup. It is a function of the set of fragments alone."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.vtg.edges import MAX_FANOUT, Edges, group_ranks, group_starts
from gnusnode.inference.vtg.peers.fragment import SHARED_EDGES, Fragment
from gnusnode.inference.vtg.types import EdgeKind

# The most visits to one state that count from one origin, and from all origins together.
ORIGIN_CAP, PEER_VISITS_CAP = 12.0, 24.0

_CLAIMS = np.dtype(
    [("state", "u8"), ("token", "u4"), ("origin", "u2"), ("kind", "u1"), ("weight", "f4")]
)


class PeerEdges:
    """One tenant's edges from peers. Immutable, so one thread builds it and others read it."""

    def __init__(
        self, fragments: Iterable[Fragment] = (), weight: Callable[[bytes], float] = lambda _: 1.0
    ) -> None:
        ordered = sorted(fragments, key=lambda fragment: fragment.label)
        self.origins = sorted({fragment.label.origin for fragment in ordered})
        claims, visits = _claims(ordered, self.origins)
        weights = np.array([weight(origin) for origin in self.origins])[claims["origin"]]
        weighted = claims[weights > 0]
        weighted["weight"] *= weights[weights > 0]
        edges, totals = _pool(weighted, (visits * weights)[weights > 0])
        self.by_kind: list[int] = np.bincount(edges["kind"], minlength=len(EdgeKind)).tolist()
        # Memoryviews, since numpy takes longer to fetch one item than a lookup may take in all.
        # Always of copies: a packed record's field is unaligned, and a memoryview cannot read that.
        self._states, self._tokens, self._accepts, self._visits = (
            column.copy().data
            for column in (edges["state"], edges["token"], edges["weight"], totals)
        )
        strongest = _strongest(claims)
        self._predictions = claims[strongest]
        self._predictions["weight"] /= visits[strongest] + 2
        self._predicted_states = self._predictions["state"].copy()

    def __len__(self) -> int:
        return len(self._states)

    def audit_only(self) -> "PeerEdges":
        """A copy that can be audited, but has nothing to draft."""
        emptied = copy(self)
        emptied._states = self._states[:0]
        return emptied

    def get(self, state: bytes) -> tuple[float, list[tuple[int, float]]]:
        """The visits to a state, and each token that followed it with its accepts."""
        states, key = self._states, int.from_bytes(state, "little")
        first = bisect_left(states, key)
        if first == len(states) or states[first] != key:
            return 0.0, []
        end = bisect_right(states, key, first, min(first + MAX_FANOUT, len(states)))
        followers = zip(self._tokens[first:end], self._accepts[first:end], strict=True)
        return self._visits[first], list(followers)

    def audit(
        self, states: Sequence[Sequence[bytes]], tokens: Sequence[int]
    ) -> dict[bytes, tuple[float, float]]:
        """How many of these tokens each origin was expected to predict, and how many it did.

        An origin is scored on what would have been drafted: its best edge of the first state, among
        those before a token, that it knows.
        """
        keys = np.frombuffer(b"".join(map(b"".join, states)), "<u8")
        low, high = (
            np.searchsorted(self._predicted_states, keys, side) for side in ("left", "right")
        )
        asked = np.repeat(np.arange(len(keys)), high - low)
        if not len(asked):
            return {}
        predictions = self._predictions[low[asked] + group_ranks(group_starts(asked))]
        position = asked // len(states[0])
        _, first = np.unique(position << 16 | predictions["origin"], return_index=True)
        predictions = predictions[first]
        right = predictions["token"] == np.take(tokens, position[first])
        expected = np.bincount(predictions["origin"], predictions["weight"]).tolist()
        hits = np.bincount(predictions["origin"], right).tolist()
        return {self.origins[at]: (sum_, hits[at]) for at, sum_ in enumerate(expected) if sum_}


def _claims(fragments: list[Fragment], origins: list[bytes]) -> tuple[Edges, NDArray[np.float64]]:
    """Every edge, sorted by state and origin, with its origin's visits to that state."""
    edges = np.frombuffer(b"".join([each.edges.tobytes() for each in fragments]), SHARED_EDGES)
    number = {origin: index for index, origin in enumerate(origins)}
    numbers = np.array([number[each.label.origin] for each in fragments], int)
    origin = np.repeat(numbers, [each.label.length for each in fragments])
    order = np.argsort(edges["state"], kind="stable")  # fragments come sorted by origin
    edges, origin = edges[order], origin[order]
    first = group_starts(edges["state"], origin)
    group, accepts = np.cumsum(first) - 1, edges["accepts"].astype(float)
    claimed = np.bincount(group, accepts).astype(float)
    np.maximum.at(claimed, group, accepts + edges["rejects"])
    visits = np.minimum(claimed[group], ORIGIN_CAP)
    claims = np.empty(len(edges), _CLAIMS)
    for name in ("state", "token", "kind"):
        claims[name] = edges[name]
    claims["origin"], claims["weight"] = origin, accepts / claimed[group] * visits
    return claims, visits


def _pool(claims: Edges, visits: NDArray[np.float64]) -> tuple[Edges, NDArray[np.float32]]:
    """One edge for each state and token, and its state's visits, all under the one cap."""
    state = np.cumsum(group_starts(claims["state"])) - 1
    totals = np.bincount(state, visits * group_starts(claims["state"], claims["origin"]))
    keys, first, edge = np.unique(
        state << 32 | claims["token"], return_index=True, return_inverse=True
    )
    edges, state = claims[first], keys >> 32
    scale = np.minimum(PEER_VISITS_CAP / totals, 1)[state]
    edges["weight"] = np.bincount(edge, claims["weight"]) * scale
    kept = _best_first(state, edges)[group_ranks(group_starts(state)) < MAX_FANOUT]
    return edges[kept], (totals[state] * scale)[kept].astype(np.float32)


def _strongest(claims: Edges) -> NDArray[np.intp]:
    first = group_starts(claims["state"], claims["origin"])
    return np.asarray(_best_first(np.cumsum(first), claims)[first])


def _best_first(group: NDArray[np.intp], edges: Edges) -> NDArray[np.intp]:
    """The order that sorts each group by falling weight. One key sorts faster than two."""
    return np.argsort(group * 2 * PEER_VISITS_CAP - edges["weight"].astype(float), kind="stable")
