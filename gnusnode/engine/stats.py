"""Counting what one request's passes cost and what its drafts gained."""

import time
from collections import Counter
from dataclasses import replace

from gnusnode.constants import DrafterName
from gnusnode.engine.decoding.output import OutputState
from gnusnode.engine.request import Timings
from gnusnode.engine.speculation.draft_tree import DraftNode
from gnusnode.policy.costs import AnswerShape, CostCurve
from gnusnode.policy.outcome import ClockedStats, SpeculationStats, tallies


class RequestTimer:
    def __init__(self) -> None:
        self._arrived = self._began = time.perf_counter()
        self._prompted: float | None = None

    def begin(self) -> None:
        self._began = time.perf_counter()

    def produced(self, draft_s: float) -> None:
        """A draft can ride on the prompt's pass, but the time that it took is decoding time."""
        self._prompted = self._prompted or time.perf_counter() - draft_s

    def stop(self) -> Timings:
        now = time.perf_counter()
        prompted = self._prompted or now
        spans = self._began - self._arrived, prompted - self._began, now - prompted
        return Timings(*(1000 * span for span in spans))


class SequenceStats:
    def __init__(self, costs: CostCurve) -> None:
        self.passes = 0
        self.shared = 0
        self.narrow = 0  # choices among few tokens
        self._costs = costs
        self._sizes = Counter[tuple[int, int]]()  # of the passes: their rows, and scored rows
        self._proposed = Counter[DrafterName]()
        self._scheduled = Counter[DrafterName]()
        self._by_position = Counter[tuple[int, bool]]()
        self._predicted = Counter[bool]()
        self._from_peers = Counter[bool]()

    @property
    def prediction(self) -> tuple[int, int]:
        return self._predicted[True], self._predicted[False]

    def enter(
        self, rows: int, scored: bool, drawn: list[DraftNode], accepted: list[DraftNode]
    ) -> None:
        """Record a pass that produced tokens. Of the prompt, `rows` counts only the last token."""
        self._sizes[rows, scored + sum(node.scheduled for node in drawn)] += 1
        self.passes += 1
        depths: dict[object, int] = {}
        for node in drawn:
            depths[node] = depths.get(node.parent, -1) + 1
            self._proposed[node.proposal.drafter] += 1
            if node.scheduled:
                self._scheduled[node.proposal.drafter] += 1
                self._by_position[depths[node], node in accepted] += 1
                self._predicted[node in accepted] += bool(node.proposal.guess.predicted)
                self._from_peers[node in accepted] += bool(node.proposal.from_peers)

    def close(self, output: OutputState, shape: AnswerShape) -> SpeculationStats:
        costs, seen = self._costs, self._by_position
        accepted = Counter[DrafterName](token.drafter for token in output.tokens if token.drafter)
        forced: Counter[DrafterName] = Counter({"schema_rule": accepted["schema_rule"]})
        by_drafter = tallies(self._proposed + forced, self._scheduled + forced, accepted, costs)
        positions = range(max((depth + 1 for depth, _ in seen), default=0))
        one_row = [costs.price(1, scored, shape) for scored in (0, 1)]
        plain = [one_row[at not in output.forced] for at in range(len(output.ids))]
        priced_ms = sum(count * costs.price(*size, shape) for size, count in self._sizes.items())
        return SpeculationStats(
            tokens=len(output.tokens),
            passes=self.passes,
            by_drafter=by_drafter,
            by_position=tuple((seen[i, True] + seen[i, False], seen[i, True]) for i in positions),
            shared=self.shared,
            # Plain decoding's first pass is the prompt's cost.
            priced_ms=max(priced_ms - sum(plain[:1]), 0.0),
            plain_ms=sum(plain[1:], 0.0),
        )

    def with_clock(self, stats: SpeculationStats, timings: Timings) -> SpeculationStats:
        """A shared pass's time is not one answer's, so such an answer is not clocked."""
        if stats.shared:
            return stats
        costs, accepted = self._costs, self._from_peers[True]
        peer_ms = accepted * costs(1) - self._from_peers.total() * costs.row_ms
        times = timings.decode_ms, stats.priced_ms, stats.plain_ms
        return replace(stats, clocked=ClockedStats(1, stats.tokens, *times, accepted, peer_ms))
