"""Learning in a node's idle time: prepare new traces, vote, and evaluate the candidate."""

import math
import random
from dataclasses import dataclass
from functools import partial

import trio

from gnusnode.inference.policy.costs import DeviceTraits
from gnusnode.inference.policy.idle import IdleRunner, Pause
from gnusnode.inference.policy.learning.fitness import (
    MIN_HELD_BACK,
    HeldOutEvaluation,
    ReplaySample,
    score,
)
from gnusnode.inference.policy.learning.generations import GenerationTracker
from gnusnode.inference.policy.learning.replay_buffer import ReplayBuffer
from gnusnode.inference.policy.learning.rollout import PolicyRollout

TICKS = 40  # in a generation
MIN_TRAINING = 2
MAX_OPENINGS = 3  # generations that a node may open after its last new trace
# After this many generations with no progress, a node waits ever longer before it opens another.
PATIENCE, PROGRESS, MAX_BACKOFF = 24, 0.01, 90
MAX_HISTORY = 120


@dataclass(frozen=True)
class GenerationRecord:
    """One line of the policy's history: how a candidate did on this node."""

    generation: int
    hash: str
    signers: int
    promoted: bool
    # Replayed speed against plain decoding, less the penalties. All are on the same traces.
    candidate: float
    active: float
    start: float


class Learner:
    """The task that does a node's share of learning, and reviews each candidate for promotion."""

    def __init__(
        self,
        device: DeviceTraits,
        buffer: ReplayBuffer,
        generations: GenerationTracker,
        rollout: PolicyRollout,
        history: tuple[GenerationRecord, ...],
    ) -> None:
        self.history = history
        self._device, self._buffer = device, buffer
        self._generations, self._rollout = generations, rollout
        self._rng = random.Random(generations.signer)
        self._openings_left, self._fresh_since = 0, 0.0
        self._stale, self._progress = 0, 0.0
        self._evaluated: tuple[str, tuple[ReplaySample, ...]] = ("", ())
        self._evaluated_at = -math.inf

    async def run(self, work: IdleRunner) -> None:
        while True:
            if self._may_vote():
                await self._vote(work)
            elif self._buffer.waiting:
                await self._prepare(work)
            elif self._must_evaluate():
                await self._evaluate(work)
            else:
                await trio.sleep(self._generations.generation_s / TICKS)

    async def _prepare(self, work: IdleRunner) -> None:
        await work.do(self._prepare_some)
        if not self._openings_left:
            self._fresh_since = trio.current_time()
        self._openings_left = MAX_OPENINGS

    def _prepare_some(self, pause: Pause) -> None:
        for _ in range(min(self._buffer.waiting, 8)):
            self._buffer.prepare_next(pause)

    def _may_vote(self) -> bool:
        generations = self._generations
        if not self._device.settings.learn or len(self._buffer.training) < MIN_TRAINING:
            return False
        backoff = generations.generation_s * min(max(self._stale - PATIENCE, 0), MAX_BACKOFF)
        since = max(self._fresh_since, generations.changed_at + backoff)
        fresh_since = since if self._openings_left else None
        return generations.may_vote(trio.current_time(), fresh_since=fresh_since)

    async def _vote(self, work: IdleRunner) -> None:
        generations, batch = self._generations, self._buffer.batch(self._rng)
        parent = generations.candidate.policy
        pair_scores = await work.do(partial(score, parent, generations.signer, batch, self._device))
        # A request may have held the work up for any time.
        if parent == generations.candidate.policy and not generations.late(trio.current_time()):
            generations.take(pair_scores, trio.current_time())
            self._openings_left = max(self._openings_left - 1, 0)

    def _must_evaluate(self) -> bool:
        """A new candidate is evaluated at once, and an old one again when there are new traces."""
        evaluated, held_back = self._evaluated
        if len(self._buffer.held_back) < MIN_HELD_BACK:
            return False
        due = trio.current_time() > self._evaluated_at + self._generations.generation_s
        is_new = evaluated != self._generations.candidate.hash
        return is_new or (due and held_back != self._buffer.held_back)

    async def _evaluate(self, work: IdleRunner) -> None:
        candidate, rollout = self._generations.candidate, self._rollout
        held_back = self._buffer.held_back
        policies = candidate.policy, rollout.active, rollout.start
        evaluations = await work.do(
            lambda pause: {
                policy: HeldOutEvaluation.of(policy, held_back, self._device, pause)
                for policy in set(policies)
            }
        )
        new, active, start = (evaluations[policy] for policy in policies)
        if self._device.settings.promote:
            rollout.review(new, active, start)
        now_active = evaluations.get(rollout.active, active)
        self._stale += self._evaluated[0] != candidate.hash
        self._progress += now_active.fitness - active.fitness
        if self._progress >= PROGRESS:
            self._stale, self._progress = 0, 0.0
        self._evaluated, self._evaluated_at = (candidate.hash, held_back), trio.current_time()
        speeds = (round(math.exp(evaluation.fitness), 4) for evaluation in (new, now_active, start))
        facts = new.policy.generation, candidate.hash, len(candidate.scores), now_active is new
        others = [record for record in self.history if record.hash != candidate.hash]
        self.history = (*others, GenerationRecord(*facts, *speeds))[-MAX_HISTORY:]
