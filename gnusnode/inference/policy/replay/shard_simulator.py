"""What shard promotion is worth, found by running the requests through small simulated shards.

A trace holds the real shard's drafts, and those would not change with promotion. So each request
also passes through one shard for each of a few levels of promotion, which counts the tokens that
it predicted and the edges that it stored.
"""

from collections import OrderedDict

import numpy as np

from gnusnode.inference.policy.costs import DeviceTraits
from gnusnode.inference.policy.idle import Pause
from gnusnode.inference.policy.replay.trace import Trace
from gnusnode.inference.policy.weights import Reals

LEVELS = (0.0, 1 / 3, 2 / 3, 1.0)
EDGES_PER_MB, MAX_EDGES = 128, 8192
MEMORY_PENALTY = 0.002  # fitness lost for one new edge a token


class ShardSimulator:
    """One simulated shard for each level of promotion."""

    def __init__(self, device: DeviceTraits) -> None:
        capacity = min(max(int(device.vtg_mb * EDGES_PER_MB), 1), MAX_EDGES)
        self._shards = [_Shard(level, capacity) for level in LEVELS]
        self._saving = 1 - device.costs.row_ms / device.costs(1)

    def run(self, trace: Trace, pause: Pause) -> Reals:
        """The fitness that each level has on a request, less that of the last."""
        steps = list(zip(trace.states, trace.follows, strict=True))
        worth = []
        for shard in self._shards:
            pause()
            predicted, stored = shard.serve(steps)
            worth.append((predicted * self._saving - stored * MEMORY_PENALTY) / max(len(steps), 1))
        return np.array([one - worth[-1] for one in worth])


class _Shard:
    def __init__(self, promotion: float, capacity: int) -> None:
        self._promotion = promotion
        self._capacity = capacity
        self._edges: OrderedDict[int, int] = OrderedDict()  # the least recently useful first

    def serve(self, steps: list[tuple[tuple[int, ...], int]]) -> tuple[int, int]:
        """Predict an answer, then learn it. Returns the tokens predicted and the edges added."""
        edges = self._edges
        hits = [self._predict(states) == token for states, token in steps]
        before = len(edges)
        for (states, token), hit in zip(steps, hits, strict=True):
            # As in the real shard, new states are stored after a hit, and for a share of misses.
            promoted = hit or states[-1] % 256 < 256 * self._promotion
            for state in states:
                if promoted or state in edges:
                    edges[state] = token
                    if hit:
                        edges.move_to_end(state)
        added = len(edges) - before
        while len(edges) > self._capacity:
            edges.popitem(last=False)
        return sum(hits), added

    def _predict(self, states: tuple[int, ...]) -> int | None:
        return next(
            (self._edges[state] for state in reversed(states) if state in self._edges), None
        )
