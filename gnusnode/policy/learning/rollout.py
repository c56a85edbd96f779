"""Which policy a node uses, and how it comes to use another. No I/O.

- The candidate is promoted if it beats the active policy on held-back traces, beyond luck.
- A promoted policy becomes the last good one once live answers bear its trial out. If they fall
  well short, the last good one returns.
- The starting policy returns if it clearly beats the active one, as when the workload changes.
- A pin overrides all of that.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import structlog

from gnusnode.policy.learning.evaluation import HeldOutEvaluation, margin
from gnusnode.policy.weights import Policy, Reals

log = structlog.get_logger()

MAX_EARLIER = 4
MIN_OUTCOMES, MAX_OUTCOMES = 12, 48
SHORTFALL = 0.10  # of the speed that replay promised
CLEAR_LEAD = 0.01
COOL_OFF = 24  # live answers after a rollback, for the traces to catch up with what went wrong


@dataclass
class PolicyRollout:
    start: Policy
    active: Policy
    good: Policy
    pinned: bool = False
    earlier: list[Policy] = field(default_factory=list)  # the latest last
    _promised: Mapping[str, Reals] = field(default_factory=dict)  # the trial, by family
    _shortfalls: deque[tuple[str, float]] = field(
        default_factory=lambda: deque(maxlen=MAX_OUTCOMES)
    )
    _served: int = 0  # live answers under the active policy
    _cooling: int = 0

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
            self._promised = active.by_family

    def observe(self, policy: str, family: str, speed: float) -> None:
        """Take in a live answer's speed, on the scale of fitness."""
        self._cooling = max(self._cooling - 1, 0)
        if self.pinned or policy != self.active.hash or family not in self._promised:
            return
        self._shortfalls.append((family, self._promised[family].mean() - speed))
        self._served += 1
        if self.active == self.good or len(self._shortfalls) < MIN_OUTCOMES:
            return
        families, values = zip(*self._shortfalls, strict=True)
        shortfalls = np.array(values)
        # The promise is itself a mean of a few traces, and may have been lucky.
        traces = sum(len(self._promised.get(one, ())) for one in set(families))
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
            self.active, self._promised, self._served = policy, {}, 0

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
        self._promised, self._served = {}, 0
        self._shortfalls.clear()
