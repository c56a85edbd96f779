"""Which policy a node uses, and how it comes to use another. No I/O.

- The candidate is promoted if it beats the active policy on held-back traces, significantly.
- A promoted policy becomes the last good one once live answers confirm its evaluation. If they
  are much slower, the last good one returns.
- The starting policy returns if it clearly beats the active one, as when the workload changes.
- What one workload taught may harm another. So the active policy serves only the kinds of request
  on whose held-back traces it beats the starting policy, which serves the others.
- A pin overrides all of that.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import structlog

from gnusnode.inference.policy.decisions import RequestFeatures
from gnusnode.inference.policy.learning.fitness import HeldOutEvaluation, margin
from gnusnode.inference.policy.weights import Policy, Reals

log = structlog.get_logger()

MAX_EARLIER = 4
MIN_OUTCOMES, MAX_OUTCOMES = 12, 48
SHORTFALL = 0.10  # of the speed that replay predicted
CLEAR_LEAD = 0.01
COOL_OFF = 24  # live answers after a rollback, for the traces to catch up with what went wrong
MIN_FAMILIES = 3  # of one role, before their traces speak for its new families


@dataclass
class PolicyRollout:
    """A node's active, last good and earlier policies, and the rules for moving between them."""

    start: Policy
    active: Policy
    good: Policy
    pinned: bool = False
    earlier: list[Policy] = field(default_factory=list)  # the latest last
    scope: tuple[str, ...] | None = None  # the kinds and roles that `active` serves; None for all
    _predicted: Mapping[str, Reals] = field(default_factory=dict)  # fitness, by family
    _shortfalls: deque[tuple[str, float]] = field(
        default_factory=lambda: deque(maxlen=MAX_OUTCOMES)
    )
    _served: int = 0  # live answers under the active policy
    _cooling: int = 0

    def policy_for(self, situation: RequestFeatures) -> Policy:
        scope = self.scope
        if self.pinned or scope is None or _kind(situation) in scope or situation.role in scope:
            return self.active
        return self.start

    def review(
        self, candidate: HeldOutEvaluation, active: HeldOutEvaluation, start: HeldOutEvaluation
    ) -> None:
        if self.pinned or active.policy != self.active:
            return
        eligible = candidate.policy != self.active and not self._cooling
        if eligible and candidate.beats(active):
            log.info("policy promoted", policy=candidate.policy.hash)
            self.use(candidate.policy)
            active = candidate
        if start.beats(active) and start.fitness > active.fitness + CLEAR_LEAD:
            self._fall_back(self.start, "the starting policy does better")
        else:
            self._predicted, self.scope = active.by_family, _scope(active, start)

    def observe(self, policy: str, family: str, speed: float) -> None:
        """Take in a live answer's speed, on the scale of fitness."""
        self._cooling = max(self._cooling - 1, 0)
        if self.pinned or policy != self.active.hash or family not in self._predicted:
            return
        self._shortfalls.append((family, self._predicted[family].mean() - speed))
        self._served += 1
        if self.active == self.good or len(self._shortfalls) < MIN_OUTCOMES:
            return
        families, values = zip(*self._shortfalls, strict=True)
        shortfalls = np.array(values)
        # The prediction is itself a mean of a few traces, and may have been lucky.
        traces = sum(len(self._predicted.get(one, ())) for one in set(families))
        if shortfalls.mean() > SHORTFALL + margin(shortfalls, len(shortfalls), traces):
            self._fall_back(self.good, "live answers are slower than replay said")
            self._cooling = COOL_OFF
        elif self._served >= MIN_OUTCOMES and shortfalls.mean() < SHORTFALL / 2:
            self.good = self.active

    def use(self, policy: Policy) -> None:
        if policy != self.active:
            # Evidence builds up over all the promotions since the last good policy.
            if self.active == self.good:
                self._shortfalls.clear()
            kept = [one for one in self.earlier if one != policy]
            self.earlier = [*kept, self.active][-MAX_EARLIER:]
            self.active, self._predicted, self._served = policy, {}, 0

    def step_back(self) -> None:
        """Return to the policy before the active one, and drop the active one."""
        left = self.active
        self.use(self.earlier[-1] if self.earlier else self.start)
        self.earlier = [one for one in self.earlier if one != left]
        self.good = self.active

    def _fall_back(self, policy: Policy, cause: str) -> None:
        log.warning("policy rolled back", left=self.active.hash, policy=policy.hash, cause=cause)
        self.active = self.good = policy
        self.earlier = [one for one in self.earlier if one != policy]
        self.scope, self._predicted, self._served = (), {}, 0
        self._shortfalls.clear()


def _kind(situation: RequestFeatures) -> str:
    return f"{situation.role} {situation.family}"


def _scope(active: HeldOutEvaluation, start: HeldOutEvaluation) -> tuple[str, ...]:
    families = Counter(role for role, _ in {(one.role, one.family) for one in active.situations})
    groups = defaultdict[str, list[int]](list)
    for index, situation in enumerate(active.situations):
        groups[_kind(situation)].append(index)
        if families[situation.role] >= MIN_FAMILIES:
            groups[situation.role].append(index)
    return tuple(name for name, group in groups.items() if active.on(group).beats(start.on(group)))
